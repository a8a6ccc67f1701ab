"""Which system calls a sandbox may make, and why. Any call not named here gets ENOSYS."""

from __future__ import annotations

import errno
import os

from fumehood.ipc.inside import ID_FOR_ROOT
from fumehood.kernel.libc import MACHINE
from fumehood.kernel.seccomp import ALLOW, ENOSYS, EPERM, EQUALS, ERRNO, HAS_ANY_BIT, NOTIFY, If, Rule, build

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16
NETLINK_ROUTE, NETLINK_SOCK_DIAG = 0, 4
CLONE_NEW_ANY = 0x7E020000  # mount, cgroup, UTS, IPC, user, PID, network; clone cannot ask for time
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
O_CREAT_OR_TMPFILE = 0o100 | 0o20000000
SET_ID = 0o6000
ANY = 0xFFFFFFFF
UNCHANGED = 0xFFFFFFFF  # -1, as a user or group ID
SUCCEED = ERRNO | 0  # the call is not made, and returns 0
PR_SET_KEEPCAPS, PR_CAPBSET_DROP = 8, 24
CAPABILITY_SIZES = (20, 24)  # of the attribute security.capability, in its two versions
NEW_LISTENER = 8

_FILES = """
    access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
    faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr
    flistxattr flock fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64
    getxattr getxattrat ioctl lchown lgetxattr link linkat listxattr listxattrat llistxattr lremovexattr lseek
    lsetxattr lstat mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open openat pipe pipe2 pread64
    preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv removexattr
    removexattrat rename renameat renameat2 rmdir sendfile setxattr setxattrat splice stat statfs statx
    symlink symlinkat sync sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes
    vmsplice write writev
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock mlock2 mlockall
    mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect
    remap_file_pages set_mempolicy set_mempolicy_home_node
"""
_PROCESSES = """
    arch_prctl capget capset clone execve execveat exit exit_group fork get_robust_list getcpu getegid geteuid
    getgid getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit
    getrusage getsid gettid getuid ioprio_get ioprio_set personality pidfd_open prctl prlimit64 rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam sched_setscheduler
    sched_yield set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setpgid setpriority
    setregid setresgid setresuid setreuid setrlimit setsid setuid sysinfo uname vfork wait4 waitid
"""
_SIGNALS = """
    kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill tkill
"""
_WAITING = """
    adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep epoll_create epoll_create1
    epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex futex_requeue futex_wait futex_waitv
    futex_wake getitimer gettimeofday inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel
    io_destroy io_getevents io_pgetevents io_setup io_submit nanosleep poll ppoll pselect6 select setitimer
    time timer_create timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
    timerfd_settime times
"""
_SOCKETS = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg
    sendmsg sendto setsockopt shutdown
"""
IPC = """
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd semctl
    semget semop semtimedop shmat shmctl shmdt shmget
"""
_DEBUGGING = "kcmp process_vm_readv process_vm_writev ptrace uprobe uretprobe"
_CONFINING = "landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp"
_MOUNTING = """
    chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree open_tree_attr pivot_root
    umount2
"""
_ADMINISTERING = """
    acct clock_settime delete_module fanotify_init fanotify_mark finit_module init_module ioperm iopl
    kexec_file_load kexec_load quotactl quotactl_fd reboot setdomainname sethostname settimeofday swapoff
    swapon syslog vhangup
