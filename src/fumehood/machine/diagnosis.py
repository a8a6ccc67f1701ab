"""Why a launch failed on this host, and the narrowest remedy."""

import errno as errors
import os
import sys

import msgspec

from fumehood.errors import SetupError
from fumehood.kernel import cgroup, landlock
from fumehood.kernel.syscalls import AUDIT_ARCH
from fumehood.launch import landlocked

OLDEST_KERNEL = (5, 19)  # Landlock ABI 2
DENIED = (errors.EPERM, errors.EACCES)
NAMESPACE_STEPS = ("clone", "map_ids", "namespaces", "mount", "mount_proc", "pivot_root")
COUNTS = tuple(
    f"user.max_{kind}_namespaces" for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
)
APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
USERNS_CLONE = "kernel.unprivileged_userns_clone"
SYSCTLS = (*COUNTS, APPARMOR, USERNS_CLONE)
CONTAINER_SIGNS = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")
UPGRADE = "use Linux 5.19 or later"
UNMASK = (
    "run the container with `--security-opt systempaths=unconfined` (Podman: `unmask=/proc/*`; "
    "Kubernetes: `procMount: Unmasked`; a systemd unit: no ProtectKernelTunables, "
    "ProtectKernelLogs or ProcSubset)"
)
# The steps that use /proc and no other file, and the part of it that each needs.
PROC_STEPS = {"map_ids": "/proc", "namespaces": "/proc/sys", "keeper": "/proc"}


class HostFacts(msgspec.Struct, frozen=True, kw_only=True):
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


def gather() -> HostFacts:
    try:
        abi = landlock.abi()
    except OSError as error:
        abi = -(error.errno or errors.ENOSYS)
    points = [line.split(" ")[4] for line in _read("/proc/self/mountinfo").split("\n") if line]
    return HostFacts(
        kernel=os.uname().release,
        machine=os.uname().machine,
        interpreter=os.path.realpath(sys.executable),
        landlock_abi=abi,
        sysctls={name: _read("/proc/sys/" + name.replace(".", "/")) for name in SYSCTLS},
        is_root=os.geteuid() == 0,
        in_container=any(map(os.path.exists, CONTAINER_SIGNS)),
        under_seccomp="\nSeccomp:\t2" in _read("/proc/self/status"),
        # binfmt_misc lies on a folder that is always empty, so it covers nothing.
        proc_is_masked=any(p.startswith("/proc/") and not p.endswith("/binfmt_misc") for p in points)
        or not os.path.exists("/proc/sys"),
    )


def _read(path: str) -> str:
    try:
        return cgroup.read(path)
    except OSError:
        return ""


def diagnose(step: str, errno: int, detail: str, facts: HostFacts | None = None) -> SetupError:
    """The cause of a failed launch step, and the narrowest remedy."""
    facts = facts or gather()
    cause, remedy = cause_of(step, errno, facts)
    failure = f"{step}: {detail or os.strerror(errno)}"
    message = f"cannot start a sandbox: {f'{cause} ({failure})' if cause else failure}"
    forbidden = step in NAMESPACE_STEPS and cause and errno in (*DENIED, errors.ENOSPC)
    forbidden = forbidden or (step, errno) == ("namespaces", errors.EROFS)
    if forbidden and facts.landlock_abi >= landlocked.MINIMUM_ABI:
        message += "; if the host cannot be changed, the weaker `--isolation landlock` needs no namespaces"
    return SetupError(message, remedy)


def cause_of(step: str, errno: int, facts: HostFacts) -> tuple[str, str]:
    if facts.machine not in AUDIT_ARCH:
        return f"there is no system call table for {facts.machine}", "use an x86-64 or aarch64 host"
    if step == "landlock" and facts.landlock_abi < landlock.MINIMUM_ABI:
        return no_landlock(facts)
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
    if step in PROC_STEPS and errno == errors.EROFS:
        return f"{PROC_STEPS[step]} is read-only", UNMASK
    if step in PROC_STEPS and errno == errors.ENOENT and facts.proc_is_masked:
        return f"parts of {PROC_STEPS[step]} are masked", UNMASK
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
            "if the error names nftables, name at most 10 ports or load its NAT; else run `fumehood doctor`",
        )
    if step == "mount_overlay":
        return "the kernel refuses an overlay on this workspace", 'set filesystem.staging = "copy"'
    if step == "folder":
        return "", "make room in the state folder, or set FUMEHOOD_HOME to another"
    if step in ("mount", "grant"):
        return "", "check that the path still exists, is no symlink, and that you can reach it"
    return "", "run `fumehood capabilities`, and see the kernel's log (`dmesg`) for a refusal"


def _denied(step: str, facts: HostFacts) -> tuple[str, str] | None:
    if step == "clone" and facts.sysctls.get(USERNS_CLONE) == "0" and not facts.is_root:
        return f"{USERNS_CLONE} is 0", f"run `sudo sysctl {USERNS_CLONE}=1`"
    if step == "mount_proc" and facts.proc_is_masked:
        return "parts of /proc are masked, so the kernel mounts no new one", UNMASK
    if step == "clone" and facts.under_seccomp:
        return (
            "a seccomp profile around Fumehood, such as Docker's default, refuses new namespaces",
            "pass `--security-opt seccomp=FILE`, a copy of that profile which also allows clone, unshare, "
            "sethostname, mount, umount2, pivot_root, open_tree, move_mount and mount_setattr"
            + f"; and, as parts of /proc are masked too, {UNMASK}"
            * facts.proc_is_masked,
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


def no_landlock(facts: HostFacts) -> tuple[str, str]:
    if facts.landlock_abi > 0:
        return f"Landlock ABI {facts.landlock_abi} lets no file move between folders", UPGRADE
    if facts.landlock_abi == -errors.EOPNOTSUPP:
        return "Landlock is switched off", "add landlock to the kernel's lsm= boot parameter"
    if _is_old(facts):
        return f"Linux {facts.kernel} is too old", UPGRADE
    if facts.under_seccomp:
        return "a seccomp profile around Fumehood may hide Landlock", "allow the three landlock_* calls in it"
    return "the kernel has no Landlock", "use a kernel built with CONFIG_SECURITY_LANDLOCK"


def _is_old(facts: HostFacts) -> bool:
    major, minor = facts.kernel.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) < OLDEST_KERNEL
