"""The part of every sandbox that is a plain Unix system: programs, devices and accounts."""

import os
from itertools import islice, takewhile

from fumehood.ipc.inside import HOSTNAME
from fumehood.ipc.plan import HOME, Mount
from fumehood.kernel.privileges import is_root
from fumehood.planner.layout import Layout
from fumehood.workspace.files.host import Host

USER = "sandbox"
ROOT_ONLY = "only root may read it"
MAX_SEARCHED = 32  # names in a folder of /proc; to look at more takes longer than to mount it

FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store")
PROCESSOR = ("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage")
# What packages install, or make from what is installed, outside /usr. Services keep their data beside these.
PACKAGE_DATA = (
    *(f"/var/lib/{name}" for name in ("dpkg", "rpm", "pacman/local", "gems", "ghc", "texmf", "ghostscript")),
    *(f"/var/lib/{name}" for name in ("aspell", "ispell", "dictionaries-common", "sgml-base")),
    "/var/cache/fontconfig",
)
PARTS = {"the system": FOLDERS, "processor facts": PROCESSOR, "the packages' data": PACKAGE_DATA}
NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
    "/var/run": "/run",
    "/var/lock": "/run/lock",
    "/run/shm": "/dev/shm",
}


def system_layout(
    host: Host, uid: int, gid: int, root_caller: bool, unmanaged: bool, has_image: bool = False
) -> Layout:
    """An image brings its own programs, accounts, /tmp and home."""
    layout = Layout()
    parts = {"processor facts": PROCESSOR} if has_image else PARTS
    for why, path in ((why, path) for why, paths in parts.items() for path in paths):
        found = host.trace(path)
        if found.is_dir and layout.visible(found.real):
            layout.add_links_to(host, found)
        elif found.is_dir:
            layout.grant(host, "system", found, why)

    private = [
        *_proc(),
        Mount("devpts", "/dev/pts", why="private terminals"),
        Mount("scratch", "/tmp", why="temporary files"),
        Mount("scratch", "/dev/shm", why="shared memory"),
        Mount("scratch", HOME, why="a temporary home"),
        *(Mount("device", f"/dev/{n}", f"/dev/{n}", False) for n in DEVICES if host.exists(f"/dev/{n}")),
    ]
    layout.mounts.update({m.target: m for m in private if not (has_image and m.target in ("/tmp", HOME))})
    layout.links.update(LINKS)
    generated = _generated(host, uid, gid, unmanaged)
    layout.files.update({path: generated[path] for path in (NETWORK_FILES if has_image else generated)})
    if has_image:
        layout.files["/etc/hostname"] = f"{HOSTNAME}\n".encode()
        del layout.links["/var/lock"]
    if root_caller and unmanaged:
        layout.masks["/proc/sys/net"] = Mount("hide", "/proc/sys/net", why="holds the host's network keys")
    if root_caller:
        for entry in _kernel_entries():
            if entry.is_file(follow_symlinks=False) and entry.stat().st_mode & 0o404 == 0o400:
                layout.masks[entry.path] = Mount("hide", entry.path, "", False, ROOT_ONLY)
    return layout


def _proc() -> list[Mount]:
    """Debuggers and thread libraries write in /proc/PID. Nothing else there is the sandbox's to change."""
    why = "the sandbox's own processes"
    # Root could write the kernel's settings with no capability, and what cannot be listed cannot be covered.
    if is_root() or "sys" not in (entries := {entry.name: entry for entry in _kernel_entries()}):
        return [Mount("proc", "/proc", why=why)]
    return [Mount("processes", "/proc", why=why)] + [
        Mount("proc", entry.path, "", entry.is_dir(), "the kernel's settings")
        for name, entry in entries.items()
        if name in ("sys", "irq", "bus") or _has_settings(entry)
    ]


def _kernel_entries() -> list[os.DirEntry[str]]:
    """The kernel's own files in /proc. The plan cache skips them, as only their times change."""
    try:
        with os.scandir("/proc") as listing:  # the kernel lists its own files before the processes
            return list(takewhile(lambda entry: not entry.name.isdigit(), listing))
    except OSError:
        return []


def _has_settings(top: os.DirEntry[str]) -> bool:
    """Whether anybody may write a file here. Each mount slows a launch, so the rest get none."""
    entries = [top]
    for count, entry in enumerate(entries):
        if count == MAX_SEARCHED:
            return True
        try:
            if entry.is_dir(follow_symlinks=False):
                with os.scandir(entry.path) as listing:
                    entries += islice(listing, MAX_SEARCHED)
            elif not entry.is_symlink() and entry.stat().st_mode & 0o222:
                return True
        except OSError:
            if os.access(entry.path, os.X_OK):  # otherwise the workload cannot enter it either
                return True
    return False


def _system_accounts(host: Host, name: str) -> bytes:
    """Debian's standard accounts, which archives name. They come from the package, not from this host."""
    lines = host.read(f"/usr/share/base-passwd/{name}.master").splitlines(keepends=True)
    return b"".join(line for line in lines if not line.startswith((b"root:", b"nobody:")))


def _generated(host: Host, uid: int, gid: int, unmanaged: bool) -> dict[str, bytes]:
    users = (
        f"{USER}:x:{uid}:{gid}:Sandbox:{HOME}:/bin/sh\n"
        "root:x:0:0:root:/root:/usr/sbin/nologin\n"
        "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
    )
    groups = f"{USER}:x:{gid}:\nroot:x:0:\nnobody:x:65534:\n"
    own_name = f"127.0.1.1 {HOSTNAME}\n".encode()
    hosts = b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n"
    resolver = b"nameserver 127.0.0.1\noptions timeout:1 attempts:1\n"
    if unmanaged:  # otherwise the sandbox's own resolver answers, on its loopback
        hosts = (host.read("/etc/hosts") or hosts).rstrip(b"\n") + b"\n"
        resolver = host.read("/etc/resolv.conf")
    return {
        # The sandbox's user comes first, so that it is found even when the caller is nobody.
        "/etc/passwd": users.encode() + _system_accounts(host, "passwd"),
        "/etc/group": groups.encode() + _system_accounts(host, "group"),
        "/etc/hosts": hosts + own_name,
        "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/resolv.conf": resolver,
    }
