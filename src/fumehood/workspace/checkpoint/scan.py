"""Walks a scope and makes a snapshot. The tree is hostile and live: no symlink is followed."""

import errno
import hashlib
import marshal
import operator
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from fumehood.workspace.checkpoint import access, cache
from fumehood.workspace.checkpoint.blobs import SECTOR, Blobs
from fumehood.workspace.checkpoint.coverage import SMALL_BYTES, Coverage, IgnoreRules
from fumehood.workspace.checkpoint.left_out import top_signature
from fumehood.workspace.checkpoint.snapshot import (
    IDENTITY,
    Listing,
    Node,
    Reason,
    Snapshot,
    is_file,
    save_listing,
)
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import MAX_FOLDER_PATH
from fumehood.workspace.files.versions import is_racy

MAX_DEPTH = 200  # folders, as for a stage
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
TYPE, DIR = 0o170000, stat.S_IFDIR
_encode = operator.methodcaller("encode", sys.getfilesystemencoding(), "surrogateescape")  # a quick fsencode


class UnreadFile(NamedTuple):
    """A file whose content the cache does not vouch for."""

    name: str
    cost: int  # bytes of disk that a copy takes, at least
    worst: int  # and at most, if it is sparse


class ChangedFolder(NamedTuple):
    signature: bytes
    listing: Listing
    unread: list[UnreadFile]


