"""The covered files at one moment. Each folder's listing is a blob, so snapshots share unchanged folders."""

import operator
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import msgspec

from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.files.host import lineage
from fumehood.workspace.files.tree import KINDS, Entry, ancestors

Reason = Literal["ignored", "unreadable", "too deep", "too large", "changing"]
IDENTITY = operator.attrgetter("st_mode", "st_size", "st_ino", "st_mtime_ns", "st_ctime_ns")


class Node(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One entry of a folder."""

    mode: int  # with the type
    size: int
    inode: int
    mtime: int
    ctime: int
    uid: int
    gid: int
    digest: str = ""  # of a file's content, if that is stored
    target: bytes = b""  # of a symlink
    attributes: tuple[tuple[bytes, bytes], ...] = ()  # ACLs and the user's extended attributes

    @classmethod
    def of(cls, found: os.stat_result) -> "Node":
        mtime = found.st_mtime_ns % (1 << 64)  # a workload can set a time that fits no stored integer
        return cls(
            found.st_mode, found.st_size, found.st_ino, mtime, found.st_ctime_ns, found.st_uid, found.st_gid
        )

    @property
    def identity(self) -> tuple[int, ...]:
        return self.mode, self.size, self.inode, self.mtime, self.ctime

    @property
    def is_stored(self) -> bool:
        """Whether it can be made again."""
        return bool(self.digest) or stat.S_ISDIR(self.mode) or stat.S_ISLNK(self.mode)


def is_folder(node: Node | None) -> bool:
    return node is not None and stat.S_ISDIR(node.mode)


def is_file(node: Node | None) -> bool:
    return node is not None and stat.S_ISREG(node.mode)


def entry_for(node: Node | None, on_host: bool = True) -> Entry | None:
    """As a stage has it. Only what is on the host has an identity."""
    if node is None:
        return None
    kind, target = KINDS.get(stat.S_IFMT(node.mode), "other"), os.fsdecode(node.target) or None
    identity: tuple[int, ...] = (node.mode, node.inode)
    if kind != "dir":
        identity += (node.size, node.mtime % (1 << 63), node.ctime)
    return Entry(kind, stat.S_IMODE(node.mode), node.size * (kind == "file"), target, identity * on_host)


def same(one: Node | None, other: Node | None) -> bool:
    """Times do not count, unless there is no content to compare."""
    if one is None or other is None:
        return one is other
    if not (one.is_stored and other.is_stored):
        return one.identity == other.identity
    return all(
        getattr(one, name) == getattr(other, name) for name in ("mode", "digest", "target", "attributes")
    )


class Snapshot(msgspec.Struct):
    """Paths are absolute. They are bytes when stored, as names need not be UTF-8."""

    folders: dict[bytes, str] = {}  # each listing's digest; the folder above a root lists only its roots
    left_out: dict[bytes, Reason] = {}  # folders that are not listed, and files that are not stored
    ignored: list[bytes] = []  # what git ignores, where it was asked
    small: list[bytes] = []  # folders that git ignores, and that are listed all the same
    tops: dict[bytes, bytes] = {}  # of an ignored folder that is left out, a hash of its top level

    @classmethod
    def load(cls, blobs: Blobs, digest: str) -> "Snapshot":
        return msgspec.msgpack.decode(blobs.read(digest), type=cls)

    def save(self, blobs: Blobs) -> str:
        """In order, so that equal snapshots are one blob."""
        folders, left_out = dict(sorted(self.folders.items())), dict(sorted(self.left_out.items()))
        tops = dict(sorted(self.tops.items()))
        ordered = Snapshot(folders, left_out, sorted(self.ignored), sorted(self.small), tops)
        return blobs.add(msgspec.msgpack.encode(ordered))

    def edited(self, blobs: Blobs, targets: Mapping[str, Node | None]) -> "Snapshot":
        """As it will be once each path has its target."""
        folders, listings = dict(self.folders), dict[bytes, Listing]()
        for path, node in sorted(targets.items()):  # a folder comes before what is in it
            above, _, name = path.rpartition("/")
            key, parent = os.fsencode(path), os.fsencode(above)
            if parent in folders and parent not in listings:
                listings[parent] = load_listing(blobs, folders[parent])
            if node:
                listings[parent][name] = node
            elif parent in listings:
                listings[parent].pop(name, None)
            if not is_folder(node):
                folders.pop(key, None)
            elif key not in folders:
                listings[key] = {}
        folders |= {folder: save_listing(blobs, listing) for folder, listing in listings.items()}
        return Snapshot(folders, self.left_out, self.ignored, self.small, self.tops)

    def differing(self, other: "Snapshot") -> set[bytes]:
        return {folder for folder, _ in self.folders.items() ^ other.folders.items()}


Listing = dict[str, Node]
_LISTINGS = msgspec.msgpack.Decoder(dict[bytes, Node])


def load_listing(blobs: Blobs, digest: str) -> Listing:
    return {os.fsdecode(name): node for name, node in _LISTINGS.decode(blobs.read(digest)).items()}


def save_listing(blobs: Blobs, listing: Listing) -> str:
    return blobs.add(msgspec.msgpack.encode({os.fsencode(name): listing[name] for name in sorted(listing)}))


class Tree:
    """A snapshot, or some `folders` of it, by path."""

    def __init__(self, blobs: Blobs, snapshot: Snapshot, folders: Iterable[bytes] | None = None) -> None:
        self.blobs, self.snapshot = blobs, snapshot
        self.left_out = {os.fsdecode(path): reason for path, reason in snapshot.left_out.items()}
        self.ignored = set(map(os.fsdecode, snapshot.ignored))
        self.nodes: dict[str, Node] = {}
        self.unlisted: dict[str, Node] = {}  # the folders that were left out
        self.names: dict[str, list[str]] = {}  # by folder
        for folder in snapshot.folders if folders is None else snapshot.folders.keys() & folders:
            above = os.fsdecode(folder)
            listing = load_listing(blobs, snapshot.folders[folder])
            self.names[above] = list(listing)
            for name, node in listing.items():
                path = f"{above}/{name}"
                (self.unlisted if path in self.left_out and is_folder(node) else self.nodes)[path] = node

    def beneath(self, folder: str) -> Iterator[str]:
        """Every path in the folder, at any depth."""
        for name in self.names.get(folder, ()):
            yield f"{folder}/{name}"
            yield from self.beneath(f"{folder}/{name}")

    def read(self, path: str, limit: int = 1 << 28) -> bytes:
        """Empty for anything but a stored file."""
        node = self.nodes.get(path)
        if not (node and node.digest):
            return b""
        with open(self.blobs.path(node.digest), "rb") as file:
            return file.read(min(limit, node.size))

    def is_ignored(self, path: str) -> bool:
        return not self.ignored.isdisjoint(lineage(path))


def changed_paths(before: Tree, after: Tree) -> set[str]:
    """Nothing is known of what lies in a folder that either side left out."""
    unknown = {*before.unlisted, *after.unlisted}
    paths = before.nodes.keys() | after.nodes.keys()
    return {
        path
        for path in paths
        if not same(old := before.nodes.get(path), new := after.nodes.get(path))
        and not (path in unknown and (is_folder(old) or is_folder(new)))
        and unknown.isdisjoint(ancestors(path))
    }
