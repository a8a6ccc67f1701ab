"""Keeps each stand-in's harmless settings as the host's file has them."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fumehood.workspace.files import versions
from fumehood.workspace.files.host import MAX_FILE
from fumehood.workspace.files.versions import Stamp, Version
from fumehood.workspace.sensitive import secret_files

Write = Callable[[bytes], object]


def writer(place: str) -> Write:
    """In place, since the mount shows that very file."""
    return partial(_overwrite, place)


def _overwrite(place: str, content: bytes) -> None:
    version = Version(0o100644, content)
    if (old := versions.read(place)) and old.content != content:  # or a file watcher would restart a server
        versions.overwrite(place, version)


class StandIns:
    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._followed: dict[str, tuple[str, str, Write]] = {}
        self._stamps: dict[str, Stamp] = {}

    def add(self, path: str, root: str, name: str, write: Write) -> None:
        """`name` is the path in `root` that gives the file its format. It may be a symlink to `path`."""
        self._followed[path] = root, name, write
        self._stamps.pop(path, None)

    def follow_host(self) -> None:
        for path, (root, name, write) in self._followed.items():
            if (stamp := versions.stamp(path)) != self._stamps.get(path):
                with suppress(OSError):  # the next look tries again
                    if stamp and stat.S_ISREG(stamp[1]) and (now := self._content(path, root, name)):
                        write(now)
                    self._stamps[path] = stamp

    def _content(self, path: str, root: str, name: str) -> bytes | None:
        kind, version = secret_files.kind_of(name[len(root) :]), versions.read(path)
        if not (kind and version and stat.S_ISREG(version.mode)):
            return None
        text = os.fsdecode(version.content[:MAX_FILE])
        note = secret_files.note(os.path.relpath(name, self._workspace))
        return os.fsencode(kind.stand_in(text, note) or text or f"# {note}\n")
