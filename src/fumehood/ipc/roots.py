"""The folders in which sandboxes keep their changes to an image. Standard library only.

Each is locked by its supervisor. One that nobody has locked is left over, and any process may remove it.
"""

from __future__ import annotations

import fcntl
import os
import time

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
UPPER, WORK, KEPT = "files", "work", "kept"
KEPT_SECONDS = 3600  # that a caller has to take an upper folder which was left for it


def create(folder: str) -> int:
    """Returns the lock."""
    above = os.path.dirname(folder)
    try:
        parent = os.open(above, FOLDER)
    except FileNotFoundError:
        os.makedirs(above, 0o700, exist_ok=True)
        parent = os.open(above, FOLDER)
    try:
        fcntl.flock(parent, fcntl.LOCK_SH)  # or a sweep could come between the next steps
        os.mkdir(folder, 0o700)
        lock = os.open(folder, FOLDER)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.mkdir(WORK, 0o700, dir_fd=lock)
            os.mkdir(UPPER, dir_fd=lock)
            os.chmod(UPPER, 0o755, dir_fd=lock)  # the mode of the root inside, whatever the umask
        except OSError:
            os.close(lock)
            raise
        return lock
    finally:
        os.close(parent)


def keep(lock: int) -> None:
    """Leaves the upper folder for the caller."""
    os.mkdir(KEPT, dir_fd=lock)


def sweep(above: str) -> bool:
    """Removes the folders that are left over. False if any is in use, or could not be removed yet."""
    try:
        names = os.listdir(above)
    except OSError:
        return True
    return all([_remove_if_left(above, f"{above}/{name}") for name in names])  # noqa: C419


def _remove_if_left(above: str, folder: str) -> bool:
    fds: list[int] = []
    try:
        fds += (os.open(path, FOLDER) for path in (above, folder))
        fcntl.flock(fds[0], fcntl.LOCK_EX)
        fcntl.flock(fds[1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(fds[0], fcntl.LOCK_UN)
        is_kept = {KEPT, UPPER} <= set(os.listdir(fds[1]))
        if not is_kept or time.time() - os.fstat(fds[1]).st_mtime > KEPT_SECONDS:
            remove(folder, fds[1])
    except OSError:
        return not os.path.lexists(folder)
    finally:
        for fd in fds:
            os.close(fd)
    return True


def remove(folder: str, lock: int) -> None:
    """Follows no link, even if a killed sandbox's last processes are still changing what is in it.

    Folders are moved to the top first, so that depth costs nothing.
    """
    pending = _empty(lock, None)
    while pending:
        _make_usable(name := pending.pop(), lock)
        fd = os.open(name, FOLDER, dir_fd=lock)
        try:
            pending += _empty(fd, lock)
        finally:
            os.close(fd)
        os.rmdir(name, dir_fd=lock)
    os.rmdir(folder)


def _empty(folder: int, top: int | None) -> list[str]:
    """Returns the names that the folders which are not empty have in `top`."""
    with os.scandir(folder) as listing:
        items = [(item.name, item.is_dir(follow_symlinks=False)) for item in listing]
    left = []
    for name, is_dir in items:
        if not is_dir:
            os.unlink(name, dir_fd=folder)
            continue
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError:
            left.append(name if top is None else os.urandom(12).hex())
            if top is not None:
                _make_usable(name, folder)
                os.rename(name, left[-1], src_dir_fd=folder, dst_dir_fd=top)
    return left


def _make_usable(name: str, parent: int) -> None:
    fd = os.open(name, os.O_PATH | FOLDER, dir_fd=parent)
    try:
        os.chmod(f"/proc/self/fd/{fd}", 0o700)
    finally:
        os.close(fd)
