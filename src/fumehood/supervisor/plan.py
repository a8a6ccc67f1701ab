"""A sandbox as pure data. `explain` prints the very plan that `run` applies and reads back."""

from typing import Literal

import msgspec

from fumehood.launch import HOSTNAME as HOSTNAME

HOME = "/home/sandbox"
EPHEMERAL_WORKSPACE = "/workspace"
ANY_SANDBOX = "SANDBOX-ID"  # in the name of a private folder: one plan serves many sandboxes

MountKind = Literal[
    "system",  # read-only bind of a host path that only the administrator can change; lies on the bare root
    "device",  # one host device node
    "proc",  # a fresh, read-only /proc
    "devpts",  # a private set of terminals
    "scratch",  # a private, empty, writable folder; all of them share one size-limited tmpfs
    "frame",  # an empty read-only folder inside a scratch one, which only holds the way to deeper mounts
    "read",  # read-only bind of a host path
    "write",  # writable bind of a host path
    "stage",  # the workspace as a writable overlay or copy, which leaves the host's files as they are
    "pin",  # a folder or symlink bound onto itself as it is, so that it cannot be renamed or replaced
    "protect",  # a file or folder bound onto itself read-only
    "hide",  # an empty, unreadable file or folder over what is there
]


class Mount(msgspec.Struct, frozen=True, array_like=True):
    kind: MountKind
    target: str  # inside: absolute, and with no symlink before its last part
    source: str = ""  # on the host, with no symlink in it; for system, device, read, write and stage
    is_dir: bool = True
    why: str = ""  # a few words for `explain`


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    mode: str
    workspace: str  # inside
    network: str
    watch: bool
    uid: int  # inside; with namespaces, never 0
    gid: int
    mounts: tuple[Mount, ...]  # applied in order: a mount comes after those that it lies on
    symlinks: tuple[tuple[str, str], ...]  # (path, what it points to), on the bare root, in a frame or HOME
    files: tuple[tuple[str, bytes], ...]  # (path, content), generated on the bare root
    env: dict[bytes, bytes]  # the whole environment of a command
    git_dirs: tuple[str, ...] = ()  # writable git folders, on the host, to look over after each command
    staging: str = ""  # "overlay" or "copy", if there is a stage
    state: str = ""  # the state folder, once the stage has been made in it
    git_controls: tuple[bytes, ...] = ()  # staged paths that steer the host's git, for `apply` to ask about
    notes: tuple[str, ...] = ()  # what the user should know before the run
    hints: tuple[str, ...] = ()  # what may explain a command that failed
    isolation: str = "namespaces"  # with "landlock" nothing is mounted: `mounts` are grants, at host paths
    private: str = ""  # with "landlock", the host folder that holds what is scratch or generated

    def path_for(self, sandbox_id: str, path: str) -> str:
        if not (self.private and path.startswith(self.private)):
            return path
        return self.private.removesuffix(ANY_SANDBOX) + sandbox_id + path[len(self.private) :]

    def untrusted(self) -> tuple[str, ...]:
        """Where a workload can leave files on the host: now, or in the workspace in an earlier run."""
        places = tuple(mount.source for mount in self.mounts if mount.kind in ("write", "stage"))
        return places if self.mode == "ephemeral" or self.workspace in places else (*places, self.workspace)
