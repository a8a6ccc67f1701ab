"""What this host can enforce, and why a launch failed on it."""

import errno as errors
import os
import sys
from collections.abc import Callable

import msgspec

from fumehood.errors import FumehoodError, SetupError
from fumehood.kernel import cgroup, landlock, mount, namespaces, privileges, seccomp
from fumehood.kernel.syscalls import AUDIT_ARCH
from fumehood.launch import filters, landlocked
from fumehood.model import Limit
from fumehood.supervisor.differences import differences
from fumehood.supervisor.limits import Enforcer, resolve_limits

OLDEST_KERNEL = (5, 19)  # Landlock ABI 2
DENIED = (errors.EPERM, errors.EACCES)
NAMESPACE_STEPS = ("clone", "map_ids", "namespaces", "mount", "mount_proc", "pivot_root")
COUNTS = tuple(
    f"user.max_{kind}_namespaces" for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
)
APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
USERNS_CLONE = "kernel.unprivileged_userns_clone"
UPGRADE = "use Linux 5.19 or later"
# Feature: the Landlock ABI that brought it, what it does, and what holds without it.
LANDLOCK_PARTS = {
    "landlock.truncate": (3, "truncation is checked", "only read-only mounts stop truncation"),
    "landlock.scopes": (
        6,
        "signals and abstract sockets stay inside",
        "namespaces alone keep signals inside, and unmanaged networking reaches the host's abstract sockets",
    ),
    "landlock.unix_sockets": (
        9,
        "the host's Unix sockets under granted paths are closed",
        "Unix sockets under granted paths are reachable",
    ),
}


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What tells the causes of a failed launch apart."""

    kernel: str
    machine: str
    interpreter: str
    landlock_abi: int  # or minus the error number
    sysctls: dict[str, str] = {}
    is_root: bool = False
    in_container: bool = False
    under_seccomp: bool = False
    proc_is_masked: bool = False


class _Stated(msgspec.Struct):
    memory: int | None = None
    cpus: float | None = None
    processes: int | None = None
    scratch: None = None
    output: None = None
    timeout: None = None
    lifetime: None = None


def gather() -> Facts:
    try:
        abi = landlock.abi()
    except OSError as error:
        abi = -(error.errno or errors.ENOSYS)
    sysctls = {
        name: _read(f"/proc/sys/{name.replace('.', '/')}") for name in (*COUNTS, APPARMOR, USERNS_CLONE)
    }
    points = [line.split(" ")[4] for line in _read("/proc/self/mountinfo").split("\n") if line]
    return Facts(
        kernel=os.uname().release,
        machine=os.uname().machine,
        interpreter=os.path.realpath(sys.executable),
        landlock_abi=abi,
        sysctls=sysctls,
        is_root=os.geteuid() == 0,
        in_container=any(
            map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"))
        ),
        under_seccomp="\nSeccomp:\t2" in _read("/proc/self/status"),
        # binfmt_misc lies on a folder that is always empty, so it covers nothing.
        proc_is_masked=any(p.startswith("/proc/") and not p.endswith("/binfmt_misc") for p in points),
    )


def _read(path: str) -> str:
    try:
        return cgroup.read(path)
    except OSError:
        return ""


def diagnose(step: str, errno: int, detail: str, facts: Facts | None = None) -> SetupError:
    """The cause of a failed launch step, and the narrowest remedy."""
    facts = facts or gather()
    cause, remedy = _cause(step, errno, facts)
    failure = f"{step}: {detail or os.strerror(errno)}"
    message = f"cannot start a sandbox: {f'{cause} ({failure})' if cause else failure}"
    forbidden = step in NAMESPACE_STEPS and cause and errno in (*DENIED, errors.ENOSPC)
    if forbidden and facts.landlock_abi >= landlocked.MINIMUM_ABI:
        message += "; if the host cannot be changed, the weaker `--isolation landlock` needs no namespaces"
    return SetupError(message, remedy)


def _cause(step: str, errno: int, facts: Facts) -> tuple[str, str]:
    if facts.machine not in AUDIT_ARCH:
        return f"there is no system call table for {facts.machine}", "use an x86-64 or aarch64 host"
    if step == "landlock" and facts.landlock_abi < landlock.MINIMUM_ABI:
        return _no_landlock(facts)
    if step == "landlock" and errno == errors.EOPNOTSUPP and facts.landlock_abi < landlocked.MINIMUM_ABI:
        return (
            f"with Landlock ABI {facts.landlock_abi} alone, any of your files could be truncated",
            'use Linux 6.2 or later, or isolation = "namespaces"',
        )
    if step == "clone" and errno in (errors.ENOSPC, errors.EUSERS):
        if off := next((name for name in COUNTS if facts.sysctls.get(name) == "0"), None):
            return f"{off} is 0", f"run `sudo sysctl {off}=16384`; inside another sandbox, start outside it"
        return (
            "no more namespaces are allowed",
            "end some sandboxes, or raise the user.max_*_namespaces sysctls",
        )
    if step in NAMESPACE_STEPS and errno in DENIED and (found := _denied(step, facts)):
        return found
    if step == "clone" and errno == errors.EINVAL:
        return "the kernel lacks a kind of namespace", "use a kernel built with CONFIG_USER_NS and the others"
    if step == "pivot_root" and errno == errors.EINVAL:
        return "the host's root cannot be swapped", "run from a real root file system, not an initramfs"
    if errno in (errors.ENOSYS, errors.EINVAL) and _is_old(facts):
        return f"Linux {facts.kernel} is too old", UPGRADE
    if step == "seccomp" and errno in (errors.ENOSYS, errors.EINVAL):
        return "the kernel takes no seccomp filter", "use a kernel built with CONFIG_SECCOMP_FILTER"
    if step == "seccomp" and errno == errors.EBUSY:
        return "another program already watches this one's system calls", (
            "run without --watch and --isolation landlock, which both need to"
        )
    if errno == errors.ENOSYS and facts.under_seccomp:
        return "a seccomp profile around Fumehood hides a system call", "allow that call in the profile"
    if errno in (errors.EAGAIN, errors.ENOMEM, errors.EMFILE, errors.ENFILE):
        return (
            "processes, memory or descriptors ran out",
            "end some sandboxes, or raise the limit (`ulimit -a`)",
        )
    if step == "network":
        return (
            "cannot set up the sandbox's network",
            "name at most 10 ports, or use a kernel with nftables NAT",
        )
    if step == "mount_overlay":
        return "the kernel refuses an overlay on this workspace", 'set filesystem.staging = "copy"'
    if step == "folder":
        return "", "make room in the state folder, or set FUMEHOOD_HOME to another"
    if step in ("mount", "grant"):
        return "", "check that the path still exists, is no symlink, and that you can reach it"
    return "", "run `fumehood capabilities`, and see the kernel's log (`dmesg`) for a refusal"


def _denied(step: str, facts: Facts) -> tuple[str, str] | None:
    if step == "clone" and facts.sysctls.get(USERNS_CLONE) == "0" and not facts.is_root:
        return f"{USERNS_CLONE} is 0", f"run `sudo sysctl {USERNS_CLONE}=1`"
    if step == "mount_proc" and facts.proc_is_masked:
        return (
            "parts of /proc are masked, so the kernel mounts no new one",
            "run the container with `--security-opt systempaths=unconfined` (Podman: `unmask=/proc/*`; "
            "Kubernetes: `procMount: Unmasked`)",
        )
    if step == "clone" and facts.under_seccomp:
        return (
            "a seccomp profile around Fumehood, such as Docker's default, refuses new namespaces",
            "pass `--security-opt seccomp=FILE`, a copy of that profile which also allows clone, unshare, "
            "sethostname, mount, umount2, pivot_root, open_tree, move_mount and mount_setattr",
        )
    if facts.in_container and step in ("mount", "mount_proc", "pivot_root"):
        return (
            "the container's security profile may forbid mounts",
            "allow mount and pivot_root in its AppArmor and seccomp profiles (`--security-opt`)",
        )
    # AppArmor lets the namespace be made and then withholds its capabilities, so any early step can fail.
    # A refused mount is another matter: with AppArmor in the way, no launch gets that far.
    early = step in ("clone", "map_ids", "namespaces")
    if early and facts.sysctls.get(APPARMOR) == "1" and not facts.is_root:
        return "AppArmor restricts user namespaces", _apparmor_remedy(facts.interpreter)
    if step == "clone":
        return (
            "the host refuses user namespaces",
            "run outside any chroot, and check the security module's log",
        )
    return None


def _apparmor_remedy(interpreter: str) -> str:
    import shlex

    path = "".join(f"\\{c}" if c in '"\\*?[]{}^@' else c for c in interpreter)
    name = "fumehood" + "".join(c if c.isascii() and c.isalnum() else "-" for c in interpreter)
    profile = shlex.quote(f'abi <abi/4.0>, profile {name} "{path}" flags=(unconfined) {{ userns, }}')
    file = f"/etc/apparmor.d/{name}"
    return (
        "allow them for this interpreter alone (`python -m venv --copies` makes one that nothing else uses): "
        f"printf '%s\\n' {profile} | sudo tee {file} && sudo apparmor_parser -r {file}"
    )


def _no_landlock(facts: Facts) -> tuple[str, str]:
    if facts.landlock_abi > 0:
        return f"Landlock ABI {facts.landlock_abi} lets no file move between folders", UPGRADE
    if facts.landlock_abi == -errors.EOPNOTSUPP:
        return "Landlock is switched off", "add landlock to the kernel's lsm= boot parameter"
    if _is_old(facts):
        return f"Linux {facts.kernel} is too old", UPGRADE
    if facts.under_seccomp:
        return "a seccomp profile around Fumehood may hide Landlock", "allow the three landlock_* calls in it"
    return "the kernel has no Landlock", "use a kernel built with CONFIG_SECURITY_LANDLOCK"


def _is_old(facts: Facts) -> bool:
    major, minor = facts.kernel.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) < OLDEST_KERNEL


def try_layers() -> dict[str, int]:
    """Takes each kernel step in a throwaway process. For each step reached: 0, or the error number."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            _try_layers(writer)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as lines:
        outcomes = {step: int(code) for step, code in map(str.split, lines)}
    os.waitpid(pid, 0)
    return outcomes


