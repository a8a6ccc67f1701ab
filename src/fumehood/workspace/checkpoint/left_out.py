"""Ignored paths that a checkpoint does not store: noticing a change to one, and naming them to the user."""

import hashlib
import itertools
import marshal
import os
from contextlib import suppress

from fumehood.workspace.checkpoint.coverage import SMALL_ENTRIES, is_filled_by_tool
from fumehood.workspace.checkpoint.snapshot import IDENTITY, Snapshot
from fumehood.workspace.files.tool_folders import CACHES
from fumehood.workspace.files.tree import closing
from fumehood.workspace.files.wording import listed
from fumehood.workspace.project import ledger


def top_signature(at: int, name: str) -> bytes | None:
    """A hash of the status of the folder's first entries. None for dependencies and caches."""
    if is_filled_by_tool(at, name):
        return None
    try:
        with (
            closing(os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at)) as folder,
            os.scandir(folder) as entries,
        ):
            found = [
                (entry.name, IDENTITY(entry.stat(follow_symlinks=False)))
                for entry in itertools.islice(entries, SMALL_ENTRIES)
                if entry.name not in CACHES
            ]
    except OSError:  # it is closed, or being changed
        return b""
    return hashlib.sha256(marshal.dumps(sorted(found), 2)).digest()


def edited_folders(before: Snapshot, after: Snapshot) -> set[str]:
    """Those whose top level is known to differ. Nothing is known of the others."""
    return {os.fsdecode(path) for path, top in before.tops.items() if after.tops.get(path, top) != top}


def first_notice(state: str, workspace: str, snapshot: Snapshot) -> list[str]:
    """Names what no tool would make again, the first time that a checkpoint leaves it out."""
    paths = []
    for key, reason in snapshot.left_out.items():
        path = os.fsdecode(key)
        is_users = reason == "ignored" and (key in snapshot.tops or os.path.isfile(path))
        if is_users and not ledger.has(state, "left-out", path):
            paths.append(path)
            with suppress(OSError):  # then the next run names it too
                ledger.add(state, "left-out", path)
    names = listed(sorted(paths), workspace)
    return [f"Undo cannot restore {names}: ignored by git, and too large to save."] * bool(paths)
