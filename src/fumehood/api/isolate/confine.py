"""What a worker gives up before it sees an argument, and how the caller checks that from outside.

There are no namespaces: no allowed call names a path, an address or a process, so they would hide nothing.
"""

import os
import resource
import struct

from fumehood.kernel import landlock, privileges, seccomp
from fumehood.kernel.libc import syscall
from fumehood.kernel.procfs import read_status
from fumehood.kernel.seccomp import ALLOW, EPERM, EQUALS, If, Rule
from fumehood.kernel.syscalls import NUMBERS

MADV_DONTNEED, MADV_FREE = 4, 8
FIXED_CLOCKS = range(12)  # CLOCK_REALTIME to CLOCK_TAI
PRIVATE_WAIT_AND_WAKE = (128, 129, 137, 393)  # FUTEX_WAIT, _WAKE, and _WAIT_BITSET on either clock

RULES = [
    Rule(ALLOW, "read write", why="its channel to the caller, and /dev/null"),
    Rule(ALLOW, "brk mmap mprotect mremap munmap", why="its own memory"),
    Rule(ALLOW, "madvise", If(2, EQUALS, MADV_DONTNEED, MADV_FREE), why="allocators give pages back"),
    Rule(ALLOW, "futex", If(1, EQUALS, *PRIVATE_WAIT_AND_WAKE), why="the C library aborts without its locks"),
    Rule(ALLOW, "clock_gettime", If(0, EQUALS, *FIXED_CLOCKS), why="other ids name another process's clock"),
    Rule(ALLOW, "gettimeofday time getrandom", why="dates and identifiers"),
    Rule(ALLOW, "exit exit_group restart_syscall rt_sigreturn", why="to live and end"),
]
FILTER = seccomp.build(RULES, EPERM)


def limits(status: dict[str, str], seconds: int, memory: int) -> dict[int, int]:
    """`memory` comes on top of what the imports took. Address space, as RLIMIT_DATA misses shared maps."""
    return {
        resource.RLIMIT_AS: int(status["VmSize"].split()[0]) * 1024 + memory,
        resource.RLIMIT_CPU: seconds,  # the caller keeps the time; this holds even while it is stopped
        resource.RLIMIT_CORE: 0,
    }


def confine(wanted: dict[int, int]) -> None:
    privileges.set_no_new_privs()
    # Emptying the bounding set takes a privilege, and it matters only to `exec`.
    syscall("capset", NUMBERS["capset"], struct.pack("Ii", privileges.CAPABILITY_VERSION_3, 0), bytes(24))
    landlock.Ruleset().restrict_self()
    for kind, most in wanted.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
    seccomp.install(FILTER)
    try:
        os.getcwd()
    except PermissionError:
        return
    raise OSError("the seccomp filter lets a forbidden call through")


def mismatches(pid: int, server: int, channel: int, wanted: dict[int, int]) -> list[str]:
    """`channel` is the inode of the one socket that the worker may hold."""
    status = read_status(pid)
    filters = int(read_status(server)["Seccomp_filters"]) + 1
    held = {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}
    required = {
        "seccomp is not in force": (status["Seccomp"], int(status["Seccomp_filters"])) == ("2", filters),
        "no_new_privs is off": status["NoNewPrivs"] == "1",
        "it has capabilities": not any(int(status["Cap" + s], 16) for s in ("Inh", "Prm", "Eff", "Amb")),
        "it has a second thread": status["Threads"] == "1",
        "it holds a stray descriptor": held == {os.devnull, f"socket:[{channel}]"},
        "a limit is not set": all(0 <= resource.prlimit(pid, k)[1] <= most for k, most in wanted.items()),
    }
    return [complaint for complaint, holds in required.items() if not holds]
