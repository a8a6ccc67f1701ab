"""Tells set-up's earlier copies in a workspace from the user's own files, by what they hold.

Content decides, since `apply` and `undo` write a copy anew. A path that was never copied is never replaced.
"""

import hashlib
import itertools
import os
import posixpath
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Literal

import msgspec

from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.steps import cache, digests
from fumehood.environment.steps.trees import Folder, Found, Stack, Tree, resolved
from fumehood.workspace.files.nofollow import content_hash
from fumehood.workspace.files.tree import closing

KEPT = "/var/lib/fumehood/setup"
MAX_VERSIONS = 16  # of one path, the latest
MAX_REMNANTS = 8
SAMPLED = 200  # entries, whose status says whether a copy is worth reading again
# "earlier" is an unchanged copy from another set-up, and "changed" is one that somebody has worked on.
Standing = Literal["own", "current", "earlier", "changed"]
Version = tuple[str, str]  # the digest of the names and sizes, and that of the bytes too


class History(msgspec.Struct):
    """Of one path."""

    copied: list[Version] = []
    held: Version | None = None  # the one that the host's copy began as
    remnants: list[tuple[bytes, str]] = []  # files of the copy that it replaced, which `undo` may bring back
    root: str = ""
    wanted: Version | None = None  # what set-up wrote in that root
    sample: str = ""  # of the host's copy, when it was last found to be current


class Copies:
    def __init__(self, state: str, workspace: str, base: Base) -> None:
        self.state, self.base, self.root = state, base, cache.key_of(base.layers)
        self.host, self.memo = Folder(workspace, "the workspace"), cache.key_of("copies", workspace)
        self.load()

    def load(self) -> None:
        self.known: dict[str, History] = {}
        self.text = cache.recall(self.state, self.memo)
        with suppress(msgspec.DecodeError):
            self.known = msgspec.json.decode(self.text, type=dict[str, History])

    def save(self) -> None:
        if self.known and (text := msgspec.json.encode(self.known).decode()) != self.text:
            cache.remember(self.state, self.memo, text)

    @cached_property
    def stack(self) -> Stack:
        return Stack([layers.path(self.state, one) for one in self.base.layers])

    def wanted(self, path: str, history: History) -> Version:
        if history.root != self.root or not history.wanted:
            place = f"{resolved(self.stack, KEPT)}/{path}"
            history.wanted = digest(self.stack, place), digest(self.stack, place, reads=True)
            history.root, history.sample = self.root, ""
        return history.wanted

    def standing(self, path: str) -> Standing:
        if not (history := self.known.get(ascii(path))):
            return "own"
        wanted = self.wanted(path, history)
        if history.copied == [wanted]:
            return "current"
        with suppress(OSError):  # what cannot be read is not known to be unchanged
            entries = itertools.islice(walk(self.host, path), SAMPLED)
            sample = cache.key_of([(name, digests.status_of(found)) for name, found in entries])
            if sample == history.sample:
                return "current"
            shape, versions = digest(self.host, path), [wanted, *history.copied]
            is_alike = any(shape == version[0] for version in versions)
            if is_alike and (version := (shape, digest(self.host, path, reads=True))) in versions:
                history.held = version
                if version != wanted:
                    return "earlier"
            elif any(digest(self.host, os.fsdecode(one), True) == was for one, was in history.remnants):
                return "changed"
            if history.held == wanted:
                history.sample = sample
        return "current" if history.held == wanted else "changed"

    def record(self, path: str, is_on_host: bool) -> None:
        history = self.known.setdefault(ascii(path), History())
        wanted = self.wanted(path, history)
        history.copied = [*(one for one in history.copied if one != wanted), wanted][-MAX_VERSIONS:]
        if is_on_host:
            history.held, history.sample = wanted, ""
            history.remnants = list(itertools.islice(self.differing(path), MAX_REMNANTS))

    def differing(self, top: str) -> Iterator[tuple[bytes, str]]:
        """The host's files that are not as set-up now has them, with their digests."""
        kept = resolved(self.stack, KEPT)
        for path in (path for path, found in walk(self.host, top) if found.is_file):
            if (was := digest(self.host, path, True)) != digest(self.stack, f"{kept}/{path}", True):
                yield os.fsencode(path), was


def walk(tree: Tree, top: str) -> Iterator[tuple[str, Found]]:
    """The shallowest first. Python writes its caches merely by being run, so they are no change."""
    found = tree.look(top)
    todo = deque([(top, found)] if found else [])
    while todo:
        path, found = todo.popleft()
        yield path, found
        for name, child in tree.children(path) if found.is_folder else ():
            if not (name == "__pycache__" and child.is_folder):
                todo.append((posixpath.join(path, name), child))


def digest(tree: Tree, top: str, reads: bool = False) -> str:
    whole = hashlib.sha256()
    for path, found in walk(tree, top):
        held: object = found.is_folder or found.link
        if found.is_file:
            held = found.status.st_size, found.status.st_mode & 0o100
            if reads:
                with closing(tree.open(path)) as fd:
                    held = held, content_hash(fd)
        whole.update(ascii((path[len(top) :], held)).encode())
    return whole.hexdigest()
