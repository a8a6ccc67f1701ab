"""Finds files by name at any depth, at a cost that follows what has changed since the last look.

A folder is listed again only if its change time has moved, which no unprivileged program can undo. The
listings of a large tree are kept in the state folder between processes. A process that looks again and again
has inotify say which folders to check. Without either, the answer is the same and takes longer.
"""

import _thread
import marshal
import os
import re
import stat
import time
from binascii import crc32
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from fumehood.errors import SetupError
from fumehood.evidence.state import create
from fumehood.kernel.procfs import read_mounts, read_text
from fumehood.workspace.files import TICK_NS

VERSION = 1
MAX_FOLDERS = 2_000_000  # about 1 GB of listings
MAX_PATH = 3800  # bytes: with one more name, a path still fits the kernel's 4096
LARGE = 100  # folders; for fewer, a look costs less than a watch or a stored listing
MAX_SEARCHES = 6  # in one process: a user has only 128 inotify instances
SHARE_OF_WATCHES = 8  # one tree takes at most an eighth of the user's, which editors need too
KEPT_SECONDS = 30 * 86400
LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "tmpfs", "zfs")  # inotify misses nothing

Folder = tuple[tuple[int, int] | None, tuple[str, ...], tuple[str, ...]]  # stamp, subfolders, matches


class Matches(NamedTuple):
    paths: tuple[str, ...]  # sorted; no symlink was followed
    closed: tuple[str, ...]  # this user's folders that could not be searched, for their mode or their depth


class NameQuery(NamedTuple):
    """What to look for."""

    expression: str = ""  # a regular one, for the whole name
    lowered: tuple[str, ...] = ()  # or these, in any case; `a*b` matches the prefix a, `*b` the suffix b


