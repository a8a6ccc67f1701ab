"""Checked calls into the C library. A failure is an OSError that names the call."""

from __future__ import annotations

import ctypes
import os

# PyDLL keeps the GIL: these calls are short, and one of them, clone, returns twice.
libc = ctypes.PyDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
_syscall = libc.syscall
_long = ctypes.c_long

MACHINE = os.uname().machine


def checked(name: str, result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def syscall(name: str, number: int, *arguments: object) -> int:
    """Arguments are ints, bytes, None or ctypes objects."""
    # The call is variadic, so an int must be widened here or its upper half is undefined.
    return checked(name, _syscall(number, *[_long(a) if type(a) is int else a for a in arguments]))


def prctl(option: int, second: int = 0, third: int = 0) -> int:
    return checked("prctl", libc.prctl(option, _long(second), _long(third), None, None))
