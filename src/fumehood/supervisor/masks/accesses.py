"""Tells whether any process but the one that replaced a masked file got at it before it was masked again.

A masked file cannot be removed or renamed over from inside. So the first process that does so is the host's,
and so is each that used the name before the save began. Any later one may be the sandbox's. The kernel merges
a process's events into its first, so records stand in the order in which the processes came.
"""

import _thread
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from fumehood.kernel import fanotify
from fumehood.kernel.fanotify import ATTRIB, CLOSE_WRITE, CREATE, DELETE, MODIFY, MOVED_FROM, MOVED_TO, OPEN
from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files.tree import closing

MADE, GONE = CREATE | MOVED_TO, DELETE | MOVED_FROM
WRITES = MADE | GONE | MODIFY | CLOSE_WRITE
JUDGED = CREATE | 1 << 40
SAVE_SECONDS = 5  # for how long a new file is remembered, in case it is about to be renamed over a mask
MAX_RECORDS = 64  # of one name


class PossibleAccess(NamedTuple):
    """What a sandbox may have done to a file while it had no mask."""

    is_read: bool = False  # or may have been
    is_written: bool = False
    has_unknown_maker: bool = False  # the name was free for a while, and there is no telling who took it
    is_still_writable: bool = False  # it can still be written, through a descriptor or another name


UNKNOWN = PossibleAccess(is_read=True, has_unknown_maker=True)


def close_later(group: int) -> None:
    """To close a fanotify group, the kernel may wait for a grace period."""
    _thread.start_new_thread(os.close, (group,))


