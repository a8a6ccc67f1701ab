"""Confines a front: new namespaces, an empty root, no capabilities, Landlock, and a short list of calls."""

import os
import resource

from fumehood.ipc.inside import ID_FOR_ROOT
from fumehood.kernel import landlock, namespaces, privileges, seccomp
from fumehood.kernel.mount import (
    MNT_DETACH,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_PRIVATE,
    MS_REC,
    mount,
    pivot_root,
    umount2,
)
from fumehood.kernel.seccomp import ALLOW, ENOSYS, EPERM, EQUALS, If, Rule

MAX_MEMORY = 2 << 30  # a hostile workload's connections can cost this much, and then only its front dies
FIONREAD, FIONBIO, FIOCLEX = 0x541B, 0x5421, 0x5451
MAKE_REG, REMOVE_FILE = 1 << 8, 1 << 5

RULES = [
    Rule(
        ALLOW, "read readv write writev close dup fcntl fstat newfstatat statx lseek", why="what it is handed"
    ),
    Rule(
        ALLOW, "recvfrom recvmsg sendto sendmsg shutdown", why="connected sockets only: there is no connect"
    ),
    Rule(ALLOW, "getpeername getsockname getsockopt setsockopt", why="the event loop tunes each socket"),
    Rule(ALLOW, "ioctl", If(1, EQUALS, FIONREAD, FIONBIO, FIOCLEX), why="the same"),
    Rule(ALLOW, "epoll_ctl epoll_pwait epoll_pwait2 epoll_wait poll ppoll futex", why="waiting"),
    Rule(ALLOW, "brk madvise mmap mprotect mremap munmap", why="its own memory"),
    Rule(ALLOW, "clock_gettime gettimeofday time getpid gettid getrandom sysinfo", why="TLS"),
    Rule(
        ALLOW,
        "exit exit_group restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn",
        why="to live and end",
    ),
    Rule(
        ALLOW,
        "open openat unlink unlinkat",
        why="Python loads a certificate only from a file; the root is empty",
    ),
]
_STARTING = "epoll_create1 eventfd2 pipe2 socketpair seccomp getcwd"
STARTING_FILTER = seccomp.build([*RULES, Rule(ALLOW, _STARTING, why="to make the event loop")], ENOSYS)
FINAL_FILTER = seccomp.build([Rule(EPERM, _STARTING, why="the event loop is running")], ALLOW)


def enter_namespaces() -> None:
    """For the front's parent, since only a child is in the new PID namespace."""
    uid, gid = os.geteuid(), os.getegid()
    namespaces.unshare(sum(namespaces.FLAGS.values()))
    namespaces.map_ids(uid or ID_FOR_ROOT, gid or ID_FOR_ROOT, uid, gid)
    namespaces.forbid_user_namespaces()


def confine() -> None:
    mount("", "/", None, MS_REC | MS_PRIVATE)
    mount("front", "/proc", b"tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, b"mode=700,size=64k,nr_inodes=8")
    os.chdir("/proc")
    pivot_root(b".", b".")
    umount2(b".", MNT_DETACH)
    os.chdir("/")
    for kind, most in ((resource.RLIMIT_DATA, MAX_MEMORY), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
    privileges.drop_capabilities()
    privileges.set_no_new_privs()
    ruleset = landlock.Ruleset()
    root = os.open("/", os.O_PATH)
    ruleset.allow(root, landlock.READ_FILE | landlock.WRITE_FILE | landlock.TRUNCATE | MAKE_REG | REMOVE_FILE)
    os.close(root)
    ruleset.restrict_self()
    seccomp.install(STARTING_FILTER)
