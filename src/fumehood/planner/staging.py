"""The staged mode. The workspace is planned as if it were writable, and then swapped for its stage."""

import errno
import os

from fumehood.errors import PolicyError, UnsupportedError
from fumehood.ipc.plan import Mount
from fumehood.kernel.procfs import read_mounts
from fumehood.workspace.files.host import within

# These have the whiteouts and extended attributes that an overlay's upper layer needs.
UPPER_LAYERS = ("ext4", "xfs", "btrfs", "f2fs", "bcachefs", "tmpfs")


def staged_mounts(mounts: tuple[Mount, ...], workspace: str) -> tuple[Mount, ...]:
    """Nothing at or beneath the workspace may stay a bind of the host's files that can be written."""
    staged = []
    for mount in mounts:
        if mount.target == workspace and mount.kind == "write":
            mount = Mount("stage", workspace, workspace, True, "the workspace; changes wait for `apply`")
        elif mount.target.startswith(workspace + "/") and mount.kind == "read":
            mount = Mount("protect", mount.target, "", mount.is_dir, mount.why)
        elif mount.target.startswith(workspace + "/") and mount.kind == "write":
            raise PolicyError(
                f"filesystem.write {mount.target!r} is in a read-only part of a staged workspace",
                remedy="remove that entry, or the read entry above it",
            )
        staged.append(mount)
    return tuple(staged)


def choose(stated: str | None, workspace: str, state: str) -> tuple[str, tuple[str, ...]]:
    """How to stage, and what to tell the user about it."""
    obstacle = "" if stated == "copy" else _obstacle(workspace, os.path.realpath(state))
    return instead_of_overlay(stated, obstacle) if obstacle else (stated or "overlay", ())


def instead_of_overlay(stated: str | None, obstacle: str) -> tuple[str, tuple[str, ...]]:
    if stated:
        raise UnsupportedError(
            f"cannot stage with an overlay: {obstacle}", remedy='set filesystem.staging = "copy"'
        )
    return "copy", (f"The workspace is staged as a copy, not an overlay, because {obstacle}.",)


def overlay_facts(lower: str, state: str) -> tuple[str, str | None]:
    """A mount beneath `lower`, which an overlay would not show, and the state folder's file system type."""
    types = {mount["target"]: mount["type"] for mount in read_mounts(os.getpid())}
    inner = next((target for target in types if target.startswith(lower + "/")), "")
    return inner, types.get(max((target for target in types if within(state, target)), key=len, default=""))


def _obstacle(workspace: str, state: str) -> str:
    if within(state, workspace):
        return "the state folder is inside the workspace"
    inner, kind = overlay_facts(workspace, state)
    return (
        f"{inner!r} is a mount inside the workspace" if inner else _upper_obstacle(state, kind, UPPER_LAYERS)
    )


def upper_obstacle(state: str, able: tuple[str, ...]) -> str:
    """Why the state folder cannot hold an overlay's upper layer, or "". `able` are types of file system."""
    return _upper_obstacle(state, overlay_facts(state, state)[1], able)


def _upper_obstacle(state: str, kind: str | None, able: tuple[str, ...]) -> str:
    if kind not in able:
        return f"the state folder is on a file system ({kind}) that may not hold one"
    try:
        os.getxattr(state, "user.overlay.opaque")
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return f"the state folder's file system ({kind}) has no extended attributes"
    return ""
