"""statx, for the one thing that `os.stat` lacks: when a file was made."""

from __future__ import annotations

import ctypes
import struct

from fumehood.kernel.libc import checked
from fumehood.kernel.syscalls import NUMBERS

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_NO_AUTOMOUNT = -100, 0x100, 0x800
STATX_BTIME = 0x800
_BTIME_OFFSET = 80
_syscall = ctypes.CDLL(None, use_errno=True).syscall  # releases the GIL: a file system may be slow


def birth_time_ns(path: bytes, dir_fd: int | None, follow_symlinks: bool) -> int | None:
    """None if the file system keeps none."""
    found = ctypes.create_string_buffer(256)
    flags = AT_NO_AUTOMOUNT | (0 if follow_symlinks else AT_SYMLINK_NOFOLLOW)
    folder = AT_FDCWD if dir_fd is None else dir_fd
    checked("statx", _syscall(NUMBERS["statx"], folder, path, flags, STATX_BTIME, found))
    if not struct.unpack_from("I", found)[0] & STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", found, _BTIME_OFFSET)
    return int(seconds * 1_000_000_000 + nanoseconds)
