"""Which ignored folders a checkpoint covers: the small ones, unless a tool can fill them again."""

import os

from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tool_folders import CACHES, DEPENDENCIES, MARKS
from fumehood.workspace.files.tree import walk

MAX_ENTRIES = 1000  # at any depth; counting this many takes a few milliseconds
MAX_BYTES = 10 << 20  # in all, as for one ignored file


def folders_if_small(path: str) -> set[str]:
    """The folder and the covered ones within it, or nothing. The walk stops at the bound."""
    folders, skip, size = {path}, set[str](), 0
    above, name = os.path.split(path)
    try:
        with nofollow.folder(above, "") as at:
            if _is_filled_by_tool(at, name):
                return set()
            for count, found in enumerate(walk(at, skip, live=True, start=name), 1):
                size += found.entry.size
                if count > MAX_ENTRIES or size > MAX_BYTES:
                    return set()
                if found.entry.kind != "dir":
                    continue
                if _is_filled_by_tool(found.folder, found.name):
                    skip.add(found.path)
                else:
                    folders.add(f"{above}/{found.path}")
    except OSError:  # it is being replaced, or lies in a closed folder
        return set()
    return folders


def _is_filled_by_tool(at: int, name: str) -> bool:
    """Whether the folder holds dependencies or a cache."""
    if name in CACHES or name in DEPENDENCIES:
        return True
    return any(os.access(f"{name}/{mark}", os.F_OK, dir_fd=at, follow_symlinks=False) for mark in MARKS)