"""

# The first rule that matches decides.
RULES = [
    Rule(ENOSYS, "clone3 openat2", why="a filter cannot see their flags; callers fall back to clone, openat"),
    Rule(EPERM, "clone", If(0, HAS_ANY_BIT, CLONE_NEW_ANY), why="a new namespace can bring capabilities"),
    Rule(EPERM, "setns unshare", why="the sandbox's namespaces are final"),
    Rule(EPERM, _MOUNTING, why="hidden and protected paths rest on mounts"),
    Rule(EPERM, "open_by_handle_at", why="opens a file without walking a path"),
    Rule(EPERM, "io_uring_enter io_uring_register io_uring_setup", why="ring operations skip this filter"),
    Rule(EPERM, "add_key keyctl request_key", why="the caller's keyrings are inherited"),
    Rule(EPERM, "bpf modify_ldt perf_event_open userfaultfd", why="much kernel code that work rarely needs"),
    Rule(EPERM, "pidfd_getfd", why="takes a descriptor from another process"),
    Rule(EPERM, _ADMINISTERING, why="these act on the whole machine"),
    Rule(EPERM, "ioctl", If(1, EQUALS, TIOCSTI, TIOCLINUX), why="types into a terminal"),
    *(
        Rule(EPERM, "prlimit64", If(0, EQUALS, 1), new_limit, why="a lowered limit would cripple init")
        for new_limit in (If(2, HAS_ANY_BIT, ANY), If(2, HAS_ANY_BIT, ANY, high=True))
    ),
    Rule(ALLOW, "socket socketpair", If(0, EQUALS, AF_UNIX, AF_INET, AF_INET6), why="ordinary sockets"),
    Rule(
        ALLOW,
        "socket socketpair",
        If(0, EQUALS, AF_NETLINK),
        If(2, EQUALS, NETLINK_ROUTE, NETLINK_SOCK_DIAG),
        why="lists this network's interfaces and sockets, as /proc/net does; changes take a capability",
    ),
    Rule(
        ERRNO | errno.EAFNOSUPPORT,
        "socket socketpair",
        why="families such as vsock reach past a network namespace; probing programs expect this error",
    ),
    Rule(ALLOW, _FILES, why="mounts and Landlock decide which files"),
    Rule(ALLOW, _MEMORY, why="the process's own memory"),
    Rule(ALLOW, _PROCESSES + _SIGNALS, why="the PID namespace holds only the sandbox, with no capabilities"),
    Rule(ALLOW, _WAITING, why="events and timers; to set a clock takes a capability"),
    Rule(ALLOW, _SOCKETS, why="the network namespace decides which peers"),
    Rule(ALLOW, IPC, why="the IPC namespace is private"),
    Rule(ALLOW, _DEBUGGING, why="debuggers; init is not dumpable, and a tracer cannot skip this filter"),
    Rule(ALLOW, _CONFINING, why="a nested sandbox can only tighten this one"),
]

_WHY_NO_SET_ID = "root owns what the workload writes, so the file would be set-ID root on the host"
ROOT_RULES = [
    Rule(EPERM, "chmod creat fchmod mkdir mknod", If(1, HAS_ANY_BIT, SET_ID), why=_WHY_NO_SET_ID),
    Rule(EPERM, "fchmodat fchmodat2 mkdirat mknodat", If(2, HAS_ANY_BIT, SET_ID), why=_WHY_NO_SET_ID),
    # The mode means nothing, and may be any leftover value, unless the call makes a file.
    Rule(
        EPERM, "open", If(1, HAS_ANY_BIT, O_CREAT_OR_TMPFILE), If(2, HAS_ANY_BIT, SET_ID), why=_WHY_NO_SET_ID
    ),
    Rule(
        EPERM,
        "openat",
        If(2, HAS_ANY_BIT, O_CREAT_OR_TMPFILE),
        If(3, HAS_ANY_BIT, SET_ID),
        why=_WHY_NO_SET_ID,
    ),
]

ANSWERED_RULES = [
    Rule(
        ERRNO | errno.EBUSY,
        "seccomp",
        If(1, HAS_ANY_BIT, NEW_LISTENER),
        why="a later listener would hear of a paused call before init, and could let it go on",
    ),
    Rule(NOTIFY, "chown fchownat lchown", why="succeeds only if the file is there and can be changed"),
    Rule(
        NOTIFY,
        "fsetxattr lsetxattr setxattr",
        If(3, EQUALS, *CAPABILITY_SIZES),
        why="may give a file capabilities, which no_new_privs would ignore",
    ),
]
_WHY_WITHOUT_SET_ID = "init sets the other bits, since dpkg makes each file with none"
ANSWERED_ROOT_RULES = [
    Rule(NOTIFY, "chmod fchmod", If(1, HAS_ANY_BIT, SET_ID), why=_WHY_WITHOUT_SET_ID),
    Rule(NOTIFY, "fchmodat fchmodat2", If(2, HAS_ANY_BIT, SET_ID), why=_WHY_WITHOUT_SET_ID),
    *(
        Rule(
            NOTIFY,
            call,
            If(flags, HAS_ANY_BIT, os.O_CREAT),
            If(flags, HAS_ANY_BIT, os.O_EXCL),
            If(flags + 1, HAS_ANY_BIT, SET_ID),
            why="init makes the file with the other bits, for apk and busybox",
        )
        for call, flags in (("open", 1), ("openat", 2))
    ),
    Rule(NOTIFY, "landlock_restrict_self", why="from then on init makes no file, as the caller may not"),
]

# The calls that name a path, which planner/attempts.py decodes.
WATCHED = """
    access chdir chmod chown creat execve execveat faccessat faccessat2 fchmodat fchmodat2 fchownat futimesat
    lchown link linkat lstat mkdir mkdirat mknod mknodat newfstatat open openat rename renameat renameat2
    rmdir stat statx symlink symlinkat truncate unlink unlinkat utime utimensat utimes
