"""Finds the repository that the workspace is in, and grants its git folder."""

import os

from fumehood.ipc.plan import MountKind
from fumehood.planner.layout import Layout
from fumehood.workspace.files.host import Host, Trace, parent, within
from fumehood.workspace.git import gitconfig
from fumehood.workspace.git.discovery import common_folder, git_folder, line_in, worktree_of
from fumehood.workspace.sensitive import host_run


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
    layout.add_links_to(host, own)
    if own.real != f"{top}/.git" and not layout.visible(top):
        layout.grant(host, "read", host.trace(f"{top}/.git"), "points to the git folder")
    return top


def _belongs(host: Host, top: str, own: Trace, shared: Trace) -> bool:
    """Whether the git folder points back. An earlier run could have written `.git`, but not that folder."""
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
    configs = map(host.read, host_run.configs_of(folder))
    return worktree_of(host, folder, gitconfig.last_value(configs, "core.worktree"))
