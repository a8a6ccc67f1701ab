"""Looking into a pipe without reading it."""

from __future__ import annotations

import fcntl
import os
import struct

FIONREAD = 0x541B


def tee(source: int, target: int, size: int) -> int:
    """Copies from one pipe to another, and takes nothing out. 0 at the end; it never waits."""
    from fumehood.kernel.libc import syscall  # late: `fumehood exec` may do without ctypes
    from fumehood.kernel.syscalls import NUMBERS

    return syscall("tee", NUMBERS["tee"], source, target, size, os.SPLICE_F_NONBLOCK)


def unread(fd: int) -> int:
    """The bytes in a pipe, asked at either end."""
    return int(struct.unpack("i", fcntl.ioctl(fd, FIONREAD, bytes(4)))[0])