"""
AT_EMPTY_PATH = 0x1000
WATCH_RULES = [
    Rule(ALLOW, "newfstatat", If(3, HAS_ANY_BIT, AT_EMPTY_PATH), why="glibc's fstat, on an open file"),
    Rule(ALLOW, "statx", If(2, HAS_ANY_BIT, AT_EMPTY_PATH), why="Rust's and Node's fstat, on an open file"),
    Rule(NOTIFY, WATCHED, why="the watcher notes the path, and lets the call go on"),
]


def owner_rules(uid: int, gid: int) -> list[Rule]:
    """Guards nothing: the kernel refuses every other ID anyway, as the user namespace maps only these two.

    But it says EINVAL, where an ordinary user gets EPERM, and programs such as fakeroot forgive only that.
    """
    rules = []
    for calls, first in (("chown fchown lchown", 1), ("fchownat", 2)):
        own = If(first, EQUALS, uid, UNCHANGED), If(first + 1, EQUALS, gid, UNCHANGED)
        rules += [
            Rule(ALLOW, calls, *own, why="the sandbox's own user and group"),
            Rule(EPERM, calls, why="the error that giving a file away gets outside"),
        ]
    return rules


def workload_rules(root_caller: bool) -> list[Rule]:
    if root_caller:
        return ROOT_RULES + owner_rules(ID_FOR_ROOT, ID_FOR_ROOT) + RULES
    return owner_rules(os.geteuid(), os.getegid()) + RULES


def workload_filter(root_caller: bool, machine: str = MACHINE) -> bytes:
    return build(workload_rules(root_caller), ENOSYS, machine)


def image_rules(root_caller: bool, uid: int, gid: int, is_watched: bool) -> list[Rule]:
    """Lets package managers go on as if they had capabilities. `uid` and `gid` are those inside.

    A call that succeeds here without being made gives no right. Those that are paused go to init
    (launch/ownership.py). A process can have only one listener, so a watched sandbox does without that.
    """
    one_user = "there is one user, who owns every file"
    rules = [
        Rule(SUCCEED, "capset", why="there is no capability to keep or drop"),
        Rule(SUCCEED, "prctl", If(0, EQUALS, PR_SET_KEEPCAPS, PR_CAPBSET_DROP), why="nor by these"),
    ]
    if uid == 0:
        calls = "setgid setgroups setregid setresgid setresuid setreuid setuid"
        rules.append(Rule(SUCCEED, calls, why=one_user))
    for calls, first in (("chown fchown lchown", 1), ("fchownat", 2)):
        own = If(first, EQUALS, uid, UNCHANGED), If(first + 1, EQUALS, gid, UNCHANGED)
        rules.append(Rule(ALLOW, calls, *own, why="the sandbox's own user and group"))
    rules.append(Rule(SUCCEED, "chown fchown fchownat lchown" if is_watched else "fchown", why=one_user))
    if not is_watched:
        rules += ANSWERED_RULES + (ANSWERED_ROOT_RULES if root_caller else [])
    if root_caller:
        rules += [Rule(ALLOW, "mkdir mkdirat", why="the kernel ignores their set-ID bits"), *ROOT_RULES]
    return rules + RULES


def image_filter(root_caller: bool, uid: int, gid: int, is_watched: bool, machine: str = MACHINE) -> bytes:
    return build(image_rules(root_caller, uid, gid, is_watched), ENOSYS, machine)


def watch_filter(machine: str = MACHINE) -> bytes:
    """Goes on top of the workload's filter. The stricter answer wins, so this one grants nothing."""
    return build(WATCH_RULES, ALLOW, machine)
