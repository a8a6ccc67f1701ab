#!/usr/bin/env python3
"""Says how a Linux process is confined. Usage: python3 THIS_FILE [--json] [PID]; by default, itself.

It only reads /proc, cgroup files and file metadata: it writes nothing, connects to nothing and prints no
variable's value. It is one file for Python 3.8 and later, so that it can be carried into any sandbox.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import stat
import struct
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

CONFINED, PARTIAL, EXPOSED, ABSENT, UNKNOWN = "confined", "partial", "exposed", "absent", "unknown"
MAX_READ = 32 << 20  # above the kernel's largest environment, and room for 100,000 mounts
MAX_LISTED = 8  # in a sentence; the facts hold them all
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

# axis: (controller, v1 files, v2 file, unit)
LIMITS = {
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.max", "bytes of memory"),
    "processes": ("pids", ("pids.max",), "pids.max", "processes"),
    "cpus": ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max", "CPUs"),
}
SOCKETS = [
    folder + name
    for folder in ("/run/", "/var/run/", "/run/user/{uid}/", "/host/run/")
    for name in (
        *("docker.sock", "docker/containerd/containerd.sock", "containerd/containerd.sock", "crio/crio.sock"),
        *("podman/podman.sock", "buildkit/buildkitd.sock", "k3s/containerd/containerd.sock"),
        *("cri-dockerd.sock", "dockershim.sock"),
    )
] + ["/var/lib/lxd/unix.socket", "/var/snap/lxd/common/lxd/unix.socket", "/var/lib/incus/unix.socket"]
SOCKET_NAME = re.compile(r"(docker|containerd|podman|crio|buildkit|lxd|incus).{0,200}\.sock")
SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZ)|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|(?<![A-Z])(KEY|PASS|PAT|AUTH|DSN|COOKIE)(?![A-Z])|_PWD"
)
PASSWORD_IN_URL = re.compile(r"://[^/:@\s]{0,256}:[^/@\s]{1,256}@")
SYSTEM_FOLDER = re.compile(r"/(|root|home(/[^/]+)?|var(/lib|/run)?|run|(etc|usr|boot|bin|sbin|lib)(/.*)?)")
HARMLESS_DEVICES = ("/null", "/zero", "/full", "/random", "/urandom", "/tty")


class CannotInspect(Exception):
    """There is no report to give."""


class CannotTell(Exception):
    """One axis is unknown, for this reason."""


class Finding(NamedTuple):
    verdict: str
    sentence: str
    facts: dict[str, Any]


class Mount(NamedTuple):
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


def plain(text: str) -> str:
    """Control, invisible and undecodable characters become escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(name[:120] for name in names[:MAX_LISTED]) + more


def capability_names(mask: int) -> list[str]:
    names = [*CAPABILITIES, *map(str, range(len(CAPABILITIES), 64))]
    return [f"cap_{name}" for bit, name in enumerate(names) if mask >> bit & 1]


def parse_status(text: str) -> dict[str, str]:
    # Not splitlines(): a process can put its other separators in its name, and so forge a field.
    return {key: value.strip() for key, _, value in (line.partition(":") for line in text.split("\n"))}


def parse_mounts(text: str) -> list[Mount]:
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
                Mount(row[2], unescape(row[3]), unescape(row[4]), kind, writable, options.split(","))
            )
    return mounts


class Process:
    """Reads through one descriptor on /proc/PID, which never comes to mean a later owner of that PID."""

    def __init__(self, fd: int, inspector: Process | None = None) -> None:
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
    def mounts(self) -> list[Mount]:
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


def capabilities(process: Process) -> Finding:
    sets = {name: process.capabilities(name) for name in SETS}
    if held := sets["permitted"]:
        with suppress(OSError, CannotTell):
            if not process.shares("user"):
                return Finding(PARTIAL, f"Over its own user namespace only, it holds {listed(held)}.", sets)
        return Finding(EXPOSED, f"It holds {listed(held)}.", sets)
    regained = {*sets["bounding"], *sets["inheritable"]}
    if regained and "0" in process.field("NoNewPrivs"):
        how = "by running a set-user-ID program or one with file capabilities, as no_new_privs is off"
        return Finding(EXPOSED, f"It holds none now, but could gain {len(regained)} {how}.", sets)
    why = "no_new_privs keeps it from gaining any" if regained else "all five sets are empty"
    return Finding(CONFINED, f"It holds none, and {why}.", sets)