class Accesses:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._folders: dict[bytes, str] = {}
        self._inodes: dict[str, int] = {}  # of the folders that are watched
        self._records: dict[str, list[int]] = {}  # by path, each with the events of one process
        self._since: dict[str, float] = {}
        self._sources: dict[str, set[str]] = {}  # what was renamed to each path
        self._turns: dict[str, list[int]] = {}  # by path, each collected record's place in the queue
        self._turn = 0
        self._is_incomplete = False
        self._group = -1
        with suppress(OSError):  # then nothing can be ruled out
            self._group = fanotify.fanotify_init() if self._paths else -1
        for folder in {os.path.dirname(path) for path in self._paths}:
            self.watch(folder)

    def add(self, path: str) -> None:
        """For a file that has only now been masked."""
        if self._group < 0:
            with suppress(OSError):
                self._group = fanotify.fanotify_init()
        self.collect()
        self._paths.add(path)
        self.watch(os.path.dirname(path))
        self.clear(path, is_lost_again=False)

    def watch(self, folder: str) -> None:
        with suppress(OSError), closing(open_exactly(folder, os.O_DIRECTORY)) as fd:
            fanotify.mark_folder(self._group, fd)
            self._folders[fanotify.folder_id(fd)] = folder
            self._inodes[folder] = os.fstat(fd).st_ino

    def collect(self) -> None:
        now, own = time.monotonic(), os.getpid()
        for record in fanotify.read_records(self._group) if self._group >= 0 else ():
            self._is_incomplete |= bool(record.mask & fanotify.Q_OVERFLOW)
            path = self._path(record.folder, record.name)
            if record.mask & fanotify.RENAME:
                if path in self._paths:  # "" stands for a file from a folder that is not watched
                    source = self._path(*record.source) if record.source else ""
                    self._sources.setdefault(path, set()).add(source)
            elif path and record.pid != own:
                records = self._records.setdefault(path, [])
                self._since.setdefault(path, now)
                self._turn += 1
                self._turns.setdefault(path, []).extend([self._turn] * (len(records) < MAX_RECORDS))
                records.append(record.mask | (records.pop() if len(records) >= MAX_RECORDS else 0))

    def forget(self, missing: set[str]) -> None:
        """Drops the records so far, as their masks were in place. Those of `missing` paths are kept."""
        oldest = time.monotonic() - SAVE_SECONDS
        for path, records in list(self._records.items()):
            is_new = (
                path not in self._paths and self._since[path] > oldest and any(r & CREATE for r in records)
            )
            # It may have been renamed since the records were read, and that record is still to come.
            is_unfinished = records != [JUDGED] and not any(record & GONE for record in records)
            if path not in missing and not (is_new and (is_unfinished or os.path.lexists(path))):
                del self._records[path], self._since[path]
                self._turns.pop(path, None)
        self._sources = {path: sources for path, sources in self._sources.items() if path in missing}
        self._is_incomplete &= bool(missing)

    def clear(self, path: str, is_lost_again: bool) -> None:
        """Resets a path after a verdict. If its mask is already lost again, that loss is recorded."""
        self._records[path], self._since[path] = [DELETE] * is_lost_again, time.monotonic()
        self._turns[path] = [0] * is_lost_again
        for source in self._sources.get(path, ()) if is_lost_again else self._sources.pop(path, ()):
            # The same process may be at its next save already.
            self._records[source], self._since[source] = [JUDGED], time.monotonic()
            self._turns[source] = []

    def possible_access(self, path: str, is_readable: bool) -> PossibleAccess:
        """`is_readable`: the sandbox could open the old file too, so an earlier process may be its own."""
        records = self._records.get(path, [])
        first = next((index for index, record in enumerate(records) if record & (MADE | GONE)), None)
        if first is None or self._is_incomplete or not self._is_watched(path):
            return UNKNOWN
        earlier = 0 if is_readable else self._count_earlier(path)
        later = enumerate(records[first + 1 :], first + 1)
        others = [record for index, record in later if index >= earlier or record & WRITES]
        has_unknown_maker = False
        if not records[first] & MADE and (maker := next((r for r in others if r & MADE), 0)):
            others.remove(maker)
            has_unknown_maker = True
        others += [record for record in records[:first] if is_readable]
        is_read = any(record & (OPEN | MOVED_FROM) for record in others)
        is_written = any(record & (WRITES | ATTRIB) for record in others)
        for source in self._sources.get(path, ()):
            uses = self._records.get(source, [])
            if not any(record & CREATE for record in uses):
                continue  # an older file, which was never masked
            # The new content lay there unmasked. One process made it, and the same or another renamed it.
            fresh = [record for record in uses if record != JUDGED]
            renamer = next((record for record in fresh if record & MOVED_FROM), 0)
            rest = list(fresh)
            if renamer:
                rest.remove(renamer)
            makers = not renamer & CREATE and any(record & CREATE for record in rest)
            is_read |= sum(bool(record & (OPEN | MADE)) for record in rest) > makers
            is_written |= sum(bool(record & WRITES) for record in rest) > makers
        return PossibleAccess(is_read, is_written, has_unknown_maker)

    def _count_earlier(self, path: str) -> int:
        """The records from before the file that was renamed over it was made, such as git's children."""
        sources = self._sources.get(path)
        if not sources or any(record & GONE for record in self._records[path]):
            return 0
        for source in sources:
            if not next((use for use in self._records.get(source, ()) if use != JUDGED), 0) & CREATE:
                return 0
        began = min(self._turns[source][0] for source in sources)
        return sum(turn < began for turn in self._turns[path][: MAX_RECORDS - 1])

    def was_opened(self, path: str) -> bool:
        opened = any(record & OPEN for record in self._records.get(path, ()))
        return opened or self._is_incomplete or not self._is_watched(path)

    def close(self) -> None:
        group, self._group = self._group, -1
        if group >= 0:
            close_later(group)

    def _is_watched(self, path: str) -> bool:
        try:
            return os.lstat(folder := os.path.dirname(path)).st_ino == self._inodes.get(folder)
        except OSError:
            return False

    def _path(self, folder: bytes, name: bytes) -> str:
        return f"{self._folders[folder]}/{os.fsdecode(name)}" if folder in self._folders else ""
