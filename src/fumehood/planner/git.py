"""Finds the repository that the workspace is in, and grants its git folder."""

import os
import stat

from fumehood.ipc.plan import MountKind, Repository
from fumehood.planner.host import Host, Trace, parent, within
from fumehood.planner.layout import Layout
from fumehood.workspace import gitconfig, host_run


def add_repository(
    host: Host, layout: Layout, workspace: str, homes: tuple[str, ...], kind: MountKind
) -> str:
    """Grant the git folder of the repository that the workspace is in. Returns its top, or ""."""
    top = workspace
    while host.lstat(f"{top}/.git") is None:
        top = parent(top)
        if any(within(home, top) for home in homes) or not host.owned(top):
            return ""
    own = git_folder(host, top)
    shared = common_folder(host, own.real) if own.is_dir else own
    if own.mode and within(own.real, workspace) and within(shared.real, workspace):
        return top
    if not _belongs(host, top, own, shared) or any(within(home, shared.real) for home in homes):
        if not (shared.is_dir and layout.visible(shared.real)):
            layout.notes.append(
                f"git will not work: {top + '/.git'!r} does not lead to a git folder of yours that points "
                "back to it. If you trust it, grant that folder with --write."
            )
        return top
    if not (layout.writable if kind == "write" else layout.visible)(shared.real):
        layout.grant(host, kind, shared, "the workspace's git folder")
    layout.spell(host, own)
    if own.real != f"{top}/.git" and not layout.visible(top):
        layout.grant(host, "read", host.trace(f"{top}/.git"), "points to the git folder")
    return top


def git_folder(host: Host, top: str) -> Trace:
    found = host.trace(f"{top}/.git")
    if not stat.S_ISREG(found.mode):
        return found
    text = line_in(host, found.real)
    return host.trace(os.path.join(top, text[8:])) if text.startswith("gitdir: ") else Trace(top, (), 0)


def line_in(host: Host, path: str) -> str:
    return os.fsdecode(host.read(path)).rstrip("\r\n")


def common_folder(host: Host, folder: str) -> Trace:
    return host.trace(os.path.join(folder, line_in(host, f"{folder}/commondir")))


def _belongs(host: Host, top: str, own: Trace, shared: Trace) -> bool:
    """An earlier run could have written the pointer, but not the way back from the folder that it names."""
    if not (own.is_dir and shared.is_dir and host.owned(own.real) and host.owned(shared.real)):
        return False
    if not all(host.exists(f"{shared.real}/{name}") for name in ("HEAD", "objects", "refs")):
        return False
    if own.real == f"{top}/.git":
        return shared.real == own.real
    if within(own.real, top) or host.trace(f"{top}/.git").links:
        return False
    if shared.real != own.real:
        back = host.trace(os.path.join(own.real, line_in(host, f"{own.real}/gitdir")))
        return parent(own.real) == f"{shared.real}/worktrees" and back.real == f"{top}/.git"
    return named_worktree(host, own.real) == top


def named_worktree(host: Host, folder: str) -> str:
    """The top of the working tree that a git folder says it has, or ""."""
    settings = [s for name in host_run.CONFIGS for s in gitconfig.parse(host.read(f"{folder}/{name}"))]
    if values := [setting.value for setting in settings if setting.key == "core.worktree"]:
        found = host.trace(os.path.join(folder, values[-1]))
    elif named := line_in(host, f"{folder}/gitdir"):
        found = host.trace(parent(os.path.join(folder, named)))
    else:
        return parent(folder) if folder.endswith("/.git") else ""
    return found.real if found.is_dir else ""


def folders_of(host: Host, top: str) -> list[str]:
    """The git folders that a working tree uses: its own, and the one that it shares."""
    own = git_folder(host, top)
    return (
        [found.real for found in (own, common_folder(host, own.real)) if found.is_dir] if own.is_dir else []
    )


def repository_at(host: Host, top: str) -> Repository | None:
    folders = folders_of(host, top)
    return Repository(top, folders[0], folders[-1]) if folders else None
