"""The hash of the files that a step copies: their names, modes, links and bytes, and not their times."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable

from fumehood.environment.steps import cache
from fumehood.environment.steps.selection import Item, Match
from fumehood.environment.steps.trees import Found, Tree
from fumehood.workspace.files.nofollow import content_hash
from fumehood.workspace.files.tree import closing

SETTLED_NS = 3_000_000_000  # a file that changed more recently may change again, and keep its times


class ChangedMeanwhile(Exception):
    """A file is no longer what it was when it was listed or hashed."""


def file_hash(tree: Tree, item: Item, copy_to: int | None = None) -> str:
    with closing(tree.open(item.path)) as fd:
        now, listed = os.fstat(fd), item.found.status
        if not os.path.samestat(now, listed) or now.st_size != listed.st_size:
            raise ChangedMeanwhile(item.path)
        return content_hash(fd, copy_to)


def digest_of(matches: Iterable[Match], content: Callable[[Item], object]) -> str:
    digest = hashlib.sha256()
    for match in matches:
        for item in match.items:
            mode = item.found.status.st_mode
            held = content(item) if stat.S_ISREG(mode) else item.found.link
            digest.update(ascii((match.name, item.name, mode, held)).encode())
    return digest.hexdigest()


def current_digest(state: str, memo: str, tree: Tree, matches: list[Match]) -> str:
    """As git does, this reads no file while their inodes, sizes and times are all as they were."""
    stamps = digest_of(matches, stamp)
    known, _, digest = cache.recall(state, memo).partition(" ")
    if known != stamps or len(digest) != len(stamps):
        settled = time.time_ns() - SETTLED_NS
        digest = digest_of(matches, lambda item: file_hash(tree, item))
        if all(item.found.status.st_ctime_ns < settled for match in matches for item in match.items):
            cache.remember(state, memo, f"{stamps} {digest}")
    return digest


def stamp(item: Item) -> tuple[int, ...]:
    return status_of(item.found)


def status_of(found: Found) -> tuple[int, ...]:
    status = found.status
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
