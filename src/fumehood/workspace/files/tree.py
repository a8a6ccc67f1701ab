"""Walks and removes folders that a workload has filled. No link is followed, and nothing recurses."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fumehood.errors import SetupError
from fumehood.kernel.mount import open_exactly

MAX_FOLDER_PATH = 3800  # bytes: with one more name, a path still fits the kernel's 4096
MAX_LISTING = 512 << 20  # bytes of memory for one walk, which bounds the number of entries too
ENTRY_COST = 256
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # safe whatever has taken a file's place
MISSING = (FileNotFoundError, NotADirectoryError)  # the path is gone, or a folder above it has been replaced
# Gone, closed, or swapped: a folder for a symlink, or a symlink for a file.
CHANGING = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.EINVAL)

Kind = Literal["file", "link", "dir", "other"]
KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "dir"}


class Entry(NamedTuple):
    kind: Kind
    mode: int  # the permission bits
    size: int  # of a file
    target: str | None  # of a link
    identity: tuple[int, ...]  # differs once the entry has been changed or replaced


def entry_of(status: os.stat_result, target: str | None = None) -> Entry:
    kind = KINDS.get(stat.S_IFMT(status.st_mode), "other")
    # No device number, which a reboot can change. A folder's times move with what is in it.
    identity: tuple[int, ...] = (status.st_mode, status.st_ino)
    if kind != "dir":
        # Modulo, because a workload can set a time that fits no stored integer.
        identity += (status.st_size, status.st_mtime_ns % (1 << 63), status.st_ctime_ns)
    return Entry(
        kind, stat.S_IMODE(status.st_mode), status.st_size if kind == "file" else 0, target, identity
    )


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "dir"


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.kind == "file"


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, the nearest first, and without the top."""
    while path := path.rpartition("/")[0]:
        yield path


class Found(NamedTuple):
    path: str  # from the top of the walk
    folder: int  # open until the walk moves on
    name: str
    status: os.stat_result
    entry: Entry


class closing:
    """Closes a descriptor. A class costs less than a generator, and a scan opens thousands of folders."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def open_beneath(top: int, path: str, flags: int) -> int:
    folder, _, name = path.rpartition("/")
    with closing(open_exactly(folder or ".", os.O_DIRECTORY, top)) as parent:
        return os.open(name or ".", flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)


def open_file(top: int, path: str) -> int:
    """For reading, and only if it is a regular file."""
    fd = open_beneath(top, path, os.O_RDONLY)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise FileNotFoundError(2, "no longer a regular file", path)
    return fd


def walk(top: int, skip: set[str], *, live: bool, start: str = "") -> Iterator[Found]:
    """Each folder comes before what is in it, and can still be added to `skip` then.

    In a `live` tree, entries may vanish, be replaced or be closed to this user.
    """
    tolerated = CHANGING if live else ()
    pending, cost = [start], 0
    while pending:
        if (above := pending.pop()) in skip:
            continue
        try:
            fd = open_beneath(top, above, FOLDER)
        except OSError as error:
            if error.errno not in tolerated:
                raise
            continue
        with closing(fd), os.scandir(fd) as listing:
            for item in listing:
                path = f"{above}/{item.name}" if above else item.name
                if path in skip:
                    continue
                try:
                    status = item.stat(follow_symlinks=False)
                    target = os.readlink(item.name, dir_fd=fd) if stat.S_ISLNK(status.st_mode) else None
                except OSError as error:
                    if error.errno not in tolerated:
                        raise
                    continue
                entry = entry_of(status, target)
                cost += ENTRY_COST + len(path) + len(target or "")
                if cost > MAX_LISTING:
                    raise SetupError(
                        "there are too many files to stage",
                        "hide large folders, choose a smaller workspace, or discard the run",
                    )
                if entry.kind == "dir" and len(os.fsencode(path)) > MAX_FOLDER_PATH:
                    entry = entry._replace(kind="other")
                if entry.kind == "dir":
                    pending.append(path)
                yield Found(path, fd, item.name, status, entry)


def remove_tree(path: str) -> None:
    """Nothing may be running in it. Folders are moved to the top first, so that depth costs nothing."""
    with closing(os.open(path, FOLDER)) as top:
        pending = ["."]
        while pending:
            name = pending.pop()
            with closing(os.open(name, FOLDER, dir_fd=top)) as fd:
                with os.scandir(fd) as listing:
                    items = [(item.name, item.is_dir(follow_symlinks=False)) for item in listing]
                for inner, is_dir in items:
                    if is_dir:
                        os.chmod(inner, 0o700, dir_fd=fd)
                        pending.append(os.urandom(12).hex())
                        os.rename(inner, pending[-1], src_dir_fd=fd, dst_dir_fd=top)
                    else:
                        os.unlink(inner, dir_fd=fd)
            if name != ".":
                os.rmdir(name, dir_fd=top)
    os.rmdir(path)
