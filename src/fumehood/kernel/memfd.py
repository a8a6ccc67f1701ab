"""Files that exist only in memory. Conda's Pythons lack `os.memfd_create`."""

from __future__ import annotations

from fumehood.kernel.libc import syscall
from fumehood.kernel.syscalls import NUMBERS

_CLOEXEC = 1


def memfd_create(name: str) -> int:
    return syscall("memfd_create", NUMBERS["memfd_create"], name.encode(), _CLOEXEC)