def _try_layers(report: int) -> None:
    uid, gid = os.geteuid(), os.getegid()

    def clone() -> None:
        if child := namespaces.clone(sum(namespaces.FLAGS.values())):
            os.waitpid(child, 0)
            os._exit(0)

    def confine(watch: bool) -> None:
        privileges.set_no_new_privs()
        seccomp.install(
            filters.watch_filter() if watch else filters.workload_filter(uid == 0), listener=watch
        )

    # The later steps of a chain run only once `clone` has given them a mount namespace of their own.
    in_namespaces: dict[str, Callable[[], None]] = {
        "clone": clone,
        "map_ids": lambda: namespaces.map_ids(1000, 1000, uid, gid),
        "namespaces": namespaces.forbid_user_namespaces,
        "mount": lambda: mount.mount("none", "/", None, mount.MS_REC | mount.MS_PRIVATE),
        "mount_proc": lambda: mount.mount("proc", "/proc", b"proc", mount.MS_RDONLY),
    }
    chains = [in_namespaces, {"seccomp": lambda: confine(False)}, {"watch": lambda: confine(True)}]
    for chain in chains:
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        for step, take in chain.items():
            try:
                take()
            except OSError as error:
                os.write(report, f"{step} {error.errno}\n".encode())
                break
            os.write(report, f"{step} 0\n".encode())
        os._exit(0)


