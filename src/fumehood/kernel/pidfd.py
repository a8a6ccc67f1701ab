"""Process descriptors. A Python that was built for old systems, as conda's are, lacks its own wrappers."""

from __future__ import annotations

from fumehood.kernel.libc import syscall
from fumehood.kernel.syscalls import NUMBERS


def pidfd_open(pid: int) -> int:
    """The descriptor is close-on-exec, and readable once the process has ended."""
    return syscall("pidfd_open", NUMBERS["pidfd_open"], pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", NUMBERS["pidfd_send_signal"], pidfd, int(number), None, 0)


def pidfd_getfd(pidfd: int, fd: int) -> int:
    """A close-on-exec copy of one of the process's descriptors."""
    return syscall("pidfd_getfd", NUMBERS["pidfd_getfd"], pidfd, fd, 0)