class NameSearch:
    def __init__(self, top: str, names: NameQuery, state: str) -> None:
        self.top, self.state, self.matches = top, state, _matcher(names)
        self.key = ascii((top, names))
        self.file = f"{state}/surveys/{VERSION}-{crc32(self.key.encode()):08x}"
        self.lock = _thread.allocate_lock()
        self.folders: dict[str, Folder] = {}
        self.closed: set[str] = set()
        self.found: Matches | None = None
        self.looks = 0
        self.most_unwatched = LARGE  # folders
        self.inotify = -1
        self.watches: dict[int, str] = {}
        with suppress(OSError, EOFError, ValueError, TypeError), open(self.file, "rb") as file:
            key, folders = marshal.loads(file.read())
            self.folders = folders if key == self.key else {}

    def look(self) -> Matches:
        self.looks += 1
        self.changed = False
        changed_watches = self._changed_watches()
        if changed_watches is not None and len(self.watches) < 2 * len(self.folders):
            dirty = {self.watches[watch] for watch in changed_watches if watch in self.watches}
            self._check([*(dirty | self.closed), self.top], everything=False)
        else:
            self.close()
            if self.looks > 1 and self._is_worth_watching():
                from fumehood.kernel.inotify import inotify_init

                with suppress(OSError):
                    self.inotify = inotify_init()
            self._check([self.top], everything=True)
            if self.changed and len(self.folders) > LARGE:
                self._store()
        if self.changed or self.found is None:
            paths = (f"{folder}/{name}" for folder, listing in self.folders.items() for name in listing[2])
            self.found = Matches(tuple(sorted(paths)), tuple(sorted(self.closed)))
        return self.found

    def close(self) -> None:
        if self.inotify >= 0:
            os.close(self.inotify)
        self.inotify, self.watches = -1, {}

    def _changed_watches(self) -> set[int] | None:
        if self.inotify < 0:
            return None
        from fumehood.kernel.inotify import changed_watches

        return changed_watches(self.inotify)

    def _is_worth_watching(self) -> bool:
        if len(self.folders) <= self.most_unwatched:
            return False
        try:
            most = int(read_text("/proc/sys/fs/inotify/max_user_watches")) // SHARE_OF_WATCHES
            types = {mount["target"].rstrip("/") + "/": mount["type"] for mount in read_mounts(os.getpid())}
        except OSError:
            return False
        top = self.top + "/"
        own = max((target for target in types if top.startswith(target)), key=len, default="")
        used = [types.get(own), *(kind for target, kind in types.items() if target.startswith(top))]
        return len(self.folders) <= most and all(kind in LOCAL for kind in used)

    def _check(self, todo: list[str], *, everything: bool) -> None:
        """Lists the folders that have changed, and goes on to their subfolders, or to all of them."""
        folders, stable_before = self.folders, time.time_ns() - TICK_NS
        while todo:
            path = todo.pop()
            if everything and self.inotify >= 0:
                self._watch(path)
            known = folders.get(path)
            try:
                status = os.lstat(path)
            except OSError:
                self._forget(path)
                continue
            stamp = status.st_ino, status.st_ctime_ns
            if known and known[0] == stamp:
                if everything:
                    todo += known[1]
                continue
            above = folders.get(path.rpartition("/")[0])
            if not stat.S_ISDIR(status.st_mode) or not (path == self.top or (above and path in above[1])):
                self._forget(path)  # an event from a folder that has since moved
                continue
            inner, names, is_whole = self._list(path, status)
            for gone in set(known[1]).difference(inner) if known else ():
                self._forget(gone)
            folders[path] = (stamp if is_whole and stamp[1] < stable_before else None, inner, names)
            self.changed |= not known or known != folders[path]
            todo += inner
            if len(folders) > MAX_FOLDERS:
                folders.clear()
                self.close()
                raise SetupError(
                    f"{self.top} has more than {MAX_FOLDERS:,} folders to search",
                    "choose a smaller workspace",
                )

    def _list(self, path: str, status: os.stat_result) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
        if self.inotify >= 0:
            self._watch(path)  # first, so that nothing falls between the listing and the watch
        inner, names, matches = [], [], self.matches
        is_whole = len(path) < MAX_PATH // 4 or len(os.fsencode(path)) <= MAX_PATH
        is_whole &= bool(status.st_mode & stat.S_IXUSR) or os.access(path, os.X_OK)
        try:
            with os.scandir(path) as listing:
                for entry in listing if is_whole else ():
                    if matches(entry.name):
                        names.append(entry.name)
                    if entry.is_dir(follow_symlinks=False) and entry.path != self.state:
                        inner.append(entry.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            is_whole = not isinstance(error, PermissionError)
        is_closed = not is_whole and status.st_uid == os.geteuid()
        self.changed |= is_closed != (path in self.closed)
        self.closed.add(path) if is_closed else self.closed.discard(path)
        return tuple(inner), tuple(names), is_whole

    def _watch(self, path: str) -> None:
        from fumehood.kernel.inotify import inotify_add_watch

        try:
            self.watches[inotify_add_watch(self.inotify, path)] = path
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass  # its parent's watch tells when that changes
        except OSError:
            self.close()

    def _forget(self, top: str) -> None:
        todo = [top]
        while todo:
            self.closed.discard(path := todo.pop())
            if listing := self.folders.pop(path, None):
                todo += listing[1]
                self.changed = True

    def _store(self) -> None:
        with suppress(OSError):  # only speed is lost
            partial = f"{self.file}.{os.urandom(4).hex()}"
            with open(create(partial), "wb") as file:
                file.write(marshal.dumps((self.key, self.folders)))
            os.rename(partial, self.file)
            with os.scandir(os.path.dirname(self.file)) as stored:
                for entry in stored:
                    if time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                        os.unlink(entry.path)


def _matcher(names: NameQuery) -> Callable[[str], object]:
    if names.expression:
        return re.compile(names.expression, re.DOTALL).fullmatch
    exact = set(names.lowered)
    around = [(start, end) for start, star, end in (name.partition("*") for name in exact) if star]
    starts, ends = (
        tuple(start for start, _ in around if start),
        tuple(end for start, end in around if not start),
    )

    def matches(name: str) -> bool:
        return (name := name.lower()) in exact or name.endswith(ends) or name.startswith(starts)

    return matches


_searches: dict[tuple[str, NameQuery, str], NameSearch] = {}  # the last one used comes last
_searches_lock = _thread.allocate_lock()


def find(top: str, names: NameQuery, state: str) -> Matches:
    """The entries beneath `top` that have these names, but none in `state`."""
    key = (top, names, state)
    with _searches_lock:
        search = _searches[key] = _searches.pop(key) if key in _searches else NameSearch(*key)
        oldest = _searches.pop(next(iter(_searches))) if len(_searches) > MAX_SEARCHES else None
    if oldest:
        with oldest.lock:
            oldest.close()
            oldest.looks = -1 << 30  # another thread may still use it, and must not start a watch
    with search.lock:
        try:
            return search.look()
        except BaseException:  # events were taken from the queue, and not acted on
            search.close()
            search.folders, search.found = {}, None
            raise


def _forget_after_fork() -> None:
    """A forked child would consume its parent's inotify events."""
    global _searches_lock
    _searches.clear()
    _searches_lock = _thread.allocate_lock()


os.register_at_fork(after_in_child=_forget_after_fork)