def executable(process: Process) -> Finding:
    path = f"{process.path}/exe"
    about, raw = os.stat(path), attribute(path, "security.capability")
    _, permitted, inheritable, permitted_high, inheritable_high = struct.unpack_from("<5I", raw + bytes(20))
    names = capability_names(permitted | inheritable | (permitted_high | inheritable_high) << 32)
    setuid, setgid = bool(about.st_mode & stat.S_ISUID), bool(about.st_mode & stat.S_ISGID)
    program = os.readlink(path)
    facts = {"path": program, "file_capabilities": names, "setuid": setuid, "setgid": setgid}
    marks = [f"file capabilities ({listed(names)})"] * bool(names)
    marks += [f"set-user-ID {about.st_uid}"] * setuid + [f"set-group-ID {about.st_gid}"] * setgid
    if marks:
        return Finding(EXPOSED, f"{program} is a privileged program: it has {' and '.join(marks)}.", facts)
    return Finding(CONFINED, f"{program} has no file capabilities and no set-ID bits.", facts)


def no_new_privs(process: Process) -> Finding:
    if "0" in process.field("NoNewPrivs"):
        return Finding(EXPOSED, "Off: a program such as sudo can raise its privileges.", {"set": False})
    return Finding(CONFINED, "On: no program that it runs can raise its privileges.", {"set": True})


def seccomp(process: Process) -> Finding:
    modes = process.field("Seccomp")
    mode = "disabled" if "0" in modes else "filter" if "2" in modes else "strict"
    count = (
        min(map(int, process.field("Seccomp_filters"))) if "Seccomp_filters" in process.threads[0] else None
    )
    filters = "this kernel does not count the filters" if count is None else f"filters: {count}"
    sentence = {
        "disabled": "No filter stands between it and the kernel's system calls.",
        "strict": "Strict mode lets it only read, write and exit.",
        "filter": f"Its system calls are filtered ({filters}). What a filter allows is not visible here.",
    }[mode]
    return Finding(EXPOSED if mode == "disabled" else CONFINED, sentence, {"mode": mode, "filters": count})


def label(process: Process) -> Finding:
    text = ""
    for path in ("attr/apparmor/current", "attr/current"):
        try:
            text = text or read(path, process.fd).strip("\0\n")
        except OSError as error:  # EINVAL is how the kernel says that no module labels processes
            if error.errno != errno.EINVAL and (error.errno != errno.ENOENT or path == "attr/current"):
                raise
    return judge_label(text)


def judge_label(text: str) -> Finding:
    facts = {"label": text or None}
    if text.endswith((" (enforce)", " (kill)")):
        return Finding(CONFINED, f"AppArmor holds it to the profile {text}.", facts)
    if text in ("", "kernel") or re.search(
        r"^unconfined$|\((unconfined|complain)\)$|:(unconfined\w*|spc)_t\b", text
    ):
        return Finding(ABSENT, f"Neither AppArmor nor SELinux restricts it (label: {text or 'none'}).", facts)
    with suppress(OSError):
        if text.count(":") >= 2 and read("/sys/fs/selinux/enforce").strip() == "1":
            return Finding(CONFINED, f"SELinux is enforcing, and labels it {text}.", facts)
        if text.count(":") >= 2:
            return Finding(ABSENT, f"SELinux labels it {text}, but is not enforcing.", facts)
    return Finding(UNKNOWN, f"Its label is {text}, but whether that is enforced cannot be read.", facts)


def namespace(kind: str, process: Process) -> Finding:
    facts = {"inode": process.namespace(kind), "shared_with_host": process.shares(kind)}
    if facts["shared_with_host"]:
        verdict = ABSENT if kind in ("uts", "cgroup", "time") else EXPOSED
        return Finding(verdict, f"It shares the host's {NAMESPACES[kind][1]}.", facts)
    if not process.is_inspector and facts["inode"] == process.inspector.namespace(kind):
        return Finding(PARTIAL, f"Its {kind} namespace is not the host's, but it is the inspector's.", facts)
    return Finding(CONFINED, f"Its {kind} namespace is not the host's.", facts)


