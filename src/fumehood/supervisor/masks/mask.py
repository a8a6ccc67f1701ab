"""The masks of a plan, each with what it keeps from a sandbox and the host's file that it lies on."""

import os
from contextlib import suppress
from typing import Literal

from fumehood.ipc.plan import HOME, MASKS, Mount, Plan
from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import identity, nearest, parent
from fumehood.workspace.files.versions import Version
from fumehood.workspace.sensitive import host_run

MAX_KEPT_OPEN = 256  # files whose earlier content can be put back
WATCHED = {*MASKS, "read", "write"}  # kinds of mount
MaskRole = Literal[
    "secret",  # may be neither read nor written
    "config",  # git's: it may have a secret, and some keys may not be written
    "control",  # the host runs it
    "fixed",  # may not be written
    "pin",
    "grant",  # a single file, whose mount would go on showing the old one
]


def wait_for_rename(path: str) -> None:
    """A rename takes the mask away first, and sends its events last. A listing waits for it to end."""
    with suppress(OSError), os.scandir(parent(path)) as listing:
        next(listing, None)


class Mask:
    """With `keep`, the file beneath it is kept open, and so can be put back when it has been replaced."""

    def __init__(self, mount: Mount, path: str, role: MaskRole, base: str, *, keep: bool) -> None:
        self.mount, self.path, self.role, self.is_kept = mount, path, role, keep
        self.base = base  # the kind of mount that it lies on
        self.is_guarded_file = role not in ("pin", "grant") and not mount.is_dir
        self.fd = self._latest = -1
        self.reopen()
        self.accept()

    def reopen(self) -> None:
        """Notes which file is there now. While it is open, no other can have its inode number."""
        self._latest = _closed(self._latest)
        if self.is_kept:
            with suppress(OSError):
                self._latest = open_exactly(self.path, os.O_NOFOLLOW)
        found = os.fstat(self._latest) if self._latest >= 0 else None
        self.identity = (found.st_dev, found.st_ino) if found else identity(self.path)

    def accept(self) -> None:
        """Accepts the file that `reopen` last found as the host's own version."""
        _closed(self.fd)
        self.fd, self._latest = self._latest, -1
        self.folder = identity(parent(self.path)) if self.role == "config" else None

    def is_lost(self) -> bool:
        try:
            found = os.lstat(self.path)
        except OSError:
            return self.identity is not None
        if not found.st_nlink:
            wait_for_rename(self.path)
            return identity(self.path) != self.identity
        return (found.st_dev, found.st_ino) != self.identity

    def earlier_version(self) -> Version | None:
        return self._version(self.fd)

    def later_version(self) -> Version | None:
        return self._version(self._latest)

    def _version(self, fd: int) -> Version | None:
        try:
            version = versions.read_open(fd)
        except OSError:
            return None
        return version if version and version.is_whole else None

    def close(self) -> None:
        self.fd, self._latest = _closed(self.fd), _closed(self._latest)


def _closed(fd: int) -> int:
    if fd >= 0:
        os.close(fd)
    return -1


def masks_of(plan: Plan) -> list[Mask]:
    if not plan.has_namespaces:
        return []
    home = next((m.source for m in plan.mounts if m.target == HOME and m.source), HOME)
    kinds = {m.target: m.kind for m in plan.mounts if m.kind != "pin"} | {"/": "frame"}
    shadows = {shadow.path: shadow.kind for shadow in plan.project.shadows}
    masks: list[Mask] = []
    room = MAX_KEPT_OPEN
    mounts = [m for m in plan.mounts if m.kind in WATCHED and not m.target.startswith("/proc/")]
    for mount in sorted(mounts, key=lambda m: m.target.count("/")):
        base: str = kinds[nearest(parent(mount.target), kinds) or "/"]
        role = _role(mount, base, shadows.get(mount.target))
        # What the host does to its own files cannot reach a copy of them.
        if role and not (mount.target.startswith(plan.workspace + "/") and plan.staging == "copy"):
            path = home + mount.target[len(HOME) :] if mount.target.startswith(HOME + "/") else mount.target
            base = "stage" if plan.staging and mount.target.startswith(plan.workspace + "/") else base
            keep = room > 0 and role != "pin"
            room -= keep
            masks.append(Mask(mount, mount.source if role == "grant" else path, role, base, keep=keep))
    return masks


def _role(mount: Mount, base: str, shadow: str | None) -> MaskRole | None:
    if shadow or (mount.kind == "protect" and mount.why == host_run.GIT):
        return "config" if shadow == "config" else "control"
    if mount.kind in ("hide", "stand_in"):
        return "secret"
    if mount.kind == "protect" or (mount.kind == "read" and base == "write"):
        return "fixed"
    return "pin" if mount.kind == "pin" else None if mount.is_dir else "grant"
