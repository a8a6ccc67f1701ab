"""Compares what a workload left in its stage with the host's entries at the start. The stage is hostile."""

import errno
import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from fumehood.kernel.mount import open_exactly
from fumehood.workspace.tree import FOLDER, Entry, Found, closing, entry_of, open_beneath, open_file, walk

CHUNK = 1 << 20


class Change(NamedTuple):
    path: str  # from the workspace
    old: Entry | None  # the host's, when the run began
    new: Entry | None  # with no identity, which would only tell how it was stored


class Start(NamedTuple):
    """How things stood when the run began. Hidden paths are in neither table."""

    manifest: Mapping[str, Entry]  # each folder before what is in it
    copies: Mapping[str, tuple[int, ...]]
    hidden: set[str]


class Modes:
    """Opens up what the workload closed to its owner. The true mode is noted first, so no crash loses it."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "a+") as file:
            file.seek(0)
            notes = [line.split() for line in file]
        self.true = {int(note[0]): int(note[1]) for note in notes if note[2:] == ["."]}

    def open_up(self, found: Found) -> Entry:
        entry, inode = found.entry, found.status.st_ino
        needed = {"dir": 0o500, "file": 0o400}.get(entry.kind, 0)
        if entry.mode & needed != needed:
            self.true[inode] = entry.mode
            with open(self.path, "a") as file:
                file.write(f"\n{inode} {entry.mode} .")
            os.chmod(found.name, entry.mode | needed, dir_fd=found.folder)
        return entry._replace(mode=self.true.get(inode, entry.mode))


def find_changes(files: str, workspace: str, start: Start, modes: Modes, *, overlay: bool) -> list[Change]:
    """`files` is the overlay's upper layer, or the copy."""
    changes, present = [], set()
    replaced = set() if overlay else {""}  # nothing of the host's shows at or beneath these
    os.chmod(files, 0o700)
    with closing(os.open(files, FOLDER)) as top:
        for found in walk(top, start.hidden, live=False):
            path, old = found.path, start.manifest.get(found.path)
            if overlay and stat.S_ISCHR(found.status.st_mode) and found.status.st_rdev == 0:  # a whiteout
                replaced.add(path)
                continue
            present.add(path)
            new = modes.open_up(found)
            if overlay and (new.kind != "dir" or _is_opaque(top, path)):
                replaced.add(path)
            if start.copies.get(path) == new.identity:
                continue
            if not (
                old and _alike(old, new) and (new.kind != "file" or _same_bytes(top, workspace, path, old))
            ):
                changes.append(Change(path, old, new._replace(identity=())))
    for path, old in start.manifest.items():
        if path in replaced or path.rpartition("/")[0] in replaced:
            replaced.add(path)
            if path not in present:
                changes.append(Change(path, old, None))
    return sorted(changes, key=lambda change: change.path)


def _is_opaque(top: int, path: str) -> bool:
    """Whether the folder was removed and made again."""
    with closing(open_beneath(top, path, FOLDER)) as fd:
        try:
            return os.getxattr(fd, "user.overlay.opaque") == b"y"
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            return False


def _alike(old: Entry, new: Entry) -> bool:
    same_type = stat.S_IFMT(old.identity[0]) == stat.S_IFMT(new.identity[0])
    return same_type and (old.mode, old.size, old.target) == (new.mode, new.size, new.target)


def _same_bytes(top: int, workspace: str, path: str, old: Entry) -> bool:
    """If the host's file is no longer the one that the run began with, there is no telling: it differs."""
    try:
        with closing(open_exactly(workspace, os.O_DIRECTORY)) as host:
            original = open_file(host, path)
    except OSError:
        return False
    with open(original, "rb") as before, open(open_file(top, path), "rb") as after:
        while (chunk := before.read(CHUNK)) == after.read(CHUNK):
            if not chunk:
                return entry_of(os.fstat(original)).identity == old.identity
    return False