def capabilities(facts: Facts | None = None, outcomes: dict[str, int] | None = None) -> list[dict[str, str]]:
    """Each feature's status and the reason, with a remedy where the host is in the way."""
    facts = facts or gather()
    tried = try_layers() if outcomes is None else outcomes

    def failure(*steps: str) -> SetupError | None:
        for step in steps:
            if step not in tried:
                return SetupError(f"the check of {step} did not finish", "see the kernel's log (`dmesg`)")
            if tried[step]:
                cause, remedy = _cause("seccomp" if step == "watch" else step, tried[step], facts)
                return SetupError(cause or f"{step}: {os.strerror(tried[step])}", remedy)
        return None

    abi = facts.landlock_abi
    layers = {
        "architecture": None if facts.machine in AUDIT_ARCH else SetupError(*_cause("", 0, facts)),
        "namespaces": failure("clone", "map_ids", "namespaces"),
        "mounts": failure("clone", "map_ids", "namespaces", "mount", "mount_proc"),
        "seccomp": failure("seccomp"),
        "landlock": None if abi >= landlock.MINIMUM_ABI else SetupError(*_no_landlock(facts)),
    }
    blocker = next(filter(None, layers.values()), None)
    rows = [
        _row("architecture", facts.machine, layers["architecture"]),
        _row("namespaces", "user, mount, PID, network, IPC, UTS and cgroup", layers["namespaces"]),
        _row("mounts", "a private mount table and a fresh /proc", layers["mounts"]),
        _row("seccomp", "the system call allow-list loads", layers["seccomp"]),
        _row("landlock", f"ABI {abi}", layers["landlock"]),
    ]
    if facts.machine == "aarch64":
        rows[0].update(status="experimental", reason="aarch64 has a system call table, but is untested")
    for feature, (needed, does, without) in LANDLOCK_PARTS.items():
        lack = SetupError(f"{without} (needs Landlock ABI {needed})", "use a newer kernel")
        rows.append(_row(feature, does, layers["landlock"] or (lack if abi < needed else None)))
    rows += [_limit_row("memory", _Stated(memory=1 << 28)), _limit_row("cpus", _Stated(cpus=0.5))]
    rows += [
        _limit_row("processes", _Stated(processes=64)),
        _row("limits.scratch", "tmpfs", layers["mounts"]),
    ]
    rows += [_row(f"limits.{name}", "supervisor") for name in ("output", "timeout", "lifetime")]
    for feature, does in {
        "isolation.namespaces": "namespaces, Landlock and seccomp together",
        "mode.read-only": "the workspace cannot be changed",
        "mode.workspace-write": "changes land in the workspace",
        "mode.staged": "changes wait, in an overlay or a copy, until they are applied",
        "mode.ephemeral": "an empty workspace, destroyed at the end",
        "network.disabled": "a private loopback and nothing else",
        "network.proxy": "allowed hosts and HTTP services, through the gateway",
        "network.unmanaged": "the host's network, unfiltered",
    }.items():
        rows.append(_row(feature, does, blocker))
    rows.append(_row("watch", "seccomp user notification; records are inferred", blocker or failure("watch")))
    too_old = SetupError(*_cause("landlock", errors.EOPNOTSUPP, facts))
    blocker = layers["architecture"] or layers["seccomp"] or failure("watch")
    return rows + _landlock_level(abi, too_old if abi < landlocked.MINIMUM_ABI else blocker)