def root(process: Process) -> Finding:
    path = os.readlink("root", dir_fd=process.fd)
    facts = {"path": path, "chroot": path != "/" or all(mount.path != "/" for mount in process.mounts)}
    if facts["chroot"]:
        return Finding(
            EXPOSED, "It is in a chroot, which changes how paths resolve and is no boundary.", facts
        )
    if process.shares("mnt"):
        return Finding(EXPOSED, "Its root folder is on the host's own tree of mounts.", facts)
    top = next(mount for mount in process.mounts if mount.path == "/")
    if process.is_inspector:
        if top.type not in ("tmpfs", "overlay"):  # a host's root can be a subvolume, or a folder, too
            raise CannotTell(f"its root is on {top.type}, and may or may not be the host's")
    elif os.path.samestat(os.stat("root", dir_fd=process.fd), os.stat("root", dir_fd=process.inspector.fd)):
        return Finding(PARTIAL, "It has its own mounts, but the same root folder as the inspector.", facts)
    return Finding(CONFINED, f"It has a root folder of its own, on {top.type}.", facts)


def mounts(process: Process) -> Finding:
    try:
        all_host = process.shares("mnt")
    except CannotTell:
        all_host = False
    outside = all_host or process.namespace("mnt") != process.inspector.namespace("mnt")
    devices = {mount.device for mount in process.inspector.mounts} if outside else set()
    host, wide, unsure = [], [], []
    for mount in process.mounts:
        harmless = mount.source in HARMLESS_DEVICES and mount.path == "/dev" + mount.source
        if not mount.writable or harmless or mount.type in ("proc", "devpts", "mqueue"):
            continue
        if all_host or mount.device in devices or mount.type not in ("tmpfs", "ramfs", "overlay"):
            host.append(mount.path)
            if SYSTEM_FOLDER.fullmatch(mount.source) and (all_host or mount.type != "overlay"):
                wide.append(mount.path)
        elif not outside or mount.type == "overlay":
            unsure.append(mount.path)
    # The mount that holds a chroot is missing from the list.
    chrooted = all(mount.path != "/" for mount in process.mounts)
    if chrooted and not os.statvfs(f"{process.path}/root").f_flag & os.ST_RDONLY:
        (host if all_host else unsure).append("/")
    settings = process.resolve("/proc/sys/kernel/core_pattern")
    if settings and not os.statvfs(settings[-1]).f_flag & os.ST_RDONLY and process.may_write(settings):
        host.append("/proc/sys")
        wide.append("/proc/sys")
    facts = {"writable": host, "unknown_origin": unsure}
    doubt = f" Whether the host shares the writable {listed(unsure)} cannot be told from here." * bool(unsure)
    if wide:
        return Finding(EXPOSED, f"Whole file systems or system folders are writable: {listed(wide)}.", facts)
    if host:
        return Finding(PARTIAL, f"Host folders are mounted writable at {listed(host)}.{doubt}", facts)
    return Finding(UNKNOWN if unsure else CONFINED, doubt.strip() or "No host mount is writable.", facts)


def cgroup_of(membership: str, controller: str) -> tuple[int, str]:
    rows = [line.split(":", 2) for line in membership.split("\n") if line]
    found = [(1, path) for _, names, path in rows if controller in names.split(",")]
    found += [(2, path) for _, names, path in rows if not names]
    if not found:
        raise CannotTell(f"the kernel lists no {controller} cgroup for it")
    return found[0]


