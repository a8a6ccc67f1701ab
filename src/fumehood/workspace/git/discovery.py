"""Follows `.git` and `commondir` to a working tree's git folders. Each holds one path, as a symlink does."""

import os
import stat

from fumehood.ipc.plan import Repository
from fumehood.workspace.files.host import Host, Trace, lineage, parent, read_start

MAX_POINTER = 8192  # bytes read of a file that holds one path


def pointed_to(path: str) -> str | None:
    """The path in a `.git` or `commondir` file, whether or not anything is there."""
    target = read_start(path, MAX_POINTER).partition(b"\0")[0].removeprefix(b"gitdir: ").rstrip(b"\r\n")
    return os.path.join(os.path.dirname(path), os.fsdecode(target)) if target else None


def repository_top(folder: str) -> str:
    """The nearest folder at or above this one that has a `.git`, or ""."""
    return next((top for top in lineage(folder) if os.path.lexists(f"{top}/.git")), "")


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


def folders_of(host: Host, top: str) -> list[str]:
    """The git folders that a working tree uses: its own, and the one that it shares."""
    own = git_folder(host, top)
    both = (own, common_folder(host, own.real)) if own.is_dir else ()
    return [found.real for found in both if found.is_dir]


def repository_at(host: Host, top: str) -> Repository | None:
    folders = folders_of(host, top)
    return Repository(top, folders[0], folders[-1]) if folders else None


def worktree_of(host: Host, folder: str, core_worktree: str | None) -> str:
    """The top of the working tree that a git folder says it has, or ""."""
    if core_worktree is not None:
        found = host.trace(os.path.join(folder, core_worktree))
    elif named := line_in(host, f"{folder}/gitdir"):
        found = host.trace(parent(os.path.join(folder, named)))
    else:
        return parent(folder) if folder.endswith("/.git") else ""
    return found.real if found.is_dir else ""
