"""Disk space that is set aside for a file to grow into."""

import ctypes

from fumehood.kernel.libc import checked, libc

FALLOC_FL_KEEP_SIZE = 1


def fallocate(fd: int, offset: int, length: int) -> None:
    """The file's size stays. To truncate it gives back what lies past its end."""
    checked(
        "fallocate", libc.fallocate(fd, FALLOC_FL_KEEP_SIZE, ctypes.c_long(offset), ctypes.c_long(length))
    )
