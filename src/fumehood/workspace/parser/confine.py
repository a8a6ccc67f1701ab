"""Confines a parser process: no capabilities, no network, no writing, and a short list of calls."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from fumehood.ipc.plan import GitAccess
from fumehood.kernel import landlock, namespaces, privileges, seccomp
from fumehood.kernel.landlock import READ, READ_DIR, READ_FILE
from fumehood.kernel.libc import libc
from fumehood.kernel.mount import open_exactly
from fumehood.kernel.seccomp import ALLOW, ENOSYS, EPERM, EQUALS, HAS_ANY_BIT, If, Rule
from fumehood.workspace.files.tree import ancestors, closing

MAX_MEMORY = 8 << 30  # room for the largest index that is parsed
SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/gnu/store", "/etc/ld.so.cache")
BESIDE_GIT = ("lib", "lib64", "libexec", "etc/gitconfig")  # for a git that is installed elsewhere
NEVER = ("/proc", "/sys", "/dev")  # even for a sandbox that may read all of /
FIONBIO, FIOCLEX, F_DUPFD_CLOEXEC, PR_SET_PDEATHSIG = 0x5421, 0x5451, 1030, 1

PARSING = [
    Rule(ALLOW, "read write recvfrom sendto sendmsg close", why="its one socket: there is no connect"),
    Rule(ALLOW, "brk madvise mmap mprotect mremap munmap futex", why="its own memory"),
    Rule(ALLOW, "clock_gettime gettimeofday time getpid gettid getrandom", why="Python and OpenSSL"),
    Rule(ALLOW, "exit exit_group restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn", why="to end"),
]
RUNNING_GIT = [
    Rule(EPERM, "open", If(1, HAS_ANY_BIT, os.O_TRUNC), why="Landlock covers truncation only from ABI 3"),
    Rule(EPERM, "openat", If(2, HAS_ANY_BIT, os.O_TRUNC), why="the same"),
    Rule(ALLOW, "open openat getdents64 lseek pread64 readv writev chdir fchdir getcwd", why="reading"),
    Rule(ALLOW, "stat lstat fstat newfstatat statx access faccessat faccessat2", why="the same"),
    Rule(ALLOW, "readlink readlinkat", why="the same"),
    Rule(ALLOW, "fcntl", If(1, EQUALS, 0, 1, 2, 3, 4, F_DUPFD_CLOEXEC), why="not F_SETOWN, which signals"),
    Rule(ALLOW, "ioctl", If(1, EQUALS, FIONBIO, FIOCLEX), why="Python sets up its pipes"),
    Rule(ALLOW, "pipe pipe2 dup dup2 dup3 close_range poll ppoll select pselect6", why="git's pipes"),
    Rule(EPERM, "clone", If(0, HAS_ANY_BIT, sum(namespaces.FLAGS.values())), why="no namespaces"),
    # Not setsid or setpgid: the owner kills the process group.
    Rule(ALLOW, "clone fork vfork execve wait4 waitid getppid getpgrp", why="to start git"),
    Rule(ALLOW, "prctl", If(0, EQUALS, PR_SET_PDEATHSIG), why="git dies with this process"),
    Rule(ALLOW, "prlimit64", If(0, EQUALS, 0), why="only its own limits"),
    Rule(ALLOW, "arch_prctl set_tid_address set_robust_list rseq sigaltstack", why="a program's start"),
    Rule(ALLOW, "getuid geteuid getgid getegid getrlimit uname sysinfo umask", why="the same"),
    Rule(ALLOW, "sched_getaffinity sched_yield nanosleep clock_nanosleep", why="git's threads"),
]
PARSING_FILTER = seccomp.build(PARSING, ENOSYS)
GIT_FILTER = seccomp.build(PARSING + RUNNING_GIT, ENOSYS)


def confine(access: GitAccess | None, extra: Iterable[bytes], git: str | None) -> tuple[bool, bool]:
    """Returns whether Landlock, and then seccomp, refused a harmless probe."""
    privileges.limit_memory(MAX_MEMORY)
    ruleset = landlock.Ruleset()
    if access:
        _allow_git(ruleset, access, extra, git)
    privileges.drop_held_capabilities()
    privileges.set_no_new_privs()
    ruleset.restrict_self()
    try:
        os.close(os.open("/proc/self/status", os.O_RDONLY))  # anyone may read it, and no rule covers it
        landlock_refuses = False
    except PermissionError:
        landlock_refuses = True
    seccomp.install(GIT_FILTER if access else PARSING_FILTER)
    return landlock_refuses, libc.unshare(0) < 0  # does nothing, and only the filter refuses it


def _allow_git(ruleset: landlock.Ruleset, access: GitAccess, extra: Iterable[bytes], git: str | None) -> None:
    hidden = {*map(os.fsdecode, access.hidden), *NEVER}
    above_hidden = {"/", *(above for path in hidden for above in ancestors(path))}

    def allow_tree(top: str, rights: int) -> None:
        """Landlock cannot take a path out of a rule, so a folder above a hidden one is granted by entry."""
        todo = [top] if hidden.isdisjoint(ancestors(top)) else []
        for path in todo:
            if path in above_hidden and path not in hidden:
                _allow(ruleset, path, READ_DIR)
                with suppress(OSError):
                    todo += [os.path.join(path, name) for name in os.listdir(path)]
            elif path not in hidden:
                _allow(ruleset, path, rights)

    programs = list(SYSTEM)
    if git:
        prefix = os.path.dirname(os.path.dirname(real := os.path.realpath(git)))
        programs += [real, *(os.path.join(prefix, name) for name in BESIDE_GIT)]
    for path in {os.path.realpath(path) for path in programs}:
        allow_tree(path, READ)
    for path in map(os.fsdecode, access.readable):
        allow_tree(path, READ_FILE | READ_DIR)
    for path in map(os.fsdecode, access.listable):
        _allow(ruleset, path, READ_DIR)
    for path in map(os.fsdecode, access.settings):
        _allow(ruleset, path, READ_FILE, only_file=True)
    for path in map(os.fsdecode, extra):
        _allow(ruleset, path, READ_FILE | READ_DIR)
    with closing(os.open(os.devnull, os.O_PATH)) as null:
        ruleset.allow(null, READ_FILE | landlock.WRITE_FILE, is_dir=False)


def _allow(ruleset: landlock.Ruleset, path: str, rights: int, *, only_file: bool = False) -> None:
    """Not through a symlink, which a workload may have put there. What is missing stays refused."""
    with suppress(OSError), closing(open_exactly(path, os.O_NOFOLLOW)) as fd:
        mode = os.fstat(fd).st_mode
        if stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not only_file):
            ruleset.allow(fd, rights, stat.S_ISDIR(mode))
