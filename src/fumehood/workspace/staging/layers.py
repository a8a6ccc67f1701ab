"""Chooses what an overlay takes straight from the host. All else is copied into its upper layer.

Without privilege, an overlay cannot rename a folder that has anything of the lower layer in it. So only
what is large, and is not within one of the project's folders, stays there.
"""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from fumehood.workspace.files.tool_folders import MARKS
from fumehood.workspace.files.tree import ancestors, walk
from fumehood.workspace.git import ignored
from fumehood.workspace.git.command import Git

LARGE = (5000, 128 << 20)  # entries or bytes; up to here a copy costs under a second
VAST = (200_000, 2 << 30)  # of a folder that git does not track, and does not ignore either
# Not the loose objects: the host's `git gc` removes their folders, which an overlay can then no longer list.
STORES = ("objects/pack", "lfs/objects")
# What git makes at the top of its folder: locks, and the state of a merge, a rebase and the like.
GIT_STATE = """
    index HEAD ORIG_HEAD FETCH_HEAD AUTO_MERGE REBASE_HEAD REVERT_HEAD CHERRY_PICK_HEAD MERGE_HEAD MERGE_MSG
    MERGE_MODE MERGE_RR MERGE_AUTOSTASH SQUASH_MSG COMMIT_EDITMSG BISECT_LOG BISECT_START rebase-merge
    rebase-apply sequencer logs worktrees shallow config packed-refs packed-refs.new gc.pid gc.log
""".split()  # noqa: SIM905
LOOSE = tuple(f"objects/{first:02x}" for first in range(256))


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


def make_shield_layer(folder: str, git_folders: Collection[str], lower: Collection[str]) -> None:
    """Makes a layer to lie just above the workspace, which hides what the host's git makes during the run.

    An overlay remembers what it has once seen. So a lock that the host held for a moment would stop git
    inside for good, and the host's MERGE_HEAD would make a merge of the run's next commit.
    """
    os.mkdir(folder, 0o700)
    showing = {above for path in lower for above in (path, *ancestors(path))}
    for git_folder in showing.intersection(git_folders):
        os.makedirs(f"{folder}/{git_folder}/objects", 0o700, exist_ok=True)
        for name in (*GIT_STATE, *(f"{name}.lock" for name in GIT_STATE), *LOOSE):
            if f"{git_folder}/{name}" not in showing:
                os.mknod(f"{folder}/{git_folder}/{name}", stat.S_IFCHR, 0)  # a whiteout


def _is_large_file(item: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        status = item.stat(follow_symlinks=False)
        return stat.S_ISREG(status.st_mode) and status.st_size > LARGE[1]
    return False


def _stores(host: int, hidden: set[str]) -> Iterator[str]:
    """Of the workspace's own git folder, and its submodules'."""
    skip = set(hidden)
    for found in walk(host, skip, live=True, start=".git"):
        if found.entry.kind == "dir" and os.access("HEAD", os.F_OK, dir_fd=found.folder):
            skip.update([found.path] if found.name != "modules" else ())
            above = found.path.rpartition("/")[0]
            yield from (f"{above}/{store}" for store in STORES if store.startswith(f"{found.name}/"))


def _exceeds(host: int, path: str, hidden: set[str], limits: tuple[int, int]) -> bool:
    size = 0
    for count, found in enumerate(walk(host, hidden, live=True, start=path), 1):
        size += found.entry.size
        if count > limits[0] or size > limits[1]:
            return True
    return False
