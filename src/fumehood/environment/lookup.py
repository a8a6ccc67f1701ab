"""Looks up single paths in a stack of layers, as an overlay would show them. Nothing is walked.

The layers are untrusted. A link is only read as text and resolved within the stack, so the kernel is never
given a path that has one. Layers do not change, so what was looked up once is remembered.
"""

import os
import stat
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

MAX_LINKS = 40  # the kernel's own bound on one path
MAX_STEPS = 1024  # names looked up for one path
MAX_PATH, MAX_NAME = 768, 255  # characters, so within the kernel's 4096 bytes; and bytes
MAX_FILE = 1 << 20  # only small settings files are read
MAX_REMEMBERED = 4096


class Entry(NamedTuple):
    mode: int = 0  # 0 if there is nothing
    mtime_ns: int = 0
    layers: tuple[str, ...] = ()  # that have a part in it, the top one first

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Tree:
    """Paths are absolute, as a sandbox sees them. The root is ""."""

    def __init__(self, layers: tuple[str, ...]) -> None:
        """`layers` are folders, the lowest first."""
        self._root = Entry(stat.S_IFDIR | 0o755, 0, layers[::-1])
        self._entries: dict[str, Entry] = {}

    def entry(self, path: str) -> Entry:
        """What is at a path that has no link before its last part."""
        found, here = self._root, ""
        for name in path.split("/")[1:]:
            here += "/" + name
            if (known := self._entries.get(here)) is None:
                if len(self._entries) >= MAX_REMEMBERED:
                    self._entries.clear()
                is_name = found.is_dir and name not in ("", ".", "..")
                known = self._entries[here] = _merged(found.layers, here) if is_name else Entry()
            found = known
        return found

    def resolve(self, path: str) -> str | None:
        """The same place with no link in its path. It need not exist. None if links loop or pass a file."""
        real, todo, links = "", path.split("/")[::-1], 0
        for _ in range(MAX_STEPS):
            if not todo:
                return real
            name = todo.pop()
            if name == "..":
                real = real.rpartition("/")[0]
            elif len(real) > MAX_PATH or len(os.fsencode(name)) > MAX_NAME:
                return None
            elif name not in ("", "."):
                found = self.entry(step := f"{real}/{name}")
                if stat.S_ISLNK(found.mode):
                    if (links := links + 1) > MAX_LINKS or not (text := _link_text(found.layers[0] + step)):
                        return None
                    todo += text.split("/")[::-1]
                    real = "" if text.startswith("/") else real
                elif found.mode and not found.is_dir and any(todo):
                    return None
                else:
                    real = step
        return None

    def mode(self, path: str) -> int:
        """Of what the path leads to, or 0."""
        real = self.resolve(path)
        return 0 if real is None else self.entry(real).mode

    def locate(self, path: str) -> str | None:
        """Where the host has what is at this path. A link in its last part is not followed."""
        folder, _, name = path.rpartition("/")
        real = self.resolve(folder)
        layers = () if real is None else self.entry(f"{real}/{name}").layers
        return f"{layers[0]}{real}/{name}" if layers else None

    def is_program(self, path: str) -> bool:
        return stat.S_ISREG(mode := self.mode(path)) and bool(mode & 0o111)

    def read(self, path: str, limit: int = MAX_FILE) -> bytes:
        """The start of a regular file; nothing for anything else."""
        real = self.resolve(path)
        if real and stat.S_ISREG((found := self.entry(real)).mode):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            with suppress(OSError), open(os.open(found.layers[0] + real, flags), "rb") as file:
                return file.read(limit)
        return b""

    def names(self, path: str, limit: int) -> list[str]:
        """What is in a folder, going by at most `limit` entries of each layer."""
        real, names = self.resolve(path), set[str]().union(*self._listings(path, limit))
        return sorted(name for name in names if self.entry(f"{real}/{name}").mode)

    def has_more_than(self, path: str, limit: int) -> bool:
        """Whether `names` would leave some out."""
        return any(len(listing) > limit for listing in self._listings(path, limit + 1))

    def _listings(self, path: str, limit: int) -> list[list[str]]:
        real, found = self.resolve(path), []
        for layer in self.entry(real).layers if real is not None and self.entry(real).is_dir else ():
            with suppress(OSError), os.scandir(f"{layer}{real}") as listing:
                found.append([item.name for item in islice(listing, limit)])
        return found


tree_of = lru_cache(maxsize=32)(Tree)


def _merged(layers: tuple[str, ...], path: str) -> Entry:
    """`layers` are those in which the path's parent is a real folder."""
    top, parts = None, list[str]()
    for layer in layers:
        try:
            found = os.lstat(layer + path)
        except (OSError, ValueError):
            continue
        if not stat.S_ISDIR(found.st_mode):
            if top or stat.S_ISCHR(found.st_mode):  # a whiteout, or a file that a folder covers
                break
            return Entry(found.st_mode, found.st_mtime_ns, (layer,))
        top = top or found
        parts.append(layer)
        if layer != layers[-1] and _is_opaque(layer + path):
            break
    return Entry(top.st_mode, top.st_mtime_ns, tuple(parts)) if top else Entry()


def _is_opaque(folder: str) -> bool:
    try:
        return os.getxattr(folder, "user.overlay.opaque", follow_symlinks=False) == b"y"
    except OSError:
        return False


def _link_text(path: str) -> str:
    """Empty for a link that no plan could carry."""
    try:
        text = os.readlink(path)
    except OSError:
        return ""
    return text if text.isprintable() else ""
