"""The workspace's git folders as they were when a run began."""

import os
from contextlib import suppress

from fumehood.workspace.files.host import within
from fumehood.workspace.files.tree import READING, open_file
from fumehood.workspace.git import gitfolder
from fumehood.workspace.git.discovery import MAX_POINTER
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import ParserError, ask
from fumehood.workspace.staging.changes import Change

GitFiles = dict[str, dict[str, bytes]]  # for each git folder, the files that `apply` may have to merge


def outside_worktree(workspace: str, folder: str, worktree: str) -> bool:
    """Whether the host has `worktrees/NAME` in this git folder, for a tree that no run here could see."""
    own = f"{workspace}/{folder}/{worktree}"
    try:
        with open(os.open(f"{own}/gitdir", READING), "rb") as file:
            named = os.fsdecode(file.read(MAX_POINTER) or b"").rstrip("\r\n")
        return not within(os.path.realpath(os.path.join(own, named)), workspace)
    except (OSError, ValueError):
        return False


def without_noise(changes: list[Change], files: int, workspace: str, folders: GitFiles) -> list[Change]:
    """Leaves out git's locks, an index that was only refreshed, and what git did to unseen worktrees."""
    gone = {change.path for change in changes if not change.new}
    standing = {f: named for f, named in folders.items() if f"{f}/HEAD" not in gone}
    kept, spared = [], set()
    for change in changes:
        folder, name = gitfolder.holding(change.path, standing)
        worktree = "/".join(name.split("/")[:2])
        is_worktree = worktree.startswith("worktrees/") and f"{worktree}/HEAD" in standing[folder]
        if is_worktree and outside_worktree(workspace, folder, worktree):
            spared.add(f"{folder}/worktrees")
        elif not (folder and _is_noise(change, files, standing[folder], name)):
            kept.append(change)
    return [change for change in kept if change.path not in spared]


def _is_noise(change: Change, files: int, start: dict[str, bytes], name: str) -> bool:
    old, new = change.old, change.new
    if not new or new.kind != "file":
        return False
    if gitfolder.is_lock(change.path):
        return True
    if old and gitfolder.INDEX.fullmatch(name) and new.size <= gitfolder.MAX_FILE:
        parts = (gitfolder.INDEX, gitfolder.SHARED_INDEX)
        known = {
            os.fsencode(n): start[n] for n in start if n == "config" or any(p.fullmatch(n) for p in parts)
        }
        with suppress(ParserError), open(open_file(files, change.path), "rb") as file:
            return ask(calls.IsRefreshedIndex(known, os.fsencode(name), file.read()))
    return False
