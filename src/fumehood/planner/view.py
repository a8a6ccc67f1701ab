"""Where a path leads for the workload, worked out from the plan and the host."""

import os
from typing import NamedTuple

from fumehood.ipc.inside import OWN_TREES
from fumehood.ipc.plan import EPHEMERAL_WORKSPACE, HOME, Mount, Plan
from fumehood.workspace.files.host import MAX_LINKS, lineage, nearest, within_any

MAX_STEPS = 512  # bounds the time that one path can take from the supervisor's loop
OWN_FILES = ("scratch", "stage", "devpts", "shadow", "private", "tracked", "packaged", "image")
GONE = os.devnull  # as a root: the sandbox may have ended, so nothing is found in its own folders
BARE_ROOT, IMAGE_ROOT = Mount("frame", "/"), Mount("image", "/")
# An image has its own, so the host's are not what a command lacks.
SYSTEM = (
    "/usr",
    "/etc",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/var/lib",
    "/var/cache",
    "/run",
)


class Place(NamedTuple):
    path: str  # inside, with no symlink before its last part
    mount: Mount  # the one that it lies on
    host: str | None  # its counterpart, if it can have one


def ancestry(path: str) -> list[str]:
    """The path, then each folder above it, without the root."""
    return list(lineage(path)) if path != "/" else []


class View:
    """`root` is a /proc/PID/root. Only scratch folders and the stage are looked at through it.

    A view that is `blind` knows no more of the host than the workload can find out for itself.
    """

    def __init__(self, plan: Plan, *, blind: bool = False, state: str = "") -> None:
        self.blind = blind
        self.etc = plan.etc if plan.has_namespaces else ""
        self.private: tuple[str, ...] = (HOME, EPHEMERAL_WORKSPACE) if plan.mode == "ephemeral" else (HOME,)
        self.links = dict(plan.symlinks)
        self.root, self.image = IMAGE_ROOT if plan.image else BARE_ROOT, None
        if plan.image:
            from fumehood.environment import layers, lookup

            self.private += SYSTEM
            self.image = lookup.tree_of(tuple(layers.path(state, id) for id in plan.image.layers if state))
            self.links = {path: to for path, to in self.links.items() if not self.image.entry(path).mode}
        self.mounts: dict[str, Place] = {}
        for mount in plan.mounts:
            if mount.kind != "pin":
                host = mount.source or self.place(mount.target).host
                self.mounts[mount.target] = Place(mount.target, mount, host)
        made = [*self.mounts, *self.links, *(path for path, _ in plan.files)]
        if plan.image:
            made += [*plan.image.folders]
        self.made = {"/", *(folder for path in made for folder in ancestry(path))}

    def place(self, path: str) -> Place:
        top = self.mounts.get(nearest(path, self.mounts))
        if top is None and self.image and within_any(path, OWN_TREES):
            return Place(path, BARE_ROOT, path)
        if top is None or top.mount.kind in ("frame", "scratch", "private"):
            return Place(
                path, top.mount if top else self.root, None if within_any(path, self.private) else path
            )
        return Place(path, top.mount, top.host and top.host + path[len(top.path) :])

    def is_inside(self, place: Place, root: str) -> bool:
        if place.path in self.made:
            return True
        seen_at = self._seen_at(place, root)
        return seen_at is not None and os.path.lexists(seen_at)

    def is_on_host(self, place: Place) -> bool:
        return not self.blind and place.host is not None and os.path.lexists(place.host)

    def resolve(self, path: str, follow: bool, root: str) -> Place | None:
        """None for a path that leads nowhere, or through /proc, whose links differ for each reader."""
        pending = path.split("/")[::-1]
        here = self.place("/")
        links = 0
        for _ in range(MAX_STEPS):
            if not pending:
                return here
            name = pending.pop()
            if name == "..":
                is_host_folder = not self.blind and here.host and os.path.isdir(here.host)
                if not (self.is_inside(here, root) or is_host_folder):
                    return None
                here = self.place(os.path.dirname(here.path))
            elif name not in ("", "."):
                entry = self.place(os.path.join(here.path, name))
                points_to = self._link(entry, root) if pending or follow else None
                if entry.mount.kind in ("processes", "proc") or links > MAX_LINKS:
                    return None
                if points_to is None:
                    here = entry
                    continue
                links += 1
                pending += points_to.split("/")[::-1]
                if points_to.startswith("/"):
                    here = self.place("/")
        return None

    def _seen_at(self, place: Place, root: str) -> str | None:
        """Where the supervisor finds what the workload finds at this place."""
        if place.mount.kind in ("frame", "hide") or (self.blind and place.mount.kind == "stand_in"):
            return None
        if root == GONE and place.mount.kind == "image" and self.image:
            return self.image.locate(place.path)
        if root == GONE and place.mount.kind == "packaged" and self.etc:
            return self.etc + place.path.removeprefix("/etc")
        return root + place.path if place.mount.kind in OWN_FILES else place.host

    def _link(self, place: Place, root: str) -> str | None:
        if place.path in self.made:
            return self.links.get(place.path)
        seen_at = self._seen_at(place, root)
        try:
            return os.readlink(seen_at) if seen_at else None
        except OSError:
            return None
