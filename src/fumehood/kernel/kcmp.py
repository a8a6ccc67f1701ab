"""kcmp: whether two tasks share one kernel object."""

from __future__ import annotations

from fumehood.kernel.libc import syscall
from fumehood.kernel.syscalls import NUMBERS

KCMP_VM, KCMP_FILES = 1, 2


def is_shared(kind: int, first: int, second: int) -> bool:
    """False too if the kernel will not say."""
    try:
        return syscall("kcmp", NUMBERS["kcmp"], first, second, kind, 0, 0) == 0
    except OSError:
        return False
