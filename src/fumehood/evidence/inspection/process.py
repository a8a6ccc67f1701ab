"""Reads a process's state from /proc, and judges nothing."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from .finding import CannotTell

MAX_READ = 32 << 20  # above the kernel's largest environment, and room for 100,000 mounts
MAX_LINKS = 40  # as in the kernel
CAPABILITIES = re.findall(  # in the order of their bits
    r"\w+",
    """chown dac_override dac_read_search fowner fsetid kill setgid setuid setpcap linux_immutable
    net_bind_service net_broadcast net_admin net_raw ipc_lock ipc_owner sys_module sys_rawio sys_chroot
    sys_ptrace sys_pacct sys_admin sys_boot sys_nice sys_resource sys_time sys_tty_config mknod lease
    audit_write audit_control setfcap mac_override mac_admin syslog wake_alarm block_suspend audit_read
    perfmon bpf checkpoint_restore""",
)
SETS = dict(effective="CapEff", permitted="CapPrm", inheritable="CapInh", ambient="CapAmb", bounding="CapBnd")  # noqa: C408

# kind: (the inode number that the kernel fixes for the host's namespace, what sharing it means)
NAMESPACES = {
    "user": (0xEFFFFFFD, "user IDs, so root in it is the host's root"),
    "mnt": (0xEFFFFFF8, "mounts"),
    "pid": (0xEFFFFFFC, "process IDs"),
    "net": (0xEFFFFFF9, "network, with its loopback services and abstract sockets"),
    "ipc": (0xEFFFFFFF, "shared memory and message queues"),
    "uts": (0xEFFFFFFE, "host name"),
    "cgroup": (0xEFFFFFFB, "view of cgroups"),
    "time": (0xEFFFFFFA, "clocks"),
}
FIXED_SINCE = (6, 18)  # before it, the host's mnt and net namespaces drew their numbers at boot
FIRST_DRAWN = 0xF0000000
NS_GET_USERNS = 0xB701


class MountEntry(NamedTuple):
    device: str
    source: str  # the folder of the file system that is mounted
    path: str
    type: str
    writable: bool
    options: list[str]


def read(path: str, folder: int | None = None) -> str:
    with open(path, "rb", opener=partial(os.open, dir_fd=folder)) as file:
        content = file.read(MAX_READ + 1)
    if len(content) > MAX_READ:
        raise CannotTell(f"{path} is larger than {MAX_READ >> 20} MiB")
    return content.decode(errors="surrogateescape")


def capability_names(mask: int) -> list[str]:
    names = [*CAPABILITIES, *map(str, range(len(CAPABILITIES), 64))]
    return [f"cap_{name}" for bit, name in enumerate(names) if mask >> bit & 1]


def parse_status(text: str) -> dict[str, str]:
    # Not splitlines(): a process can put its other separators in its name, and so forge a field.
    return {key: value.strip() for key, _, value in (line.partition(":") for line in text.split("\n"))}


def parse_mounts(text: str) -> list[MountEntry]:
    """Leaves out a mount that has another stacked right on it."""
    unescape = partial(re.sub, r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)))
    rows = [line.split(" ") for line in text.split("\n") if line]
    covered = {(row[1], row[4]) for row in rows if row[0] != row[1]}
    mounts = []
    for row in rows:
        kind, _, options = row[row.index("-", 6) + 1 :][:3]
        writable = "ro" not in (*row[5].split(","), *options.split(","))
        if (row[0], row[4]) not in covered:
            mounts.append(
                MountEntry(row[2], unescape(row[3]), unescape(row[4]), kind, writable, options.split(","))
            )
    return mounts


class InspectedProcess:
    """Reads through one descriptor on /proc/PID, which never comes to mean a later owner of that PID."""

    def __init__(self, fd: int, inspector: InspectedProcess | None = None) -> None:
        self.fd = fd
        self.inspector = inspector or self
        self.is_inspector = inspector is None
        self.path = f"/proc/self/fd/{fd}"

    def identity(self) -> tuple[int, int] | None:
        """Which program it runs. Raises if it has ended."""
        if parse_status(read("status", self.fd))["State"][0] in "ZX":
            raise ProcessLookupError
        with suppress(OSError):
            program = os.stat("exe", dir_fd=self.fd)
            return program.st_dev, program.st_ino
        return None

    @cached_property
    def threads(self) -> list[dict[str, str]]:
        """Privileges belong to threads, and a process is as free as its freest one."""
        found = [parse_status(read("status", self.fd))]
        if found[0].get("Threads") != "1":
            for thread in os.listdir(f"{self.path}/task"):
                with suppress(FileNotFoundError, ProcessLookupError):
                    found.append(parse_status(read(f"task/{thread}/status", self.fd)))
        return found

    def field(self, name: str) -> list[str]:
        if name not in self.threads[0]:
            raise CannotTell(f"this kernel does not report {name}")
        return [thread[name] for thread in self.threads]

    def capabilities(self, name: str) -> list[str]:
        held = 0
        for mask in self.field(SETS[name]):
            held |= int(mask, 16)
        return capability_names(held)

    @cached_property
    def mounts(self) -> list[MountEntry]:
        return parse_mounts(read("mountinfo", self.fd))

    def namespace(self, kind: str) -> int:
        return int(os.readlink(f"ns/{kind}", dir_fd=self.fd).partition("[")[2][:-1])

    def shares(self, kind: str) -> bool:
        """Whether this namespace is the host's."""
        number = self.namespace(kind)
        if number == NAMESPACES[kind][0]:
            return True
        if number < FIRST_DRAWN:
            raise CannotTell("its namespaces are not numbered as Linux does it; the kernel may be emulated")
        if kind not in ("mnt", "net") or kernel_version() >= FIXED_SINCE:
            return False
        if kind == "mnt" and number <= FIRST_DRAWN + 1:  # drawn at boot, and never given back
            return True
        if self.made_by_a_user_namespace(kind):
            return False
        if not self.is_inspector:
            if number == self.inspector.namespace(kind):
                return self.inspector.shares(kind)
            if self.inspector.shares(kind):
                return False
        elif kind == "net" and os.path.exists("/proc/sys/net/core/somaxconn"):
            return os.path.exists("/proc/sys/net/core/netdev_max_backlog")  # only the host's has this setting
        raise CannotTell(f"this kernel has no fixed number for the host's {kind} namespace, nor another sign")

    def made_by_a_user_namespace(self, kind: str) -> bool:
        with suppress(OSError), open(f"{self.path}/ns/{kind}", "rb") as file:
            owner = fcntl.ioctl(file, NS_GET_USERNS)
            try:
                return os.fstat(owner).st_ino != NAMESPACES["user"][0]
            finally:
                os.close(owner)
        return False

    def may(self, path: str, bit: int) -> bool:
        """By mode bits and capabilities. `bit` is os.W_OK or os.X_OK."""
        about = os.stat(path)
        groups = [self.field("Gid")[0].split()[3], *self.field("Groups")[0].split()]
        owns = str(about.st_uid) == self.field("Uid")[0].split()[3]
        if about.st_mode >> (6 if owns else 3 if str(about.st_gid) in groups else 0) & bit:
            return True
        overrides = {"cap_dac_override", *["cap_dac_read_search"] * (bit == os.X_OK)}
        if overrides & set(self.capabilities("permitted")):
            return True
        if attribute(path, "system.posix_acl_access"):
            raise CannotTell("an access control list decides, and those are not evaluated")
        return False

    def resolve(self, path: str) -> list[str]:
        """The steps to `path`, or none. Left to the kernel, an absolute link would lead to our own root."""
        steps, pending, links = [f"{self.path}/root"], path.split("/"), 0
        os.stat(steps[0])
        while pending:
            name = pending.pop(0)
            if name == "..":
                steps = steps[:-1] or steps
            elif name not in ("", "."):
                step = f"{steps[-1]}/{name}"
                try:
                    is_link = stat.S_ISLNK(os.lstat(step).st_mode)
                except (FileNotFoundError, NotADirectoryError):
                    return []
                except PermissionError:
                    if self.is_inspector or not self.may(steps[-1], os.X_OK):
                        return []
                    raise
                if not is_link:
                    steps.append(step)
                elif (links := links + 1) > MAX_LINKS:
                    return []
                else:
                    target = os.readlink(step)
                    steps = steps[:1] if target.startswith("/") else steps
                    pending[:0] = target.split("/")
        return steps

    def may_write(self, steps: list[str]) -> bool:
        if self.is_inspector:  # exact, where IDs that a user namespace cannot name would mislead
            return os.access(steps[-1], os.W_OK, effective_ids=True)
        return all(self.may(step, os.X_OK) for step in steps[:-1]) and self.may(steps[-1], os.W_OK)


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def attribute(path: str, name: str) -> bytes:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return b""
        raise