def judge_limit(name: str, membership: str, seen: list[Mount], whole: bool, ours: str = "") -> Finding:
    """The tightest limit on the way up. `whole`: no namespace hides the top. `ours`: the inspector's."""
    controller, v1_files, v2_file, unit = LIMITS[name]
    version, path = cgroup_of(membership, controller)
    views = [m for m in seen if (m.type == "cgroup2" if version == 2 else controller in m.options)]
    views = [m for m in views if m.type.startswith("cgroup") and beneath(path, m.source)]
    if not views or ".." in path.split("/"):
        raise CannotTell(f"its {controller} cgroup is not mounted where the inspector can see it")
    view, found = min(views, key=lambda mount: len(mount.source)), []
    while True:
        folder = f"{view.path}/{path[len(view.source) :]}"
        os.stat(f"{folder}/cgroup.procs")  # so that a hidden cgroup is not taken for one without a limit
        with suppress(FileNotFoundError):  # the controller is off at this level
            words = " ".join(read(f"{folder}/{f}") for f in (v1_files if version == 1 else [v2_file])).split()
            if words[0] != "max" and 0 <= int(words[0]) < 1 << 62:
                found.append((int(words[0]) / int(words[1]) if name == "cpus" else int(words[0]), path))
        if path == view.source:
            break
        path = os.path.dirname(path)
    complete = whole and view.source == "/"
    if not found and not complete:
        raise CannotTell(f"no {controller} limit is visible, but the cgroups above are hidden")
    if not found:
        return Finding(EXPOSED, f"No cgroup limits its {name}.", {"version": version, "value": None})
    value, path = min(found, key=lambda pair: pair[0])
    facts = {"version": version, "value": value, "cgroup": path}
    sentence = f"cgroup v{version} allows at most {value:,} {unit}"
    if ours and beneath(cgroup_of(ours, controller)[1], path):
        return Finding(PARTIAL, f"It has no tighter limit than the inspector: {sentence} to both.", facts)
    return Finding(CONFINED, f"Its {sentence}.", facts)


