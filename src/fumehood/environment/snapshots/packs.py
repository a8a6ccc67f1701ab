"""A pack is a layer with two files: `index` lists whole folders, and `data` has the content that is new.

Content is compared with the earlier pack's, and never judged by its times: on a tmpfs, a write through a
shared mapping changes none.
"""

import errno
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

import msgspec

from fumehood.environment import layers
from fumehood.environment.snapshots.listing import Item, Listing, Tree, attributes_of, data_ranges
from fumehood.workspace.files.tree import READING, Found, closing
from fumehood.workspace.staging.originals import inode_of
from fumehood.workspace.staging.records import decoded, encoded

STAGE = "stage"  # in place of a scratch folder's path
CHUNK = 1 << 20
MAX_PACKS = 16  # that one snapshot draws on; past this, the content of the smaller half is saved anew
MIN_SHARE = 0.25  # of a pack that must be in use, or a few files would keep all of it on the disk
SMALL_PACK = 1 << 20
RESERVE = 64 << 20  # bytes that a snapshot leaves free, for the logs


class Index(msgspec.Struct):
    trees: dict[str, Listing] = {}  # by the scratch folder's path inside, or STAGE
    configs: dict[str, bytes] = {}  # the private git config files that were changed, by path
    masked: list[str] = []  # paths in the stage that a mask had come to cover, and which are left out
    worktrees: Listing = {}  # only the status of git's indexes in an image's root, and of the files they list


class _Stored(msgspec.Struct):
    trees: dict[str, dict[bytes, Item]]
    configs: dict[str, bytes]
    masked: list[bytes]
    worktrees: dict[bytes, Item] = {}


class Room:
    """Counts the bytes of one snapshot against the free space on the disk."""

    def __init__(self, state: str) -> None:
        disk = os.statvfs(state)
        free = disk.f_bavail * disk.f_frsize
        self.free, self.used = free - min(RESERVE, free // 2), 0

    def take(self, size: int) -> None:
        self.used += size
        if self.used > self.free:
            raise OSError(errno.ENOSPC, "there is no room for it on the state folder's disk")


class Packs:
    """Reads from packs, and keeps them open."""

    def __init__(self, state: str, stack: ExitStack) -> None:
        self.state, self._stack = state, stack
        self._open: dict[str, int] = {}

    def data(self, id: str) -> int:
        if id not in self._open:
            fd = os.open(f"{layers.path(self.state, id)}/data", READING)
            self._open[id] = self._stack.enter_context(closing(fd))
        return self._open[id]

    def index(self, id: str) -> Index:
        with open(f"{layers.path(self.state, id)}/index", "rb") as file:
            stored = msgspec.msgpack.decode(file.read(), type=_Stored)
        trees = {name: decoded(listing) for name, listing in stored.trees.items()}
        masked = list(map(os.fsdecode, stored.masked))
        return _with_source(Index(trees, stored.configs, masked, decoded(stored.worktrees)), id)

    def check(self, index: Index) -> None:
        """Raises unless all the content is there."""
        ends = Counter[str]()
        for item in _files(index):
            for _, length, at in item.pieces or ():
                ends[item.source] = max(ends[item.source], at + length)
        if any(os.fstat(self.data(id)).st_size < end for id, end in ends.items()):
            raise OSError(errno.EIO, "some of its content is missing")

    def read(self, item: Item) -> bytes:
        """Of one of Fumehood's own files, which have no holes."""
        return b"".join(os.pread(self.data(item.source), length, at) for _, length, at in item.pieces or ())

    def holds(self, item: Item, fd: int) -> bool:
        """Whether the open file has the item's content, where the item has any."""
        for start, length, at in item.pieces or ():
            for done in range(0, length, CHUNK):
                size = min(CHUNK, length - done)
                if os.pread(fd, size, start + done) != os.pread(self.data(item.source), size, at + done):
                    return False
        return True


class Writer:
    """Makes one pack. `data` is its open file of that name."""

    def __init__(self, packs: Packs, earlier: Index, data: BinaryIO, room: Room) -> None:
        self.packs, self.earlier, self.data, self.room = packs, earlier, data, room
        self.index, self.written = Index(), 0
        self.reusable = self._worth_keeping()

    def _worth_keeping(self) -> set[str]:
        used = Counter[str]()
        for item in _files(self.earlier):
            used[item.source] += sum(length for _, length, _ in item.pieces or ())
        return {
            id
            for id, size in used.most_common(MAX_PACKS // 2 if len(used) >= MAX_PACKS else None)
            if size >= (os.fstat(self.packs.data(id)).st_size - SMALL_PACK) * MIN_SHARE
        }

    def add_tree(self, name: str, tree: Tree, skip: Collection[str]) -> None:
        earlier, linked = self.earlier.trees.get(name, {}), dict[int, Item]()
        listing = self.index.trees[name] = {"": tree.describe("", tree.item(os.fstat(tree.top)))}
        for found in tree.walk(skip):
            item = tree.item(found.status)
            if item.is_linked and item.inode in linked:
                item = linked[item.inode]
            elif item.is_file:
                with closing(_open_found(tree, found)) as fd:
                    self._add_file(fd, found.status, item, earlier.get(found.path))
                    item.generation = inode_of(fd)[1] if name == STAGE else 0
            else:
                tree.describe(found.path, item)
                if name == STAGE and item.is_folder:
                    with closing(tree.open(found.path)) as fd:
                        item.generation = inode_of(fd)[1]
            if item.is_linked:
                linked[item.inode] = item
            listing[found.path] = item

    def _add_file(self, fd: int, status: os.stat_result, item: Item, before: Item | None) -> None:
        item.attributes, ranges = attributes_of(fd), list(data_ranges(fd, status))
        if (
            before
            and before.source in self.reusable
            and ranges == [piece[:2] for piece in before.pieces or ()]
            and self.packs.holds(before, fd)
        ):
            item.source, item.pieces = before.source, before.pieces
            return
        pieces = []
        for start, length in ranges:
            self.room.take(length)
            pieces.append((start, length, self.written))
            for done in range(0, length, CHUNK):
                size = min(CHUNK, length - done)
                if self.data.write(os.pread(fd, size, start + done)) != size:
                    raise OSError(errno.EIO, "a file changed while it was read")
            self.written += length
        item.pieces = tuple(pieces)

    def write_index(self, folder: str) -> None:
        index = self.index
        trees = {name: encoded(listing) for name, listing in index.trees.items()}
        masked = list(map(os.fsencode, index.masked))
        content = msgspec.msgpack.encode(_Stored(trees, index.configs, masked, encoded(index.worktrees)))
        self.room.take(len(content))
        with open(f"{folder}/index", "wb") as file:
            file.write(content)

    def committed(self, id: str) -> tuple[Index, tuple[str, ...]]:
        """The index, and the packs that it needs, with this one last."""
        others = {item.source for item in _files(self.index)} - {""}
        return _with_source(self.index, id), (*sorted(others), id)


def _open_found(tree: Tree, found: Found) -> int:
    with suppress(PermissionError):
        return os.open(found.name, READING, dir_fd=found.folder)
    return tree.open(found.path)


def _files(index: Index) -> Iterator[Item]:
    """Those that have content."""
    return (item for listing in index.trees.values() for item in listing.values() if item.pieces)


def _with_source(index: Index, id: str) -> Index:
    """A pack has no ID until it is whole, so its own content is stored with none."""
    for item in _files(index):
        item.source = item.source or id
    return index
