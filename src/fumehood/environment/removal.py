"""Removes a tree of any depth and with any modes. It follows no link, and needs no free space."""

import os

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def remove_entry(parent: int | None, name: bytes) -> None:
    """Nothing may be running in it, as the way back up is by `..`."""
    try:
        return os.unlink(name, dir_fd=parent)
    except IsADirectoryError:
        fd = _open(parent, name)
    try:
        levels = [_remove_files(fd)]  # the folders that are left at each depth
        while levels[-1] or len(levels) > 1:
            if levels[-1]:
                fd, left = _open(fd, levels[-1][-1]), fd
                os.close(left)
                levels.append(_remove_files(fd))
            else:
                fd, left = os.open("..", FOLDER, dir_fd=fd), fd
                os.close(left)
                levels.pop()
                os.rmdir(levels[-1].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(name, dir_fd=parent)


def _open(parent: int | None, name: bytes) -> int:
    if os.lstat(name, dir_fd=parent).st_mode & 0o700 != 0o700:
        os.chmod(name, 0o700, dir_fd=parent)
    return os.open(name, FOLDER, dir_fd=parent)


def _remove_files(fd: int) -> list[bytes]:
    """Returns the folders."""
    folders = []
    for name in map(os.fsencode, os.listdir(fd)):
        try:
            os.unlink(name, dir_fd=fd)
        except IsADirectoryError:
            folders.append(name)
    return folders