def beneath(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def limit(name: str, process: Process) -> Finding:
    inspector, whole = process.inspector, False
    with suppress(OSError, CannotTell):
        whole = inspector.shares("cgroup")
    ours = "" if process.is_inspector else read("cgroup", inspector.fd)
    return judge_limit(name, read("cgroup", process.fd), inspector.mounts, whole, ours)


def sockets(process: Process) -> Finding:
    paths = [path.replace("{uid}", process.field("Uid")[0].split()[1]) for path in SOCKETS]
    paths += [mount.path for mount in process.mounts if SOCKET_NAME.search(f"{mount.source} {mount.path}")]
    facts: dict[str, list[str]] = {"reachable": [], "denied": [], "unchecked": []}
    reason = ""
    for path in dict.fromkeys(paths):
        try:
            if (steps := process.resolve(path)) and stat.S_ISSOCK(os.stat(steps[-1]).st_mode):
                facts["reachable" if process.may_write(steps) else "denied"].append(path)
        except (OSError, CannotTell) as error:
            facts["unchecked"].append(path)
            reason = why_not(error)
    if found := facts["reachable"]:
        return Finding(EXPOSED, f"Permissions let it command a container engine at {listed(found)}.", facts)
    if reason:
        return Finding(UNKNOWN, reason, facts)
    if found := facts["denied"]:
        return Finding(PARTIAL, f"Only file permissions keep it from {listed(found)}.", facts)
    return Finding(CONFINED, "No container socket is within reach at the usual paths, or mounted in.", facts)


def secret_names(environment: str) -> list[str]:
    pairs = (entry.partition("=") for entry in environment.split("\0"))
    return sorted(
        {
            n
            for n, _, value in pairs
            if value and (SECRET_NAME.search(n.upper()) or PASSWORD_IN_URL.search(value))
        }
    )


def secrets(process: Process) -> Finding:
    environment = read("environ", process.fd)
    entries = environment.split("\0")
    # What follows an overwritten part may be the tail of a value, which must not be printed as a name.
    if entries.pop() or not all("=" in entry for entry in entries):
        raise CannotTell("it has overwritten the environment that it started with")
    if names := secret_names(environment):
        sentence = f"These variables look like secrets, though they may hold placeholders: {listed(names)}."
        return Finding(EXPOSED, sentence, {"names": names})
    return Finding(CONFINED, "No variable that it started with looks like a secret.", {"names": []})


AXES: dict[str, Callable[[Process], Finding]] = {
    **{check.__name__: check for check in (capabilities, executable, no_new_privs, seccomp, label)},
    **{f"namespace.{kind}": partial(namespace, kind) for kind in NAMESPACES},
    **{f"limit.{name}": partial(limit, name) for name in LIMITS},
    **{check.__name__: check for check in (root, mounts, sockets, secrets)},
}


def why_not(error: Exception) -> str:
    if isinstance(error, OSError):
        path = re.sub(r"^/proc/self/fd/\d+/", "", str(error.filename or "it"))
        hint = "; inspect as its owner or as root" if isinstance(error, PermissionError) else ""
        return f"Cannot read {path} ({error.strerror}){hint}."
    return (
        f"Cannot tell: {error if isinstance(error, CannotTell) else 'the kernel used an unfamiliar format'}."
    )


def harmless(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: harmless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [harmless(item) for item in value]
    return plain(value) if isinstance(value, str) else value


def examine(process: Process) -> dict[str, Any]:
    program, axes = process.identity(), []
    for axis, check in AXES.items():
        try:
            finding = check(process)
        except (OSError, CannotTell, ValueError, IndexError) as error:
            finding = Finding(UNKNOWN, why_not(error), {})
        axes.append({"axis": axis, **finding._asdict()})
    # A dying process reads as empty, which must not pass for confined.
    if process.identity() != program:
        raise CannotInspect("the process ended or became another program while it was being read")
    pid, name = int(process.field("Pid")[0]), process.field("Name")[0]
    view = "inside" if process.is_inspector else "outside"
    return dict(harmless({"schema": 1, "pid": pid, "name": name, "view": view, "axes": axes}))


def inspect(pid: int | None = None) -> dict[str, Any]:
    """The report on a process; by default, on this one."""
    opened = []
    try:
        for name in ["self"] if pid is None else ["self", str(pid)]:
            opened.append(os.open(f"/proc/{name}", os.O_RDONLY | os.O_DIRECTORY))
        inspector = Process(opened[0])
        return examine(inspector if pid in (None, os.getpid()) else Process(opened[1], inspector))
    except OSError as error:
        if not opened:
            raise CannotInspect("/proc cannot be read here, so nothing can be told") from None
        if isinstance(error, PermissionError):
            raise CannotInspect(f"not permitted to read process {pid or 'self'}") from None
        raise CannotInspect(f"process {pid} has ended, or is not visible from here") from None
    finally:
        for fd in opened:
            os.close(fd)


def render(report: dict[str, Any], width: int = 0) -> str:
    """One line an axis, or wrapped to `width`."""
    lines = [f"Process {report['pid']} ({report['name']}), seen from {report['view']}", ""]
    for axis in report["axes"]:
        rows = [f"{axis['verdict']:<10}{axis['axis']:<18}{axis['sentence']}"]
        if axis["axis"] == "capabilities":
            for name, held in axis["facts"].items():
                lacks = [c for c in capability_names((1 << len(CAPABILITIES)) - 1) if c not in held]
                words = "all" + f" but {', '.join(lacks)}" * bool(lacks)
                rows.append(f"{'':<12}{name:<16}{words if len(lacks) < 8 else ', '.join(held) or 'none'}")
        wrap = partial(
            textwrap.fill, width=max(width, 60), subsequent_indent=" " * 28, break_on_hyphens=False
        )
        lines += map(wrap, rows) if width else rows
    verdicts = [axis["verdict"] for axis in report["axes"]]
    counts = [
        f"{verdicts.count(v)} {v}" for v in (EXPOSED, PARTIAL, UNKNOWN, ABSENT, CONFINED) if v in verdicts
    ]
    note = 'The "host" is this kernel. A virtual machine around it, Landlock and firewalls do not show here.'
    return "\n".join([*lines, "", ", ".join(counts) + ".", note])


def show(report: dict[str, Any], as_json: bool) -> None:
    width = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    text = json.dumps(report, indent=2) if as_json else render(report, width)
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def main(argv: list[str]) -> int:
    words = [word for word in argv if word != "--json"]
    try:
        if words and not re.fullmatch(r"[0-9]{1,10}", " ".join(words)):
            raise CannotInspect("usage: python3 THIS_FILE [--json] [PID]")
        show(inspect(int(words[0]) if words else None), "--json" in argv)
    except CannotInspect as error:
        print(error, file=sys.stderr)
        return 125
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
