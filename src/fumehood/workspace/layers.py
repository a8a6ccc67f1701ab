"""Chooses what an overlay takes straight from the host. All else is copied into its upper layer.

Without privilege, an overlay cannot rename a folder that has anything of the lower layer in it. So only
what is large, and is not within one of the project's folders, stays there.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fumehood.workspace import ignored
from fumehood.workspace.plumbing import Git
from fumehood.workspace.tree import walk

LARGE = (5000, 128 << 20)  # entries or bytes; up to here a copy costs under a second
VAST = (200_000, 2 << 30)  # of a folder that git does not track, and does not ignore either
# For a workspace with no git: what marks a folder that a tool fills.
MARKS = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")
STORES = re.compile(r"\.git(/modules/.+)?/(objects|lfs)")


class Lower(NamedTuple):
    paths: set[str]
    vast: list[str]  # those that the user may count among the project's folders


def choose(host: int, workspace: str, hidden: set[str], git: Git) -> Lower:
    with os.scandir(host) as listing:
        items = [item for item in listing if item.name not in hidden and item.name != ".git"]
        folders = [item.name for item in items if item.is_dir(follow_symlinks=False)]
        lower = {item.name for item in items if _is_large_file(item)}
    lower.update(path for path in _stores(host, hidden) if _exceeds(host, path, hidden, LARGE))
    vast = []
    large = [name for name in folders if _exceeds(host, name, hidden, LARGE)]
    tops = dict(ignored.by_repository(workspace, [f"{name}/" for name in large]))
    for top, given in tops.items():
        kept, rules = ignored.tracked(git, top), ignored.matching(git, top, given)
        for name, path in given.items():
            if kept is None or name in kept or name[:-1] in kept:
                large.remove(path[:-1])
            elif name in rules:
                lower.add(path[:-1])
    for name in sorted(set(large) - lower):
        if name == "node_modules" or any(os.access(f"{name}/{m}", os.F_OK, dir_fd=host) for m in MARKS):
            lower.add(name)
        elif _exceeds(host, name, hidden, VAST):
            vast.append(name)
    return Lower(lower.union(vast), vast)


def _is_large_file(item: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        status = item.stat(follow_symlinks=False)
        return stat.S_ISREG(status.st_mode) and status.st_size > LARGE[1]
    return False


def _stores(host: int, hidden: set[str]) -> Iterator[str]:
    """The folders of objects in the workspace's own git folder."""
    skip = set(hidden)
    for found in walk(host, skip, live=True, start=".git"):
        if found.entry.kind != "dir":
            continue
        if os.access("HEAD", os.F_OK, dir_fd=found.folder) and found.name != "modules":
            skip.add(found.path)
            if STORES.fullmatch(found.path):
                yield found.path


def _exceeds(host: int, path: str, hidden: set[str], limits: tuple[int, int]) -> bool:
    size = 0
    for count, found in enumerate(walk(host, hidden, live=True, start=path), 1):
        size += found.entry.size
        if count > limits[0] or size > limits[1]:
            return True
    return False