def _landlock_level(abi: int, blocker: SetupError | None) -> list[dict[str, str]]:
    """The level, and a row for each way in which it is weaker. All other rows speak of namespaces."""
    level = _row("isolation.landlock", "Landlock and seccomp, with no namespaces; only if asked for", blocker)
    if blocker:
        return [level]
    weaker = [_row(f"isolation.landlock.{name}", "", SetupError(t)) for name, t in differences(abi).items()]
    return [level | {"status": "experimental"}, *weaker]


def _row(feature: str, reason: str, problem: FumehoodError | None = None) -> dict[str, str]:
    if problem is None:
        return {"feature": feature, "status": "supported", "reason": reason}
    remedy = {"remedy": problem.remedy} if problem.remedy else {}
    return {"feature": feature, "status": "unsupported", "reason": problem.message, **remedy}


def _limit_row(name: str, stated: _Stated) -> dict[str, str]:
    root = os.environ.get("FUMEHOOD_CGROUP")
    try:
        limits = resolve_limits(stated, root)
        if (mechanism := limits[name].mechanism) == "cgroup-v1":  # on v2, only a launch acquires the cgroup
            only = {key: limit if key == name else Limit(None, "none") for key, limit in limits.items()}
            Enforcer(f"check{os.urandom(4).hex()}", only, root).remove()
    except FumehoodError as error:
        return _row(f"limits.{name}", "", error)
    if mechanism == "cgroup-v2":
        reason = "cgroup-v2, which is tested against a stand-in only; every launch reads it back"
        return {**_row(f"limits.{name}", reason), "status": "experimental"}
    return _row(f"limits.{name}", mechanism)
