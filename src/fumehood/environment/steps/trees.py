"""What a step copies from: a project's folder, or a stack of layers as an overlay would show it.

A path here starts at the tree's top, with no leading slash. No method follows a link: `resolved` does, and
stays inside the tree.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from fumehood.environment import lookup
from fumehood.errors import DeniedError
from fumehood.model import plain
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import READING

MAX_LINKS = 40


class Found(NamedTuple):
    status: os.stat_result
    link: str | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)


class Searchable(Protocol):
    def look(self, path: str) -> Found | None: ...

    def restart(self, link: str, target: str) -> str:
        """Where a link that is absolute, or that climbs above the top, leads."""


class Tree(Searchable, Protocol):
    def children(self, path: str) -> list[tuple[str, Found]]: ...

    def open(self, path: str) -> int: ...


def resolved(tree: Searchable, path: str) -> str:
    """The path with no link in it. Its end need not exist."""
    done, todo, links, link = "", path.split("/")[::-1], 0, path
    while todo:
        name = todo.pop()
        if name == ".." and not done:
            target = tree.restart(link, "/".join(["..", *todo[::-1]]))
            todo = target.split("/")[::-1]
        elif name == "..":
            done = posixpath.dirname(done)
        elif name not in ("", "."):
            found = tree.look(here := posixpath.join(done, name))
            if found is None or found.link is None:
                done = here
                continue
            if (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            link, target = here, found.link
            if target.startswith("/"):
                done, target = "", tree.restart(link, target)
            todo += target.split("/")[::-1]
    return done


class Folder:
    """On the host, where a workload may be changing it meanwhile."""

    def __init__(self, top: str, name: str) -> None:
        self.top, self.name = top, name

    def look(self, path: str) -> Found | None:
        found = nofollow.look(self.top, path or ".")
        return found and Found(*found)

    def restart(self, link: str, target: str) -> str:
        if f"{target}/".startswith(self.top + "/"):
            return target[len(self.top) :]
        raise DeniedError(
            plain(f"{link} leads out of {self.name}"), "replace the link with a copy of the file"
        )

    def children(self, path: str) -> list[tuple[str, Found]]:
        found = []
        with nofollow.folder(self.top, path) as place, nofollow.reopened(place) as at:
            for name in sorted(os.listdir(at)):
                with suppress(FileNotFoundError):
                    status = os.lstat(name, dir_fd=at)
                    link = os.readlink(name, dir_fd=at) if stat.S_ISLNK(status.st_mode) else None
                    found.append((name, Found(status, link)))
        return found

    def open(self, path: str) -> int:
        return nofollow.open_file(self.top, path)


class Stack:
    """The folders of layers, the lowest first. They never change, so plain paths are safe to use."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders, self._merged = tuple(folders), lookup.Tree(tuple(folders))

    def places(self, path: str) -> list[str]:
        """Where the path is on the host, topmost first. Only a folder can be in more than one layer."""
        return [f"{layer}/{path}" for layer in self._merged.entry(path and f"/{path}").layers]

    def look(self, path: str) -> Found | None:
        places = self.places(path)
        return found_at(places[0]) if places else None

    def restart(self, link: str, target: str) -> str:
        return target.removeprefix("..")

    def children(self, path: str) -> list[tuple[str, Found]]:
        names = sorted({name for place in self.places(path) for name in os.listdir(place)})
        return [(name, found) for name in names if (found := self.look(posixpath.join(path, name)))]

    def open(self, path: str) -> int:
        return os.open(self.places(path)[0], READING)


def found_at(place: str) -> Found | None:
    try:
        status = os.lstat(place)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Found(status, os.readlink(place) if stat.S_ISLNK(status.st_mode) else None)