class Scan:
    """`walk` finds what has changed since the last scan, `read` stores its content, and `save` ends it."""

    def __init__(self, blobs: Blobs, coverage: Coverage, *, is_running: bool = False) -> None:
        """While the workload `is_running`, what it has closed to its owner stays closed, and is left out."""
        self.blobs, self.coverage, self.is_running = blobs, coverage, is_running
        self.began, self.entries, self.bytes_read = time.time_ns(), 0, 0
        self.files_unread = self.bytes_unread = 0  # as the walk found them
        self.cache_name = cache.name_for(coverage.scope)
        self.cache = cache.load(blobs, self.cache_name)
        self.clean: dict[bytes, cache.Cached] = {}
        self.dirty: dict[str, ChangedFolder] = {}
        self.left_out: dict[str, Reason] = {}
        self.tops: dict[bytes, bytes] = {}
        self.skipped: dict[str, set[str]] = {}
        for path in coverage.scope.skipped:
            above, _, name = os.fsdecode(path).rpartition("/")
            self.skipped.setdefault(above, set()).add(name)

    def walk_as_before(self) -> None:
        """Like `walk`, and quicker if the same paths are ignored as in the last scan."""
        self.coverage.expected = dict.fromkeys(map(os.fsdecode, self.cache.folders), False)
        self.coverage.expected |= dict.fromkeys(map(os.fsdecode, self.cache.ignored), True)
        try:
            self.walk()
        finally:
            is_confirmed = self.coverage.confirm()
        if not is_confirmed:
            self.walk()

    def walk(self) -> None:
        self.entries, self.clean, self.dirty, self.left_out, self.tops = 0, {}, {}, {}, {}
        parents: dict[str, list[str]] = {}
        for root in self.coverage.scope.roots:
            above, _, name = os.fsdecode(root).rpartition("/")
            parents.setdefault(above, []).append(name)
        for above, names in parents.items():
            with suppress(FileNotFoundError, NotADirectoryError), nofollow.folder(above) as at:
                self._visit(at, above, names, None, 0)
        costs = [file.cost for dirty in self.dirty.values() for file in dirty.unread]
        self.files_unread, self.bytes_unread = len(costs), sum(costs)

    def read(self, room: int | None = None) -> None:
        """With `room`, the run has ended: a file is left out if it would not fit, or has changed since."""
        exactly = room is not None and not self.is_running
        for folder, dirty in self.dirty.items():
            if not dirty.unread:
                continue
            with _tolerating(), self._reach(folder) as at:
                for file in sorted(dirty.unread, key=lambda file: file.cost):
                    if room is not None and self.blobs.added + file.worst > room:
                        self.left_out[f"{folder}/{file.name}"] = "too large"
                    else:
                        self._read(at, folder, file.name, dirty.listing, exactly)
                    self.bytes_read += file.cost

    def snapshot(self) -> Snapshot:
        """May be taken before `read`, which then only adds content."""
        folders = {folder: cached.listing for folder, cached in self.clean.items()}
        left_out = dict(self.left_out)
        for folder, dirty in self.dirty.items():
            folders[os.fsencode(folder)] = save_listing(self.blobs, dirty.listing)
            for file in dirty.unread:
                if not dirty.listing[file.name].digest:
                    left_out.setdefault(f"{folder}/{file.name}", "changing")
        reasons = {os.fsencode(path): reason for path, reason in left_out.items()}
        small = [key for key in map(os.fsencode, self.coverage.small) if key in folders]
        return Snapshot(folders, reasons, list(map(os.fsencode, self.coverage.ignored())), small, self.tops)

    def save(self) -> Snapshot:
        snapshot, folders = self.snapshot(), dict(self.clean)
        for folder, (signature, listing, unread) in self.dirty.items():
            proven = all(
                (node := listing[file.name]).digest and not is_racy(node.ctime, self.began) for file in unread
            )
            key = os.fsencode(folder)
            folders[key] = cache.Cached(signature * proven, snapshot.folders[key], self.began)
        left_out = [path for path, reason in snapshot.left_out.items() if reason == "ignored"]
        ignored = sorted(left_out + snapshot.small)
        if (latest := cache.Cache(self.cache.boot, folders, ignored)) != self.cache:
            cache.save(self.blobs, self.cache_name, latest)
        return snapshot

    def _visit(self, at: int, folder: str, names: list[str], rules: IgnoreRules | None, depth: int) -> None:
        """The hot path: an unchanged folder costs a `stat` for each entry, and one hash."""
        key = _encode(folder)
        if folder in self.skipped:
            names = [name for name in names if name not in self.skipped[folder]]
        try:
            names, found = _statuses(at, names)
        except PermissionError:  # it can be listed, but not searched
            self.left_out[folder] = "unreadable"
            return
        rules = self.coverage.rules_in(folder, at, names, rules) if depth else None
        self.entries += len(names)
        identities, unstored, subfolders = list(map(IDENTITY, found)), [], []
        for index in [n for n, it in enumerate(identities) if it[0] & TYPE == DIR or it[1] > SMALL_BYTES]:
            name, status = names[index], found[index]
            if stat.S_ISDIR(status.st_mode):
                subfolders.append((name, status))
            elif self.coverage.leaves_out(f"{folder}/{name}", status, rules):
                unstored.append(name)
                self.left_out[f"{folder}/{name}"] = "ignored"
        signature = hashlib.sha256(marshal.dumps((names, identities, unstored), 2)).digest()
        cached = self.cache.folders.get(key)
        if cached and cached.signature == signature:
            self.clean[key] = cached
            self.coverage.note(key, cached.listing, names, rules)
        else:
            statuses = dict(zip(names, found, strict=True))
            self.dirty[folder] = self._list(at, key, statuses, unstored, signature)
            self.coverage.note(key, None, names, rules)
        for name, status in subfolders:
            path = f"{folder}/{name}"
            if depth >= MAX_DEPTH or len(key) + len(_encode(name)) >= MAX_FOLDER_PATH:
                self.left_out[path] = "too deep"
            elif depth and self.coverage.leaves_out(path, status, rules):
                self.left_out[path] = "ignored"
                if (top := top_signature(at, name)) is not None:
                    self.tops[_encode(path)] = top
            elif not self.coverage.has_room(path, self.entries):
                self.left_out[path] = "too large"
            else:
                self._enter(at, path, name, status.st_mode, rules, depth + 1)

    def _reading(self, at: int, name: str, mode: int) -> AbstractContextManager[int]:
        if self.is_running and access.is_closed(mode):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)
        return access.reading(at, name, mode)

    def _enter(self, at: int, path: str, name: str, mode: int, rules: IgnoreRules | None, depth: int) -> None:
        try:
            with self._reading(at, name, mode) as fd:
                self._visit(fd, path, os.listdir(fd), rules, depth)
        except OSError as error:
            if not _is_tolerable(error) or path in self.dirty or _encode(path) in self.clean:
                raise
            self.left_out[path] = "unreadable"

    def _list(
        self, at: int, folder: bytes, found: dict[str, os.stat_result], unstored: list[str], signature: bytes
    ) -> ChangedFolder:
        try:
            known, dirty = self.cache.files(self.blobs, folder), ChangedFolder(signature, {}, [])
        except OSError as error:
            raise StoreError(error.errno, error.strerror, error.filename) from None
        for name, status in found.items():
            node = Node.of(status)
            if name in known and known[name].identity == node.identity:
                node = known[name]
            elif is_file(node) and name not in unstored:
                cost = min(status.st_size, status.st_blocks * SECTOR)
                dirty.unread.append(
                    UnreadFile(name, cost, min(status.st_size, cost * (nofollow.BLOCK // SECTOR)))
                )
            elif stat.S_ISDIR(node.mode):
                with _tolerating(), self._reading(at, name, node.mode) as fd:
                    node = replace(node, attributes=access.attributes_of(fd))
            elif stat.S_ISLNK(node.mode):
                try:
                    node = replace(node, target=os.fsencode(os.readlink(name, dir_fd=at)))
                except OSError:  # it has just been replaced
                    continue
            dirty.listing[name] = node
        return dirty

    @contextmanager
    def _reach(self, folder: str) -> Iterator[int]:
        with ExitStack() as stack:
            try:
                at = stack.enter_context(nofollow.folder(folder))
                os.stat(".", dir_fd=at)
            except PermissionError:
                above, _, name = folder.rpartition("/")
                outer = stack.enter_context(self._reach(above))
                at = stack.enter_context(self._reading(outer, name, os.lstat(name, dir_fd=outer).st_mode))
            yield at

    def _read(self, at: int, folder: str, name: str, listing: Listing, exactly: bool) -> None:
        seen = listing[name]
        try:
            if exactly and Node.of(os.lstat(name, dir_fd=at)).identity != seen.identity:
                return
            with self._reading(at, name, seen.mode) as fd:
                node = Node.of(os.fstat(fd))
                if not is_file(node):
                    return
                digest = self.blobs.add_file(fd, node.size)
                attributes = access.attributes_of(fd)
                if exactly and Node.of(os.fstat(fd)).identity != node.identity:
                    return
            if access.is_closed(seen.mode):  # opening it up has changed its ctime
                node = replace(node, mode=seen.mode, ctime=os.lstat(name, dir_fd=at).st_ctime_ns)
            listing[name] = replace(node, digest=digest, attributes=attributes)
        except OSError as error:
            if error.filename == name and isinstance(error, PermissionError):
                self.left_out[f"{folder}/{name}"] = "unreadable"
            elif not (error.errno == errno.EIO or (error.filename == name and error.errno in GONE)):
                raise StoreError(error.errno, error.strerror, error.filename) from None


class StoreError(OSError):
    """The fault is not in the tree that is scanned, so it is never tolerated."""


def _is_tolerable(error: OSError) -> bool:
    """An entry may vanish, be replaced, or be another user's."""
    codes = (*GONE, errno.EACCES, errno.EPERM, errno.EROFS)
    return error.errno in codes and not isinstance(error, StoreError)


@contextmanager
def _tolerating() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _is_tolerable(error):
            raise


def _statuses(at: int, names: list[str]) -> tuple[list[str], list[os.stat_result]]:
    lstat = os.lstat
    try:
        return names, [lstat(name, dir_fd=at) for name in names]
    except FileNotFoundError:
        present = {name: found for name in names if (found := nofollow.status(at, name))}
        return list(present), list(present.values())
