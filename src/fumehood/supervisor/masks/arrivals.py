"""Finds the new and changed files that a launch would consider hiding."""

import _thread
import os

from fumehood.ipc.plan import Pattern, SecretSearch
from fumehood.workspace.files import name_search
from fumehood.workspace.files.host import Host
from fumehood.workspace.project.search import NAMES
from fumehood.workspace.sensitive import secret_files

FEW_FOLDERS = 20  # a `stat` of each costs less than a tenth of a millisecond
MAX_WATCHING = 4  # smaller trees that one process watches: a user has only 128 inotify instances
_watching: set[name_search.NameSearch] = set()
Listing = tuple[list[name_search.Matches], frozenset[str]]  # of each root, and the matches of `hide`


class Arrivals:
    """`name_search` does the walking, and keeps to its share of the user's inotify watches."""

    def __init__(self, search: SecretSearch, state: str) -> None:
        self._search, self._state = search, state
        self._small: dict[str, name_search.NameSearch] = {}
        self._lock, self._is_closed = _thread.allocate_lock(), False
        self._large: set[str] = set()
        self._listings: list[name_search.Matches] = []
        self._names: dict[str, str] = {}  # each matching path's root; "" if it is no credential file's name
        self._credentials: list[str] = []
        self._ctimes = {os.fsdecode(path): ctime for path, ctime in search.judged}
        self._matches: frozenset[str] = frozenset()

    def list_names(self) -> Listing:
        """The part of a look that may run in a thread."""
        listings = [self._list(root) for root in self._search.roots]
        hide = self._search.hide
        return listings, Host().cached(_hide_matches, hide, self._state) if hide else frozenset()

    def _list(self, root: str) -> name_search.Matches:
        if root in self._large:  # shared with the other sandboxes, and so are its watches
            return name_search.find(root, NAMES, self._state)
        with self._lock:
            search = self._small.get(root) or name_search.NameSearch(root, NAMES, self._state)
            self._small[root] = search
            is_worth_watching = len(search.folders) > FEW_FOLDERS and not self._is_closed
            if is_worth_watching and len(_watching) < MAX_WATCHING:
                _watching.add(search)
            search.most_unwatched = FEW_FOLDERS if search in _watching else name_search.MAX_FOLDERS
            found = search.look()
            if len(search.folders) <= name_search.LARGE or self._is_closed:
                return found
            self._large.add(root)
            _release(search)
            search.folders = {}
        self._list(root)  # the second look at a tree starts its watches
        return self._list(root)

    def close(self) -> None:
        """In a thread: the kernel takes some milliseconds to close an inotify instance."""

        def release() -> None:
            with self._lock:
                for search in self._small.values():
                    _release(search)

        self._is_closed = True
        if any(search in _watching for search in list(self._small.values())):
            _thread.start_new_thread(release, ())

    def changed_credentials(self, listings: list[name_search.Matches]) -> dict[str, int]:
        """With the ctime that each had before, or 0. A file may gain its secret long after it was made."""
        if listings != self._listings:
            self._listings, known, self._names = listings, self._names, {}
            for root, listing in zip(self._search.roots, listings, strict=True):
                for path in listing.paths:
                    is_credential = known[path] if path in known else secret_files.kind_of(path[len(root) :])
                    self._names[path] = root if is_credential else ""
            self._credentials = [path for path, root in self._names.items() if root]
        before, self._ctimes = self._ctimes, {}
        for path in self._credentials:
            try:
                self._ctimes[path] = os.lstat(path).st_ctime_ns
            except OSError:
                continue
        return {path: before.get(path, 0) for path, now in self._ctimes.items() if before.get(path) != now}

    def new_matches(self, matches: frozenset[str]) -> frozenset[str]:
        before, self._matches = self._matches, matches
        return frozenset() if matches is before else matches - before

    def is_present(self, path: str) -> bool:
        return path in self._ctimes or path in self._matches

    def root_of(self, path: str) -> str:
        return self._names.get(path, "")


def _release(search: name_search.NameSearch) -> None:
    search.close()
    _watching.discard(search)


def _hide_matches(host: Host, patterns: tuple[Pattern, ...], state: str) -> frozenset[str]:
    from fumehood.planner.patterns import Finder

    finder = Finder(host, state, [list(parts) for _, parts in patterns])
    paths = (path for start, parts in patterns for path in finder.find(start, list(parts)))
    return frozenset(found.real for found in map(host.trace, paths) if found.mode)
