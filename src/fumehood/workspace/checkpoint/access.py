"""Reads entries from which a workload has taken the owner's permissions, and restores their modes."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import FOLDER, READING, closing


def is_closed(mode: int) -> bool:
    needed = 0o500 if stat.S_ISDIR(mode) else 0o400
    return mode & needed != needed and os.geteuid() != 0


def reading(at: int, name: str, mode: int) -> AbstractContextManager[int]:
    """Opens a folder or a file that was seen with this mode."""
    flags = FOLDER if stat.S_ISDIR(mode) else READING
    return _opened_up(at, name, mode, flags) if is_closed(mode) else closing(os.open(name, flags, dir_fd=at))


@contextmanager
def _opened_up(at: int, name: str, mode: int, flags: int) -> Iterator[int]:
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at)) as handle:
        found = os.fstat(handle)
        if found.st_mode != mode:
            raise FileNotFoundError(errno.ENOENT, "it has just been replaced", name)
        is_own = found.st_uid == os.geteuid()
        if is_own:
            nofollow.set_mode(handle, stat.S_IMODE(mode) | 0o500)
        try:
            with closing(os.open(f"/proc/self/fd/{handle}", flags & ~os.O_NOFOLLOW)) as fd:
                yield fd
        finally:
            if is_own:
                nofollow.set_mode(handle, stat.S_IMODE(mode))


def attributes_of(fd: int) -> tuple[tuple[bytes, bytes], ...]:
    with suppress(OSError):  # a workload can set more than the kernel will list
        return tuple(sorted(attributes.read(fd).items()))
    return ()
