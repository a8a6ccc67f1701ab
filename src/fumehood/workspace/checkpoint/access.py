"""Reads entries that a workload has closed to their owner, and leaves their modes as they were."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from fumehood.workspace import places
from fumehood.workspace.tree import FOLDER, closing

FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def is_closed(mode: int) -> bool:
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    return mode & needed != needed and os.geteuid() != 0


def reading(at: int, name: str, mode: int) -> AbstractContextManager[int]:
    """Opens a folder or a file that was seen with this mode."""
    flags = FOLDER if stat.S_ISDIR(mode) else FILE
    return _opened_up(at, name, mode, flags) if is_closed(mode) else _Open(os.open(name, flags, dir_fd=at))


class _Open:
    """Like `closing`, at a fraction of its cost: a scan opens thousands of folders."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


@contextmanager
def _opened_up(at: int, name: str, mode: int, flags: int) -> Iterator[int]:
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at)) as handle:
        found = os.fstat(handle)
        if found.st_mode != mode:
            raise FileNotFoundError(errno.ENOENT, "it has just been replaced", name)
        is_own = found.st_uid == os.geteuid()
        if is_own:
            places.set_mode(handle, stat.S_IMODE(mode) | 0o500)
        try:
            with closing(os.open(f"/proc/self/fd/{handle}", flags & ~os.O_NOFOLLOW)) as fd:
                yield fd
        finally:
            if is_own:
                places.set_mode(handle, stat.S_IMODE(mode))


def attributes_of(fd: int, mode: int) -> tuple[tuple[bytes, bytes], ...]:
    """An ACL repeats the owner's bits, which `reading` may have changed: `mode` has the true ones."""
    found = []
    with suppress(OSError):  # a disk that has none
        for name in sorted(os.listxattr(fd)):
            if name.startswith("user.") or name in ACLS:
                value = os.getxattr(fd, name)
                if name == ACLS[0]:  # a version, and then the owner's entry: its tag and its bits
                    value = value[:6] + bytes([mode >> 6 & 7]) + value[7:]
                found.append((os.fsencode(name), value))
    return tuple(found)
