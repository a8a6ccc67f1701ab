"""Finds the files that a step's patterns name, without those that are ignored or withheld."""

import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fumehood.environment.steps.patterns import Ignored, is_wild, matcher
from fumehood.environment.steps.trees import Found, Tree, resolved
from fumehood.errors import DeniedError, PolicyError
from fumehood.model import format_size, plain

MAX_ENTRIES = 1_000_000
MAX_SIZE = 10 << 30
MAX_DEPTH = 200
FEWER = "name fewer files, or leave folders out in .dockerignore"


class Item(NamedTuple):
    name: str  # beneath its match, which itself has the empty name
    path: str  # in the tree
    found: Found


class Match(NamedTuple):
    name: str  # the path as it was named, which may have links in it
    items: list[Item]  # each folder before what it holds


class Selector:
    """`withheld` says why no layer may have a path, or gives the empty text."""

    def __init__(
        self, tree: Tree, ignored: Ignored | None = None, withheld: Callable[[str], str] = lambda path: ""
    ) -> None:
        self.tree, self.ignored, self.withheld = tree, ignored or Ignored(), withheld
        self.left_out: set[str] = set()
        self.entries = self.size = 0

    def select(self, pattern: str, excluded: Ignored | None = None) -> list[Match]:
        """A withheld file is refused if it is named, and left out if a wildcard or a folder takes it in."""
        self.count(pattern, 0)  # `expand` recurses once for each of its folders
        is_named = not is_wild(pattern) or self.tree.look(pattern) is not None
        matches = []
        for name in [pattern] if is_named else sorted(set(self.expand("", pattern.split("/")))):
            if name in self.ignored and not self.ignored.may_except_beneath(name):
                continue
            path = resolved(self.tree, name)
            if not (found := self.tree.look(path)):
                continue
            if is_named and (why := self.withheld(path)):
                raise DeniedError(
                    plain(f"{name} {why}, and no layer may hold it"),
                    "do without it; for a registry's login, make the registry a service of the policy",
                )
            if excluded and not found.is_folder and posixpath.basename(name) in excluded:
                continue
            if items := list(self.walk(Item("", path, found), excluded or Ignored())):
                matches.append(Match(name, items))
        return matches

    def expand(self, folder: str, parts: list[str]) -> Iterator[str]:
        if not parts:
            yield folder
        elif not is_wild(parts[0]):
            yield from self.expand(posixpath.join(folder, parts[0]), parts[1:])
        elif (found := self.tree.look(path := resolved(self.tree, folder))) and found.is_folder:
            if self.withheld(path) or (path in self.ignored and not self.ignored.may_except_beneath(path)):
                return
            is_deep, matches = parts[0] == "**" and len(parts) > 1, matcher(parts[0])
            if is_deep:
                yield from self.expand(folder, parts[1:])
            for name, child in self.tree.children(path):
                self.count(below := posixpath.join(folder, name), 0)
                if is_deep and child.is_folder:
                    yield from self.expand(below, parts)
                elif not is_deep and matches(name):
                    yield from self.expand(below, parts[1:])

    def walk(self, item: Item, excluded: Ignored) -> Iterator[Item]:
        is_ignored, status = item.path in self.ignored, item.found.status
        if is_ignored and not (item.found.is_folder and self.ignored.may_except_beneath(item.path)):
            return
        if item.name in excluded or stat.S_IFMT(status.st_mode) not in KINDS:
            return
        if self.withheld(item.path):
            self.left_out.add(item.path)
            return
        self.count(item.path, status.st_size if stat.S_ISREG(status.st_mode) else 0)
        beneath = [
            below
            for name, found in (self.tree.children(item.path) if item.found.is_folder else ())
            for below in self.walk(
                Item(posixpath.join(item.name, name), posixpath.join(item.path, name), found), excluded
            )
        ]
        if beneath or not is_ignored:
            yield item
            yield from beneath

    def count(self, path: str, size: int) -> None:
        self.entries, self.size = self.entries + 1, self.size + size
        if self.entries > MAX_ENTRIES or self.size > MAX_SIZE:
            raise PolicyError(f"that is over {MAX_ENTRIES:,} files or {format_size(MAX_SIZE)}", FEWER)
        if path.count(os.sep) > MAX_DEPTH:
            raise PolicyError(plain(f"{path[:80]}... is more than {MAX_DEPTH} folders deep"), FEWER)


KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)  # a socket or a pipe has no content to copy
