"""Reads, writes and merges git's index: versions 2 to 4, split or sparse, with SHA-1 or SHA-256. No I/O.

A workload may have written it. Whatever is malformed, or past a limit, raises ValueError.
"""

import hashlib
import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

MAX_ENTRIES = 2_000_000
MAX_NAME = 4096  # bytes; version 4 could otherwise spell vast names in a few bytes each
MAX_NAMES = 256 << 20  # bytes, of all together
STATUS = struct.Struct(">10I")  # ctime and mtime (two fields each), device, inode, mode, uid, gid, size
MODE = slice(24, 28)
EXTENDED, LENGTH, GITLINK, INTENT_TO_ADD = 0x4000, 0xFFF, 0o160000, 0x2000
# The cache of trees, the conflicts that can be brought back, and the mark of a sparse index.
TREE, RESOLVE_UNDO, SPARSE, SPLIT = b"TREE", b"REUC", b"sdir", b"link"


class Item(NamedTuple):
    name: bytes
    status: bytes  # as STATUS; but for the mode, only a cache
    oid: bytes
    flags: int  # without the name's length
    more_flags: bytes

    @property
    def meaning(self) -> tuple[bytes, bytes, int, bytes]:
        return self.status[MODE], self.oid, self.flags, self.more_flags

    @property
    def is_stored(self) -> bool:
        """Whether its object must be in this repository."""
        return (
            int.from_bytes(self.status[MODE]) != GITLINK
            and not int.from_bytes(self.more_flags) & INTENT_TO_ADD
        )


class Index(NamedTuple):
    version: int
    algorithm: str
    items: list[Item]
    extensions: dict[bytes, bytes]  # those that hold whatever the files' status is


def parse(content: bytes, algorithm: str, shared: Callable[[str], bytes | None] = lambda _: None) -> Index:
    """`shared` gives a file from the index's folder, by its name."""
    try:
        index = _parse(content, algorithm)
        link, size = index.extensions.get(SPLIT, b""), hashlib.new(algorithm).digest_size
        items = index.items
        if link[:size].strip(b"\0"):
            base = _parse(shared(f"sharedindex.{link[:size].hex()}") or b"", algorithm)
            items = _joined(base.items, items, link[size:])
    except (struct.error, IndexError):
        raise ValueError("the index is cut short") from None
    kept = {name: body for name, body in index.extensions.items() if name in (TREE, RESOLVE_UNDO, SPARSE)}
    return Index(index.version, algorithm, items, kept)


def read(file: Callable[[str], bytes | None], name: str, config: bytes) -> Index:
    """`file` gives a file of the git folder, and `config` tells the repository's hash."""
    algorithm = "sha256" if re.search(rb'(?im)^[ \t]*objectformat[ \t]*=[ \t]*"?sha256', config) else "sha1"
    if (content := file(name)) is None:
        return Index(2, algorithm, [], {})
    return parse(content, algorithm, lambda shared: file(name.removesuffix("index") + shared))


def _parse(content: bytes, algorithm: str) -> Index:
    size = hashlib.new(algorithm).digest_size
    body, checksum = content[:-size], content[-size:]
    signature, version, count = struct.unpack_from(">4sII", body)
    if signature != b"DIRC" or not 2 <= version <= 4 or count > MAX_ENTRIES:
        raise ValueError("it is not an index of a known version and size")
    if checksum.strip(b"\0") and checksum != _checksum(body, algorithm):  # index.skipHash leaves zeros
        raise ValueError("the index has a wrong checksum")
    items, at, name, room = [], 12, b"", MAX_NAMES
    fixed = struct.Struct(f">{STATUS.size}s{size}sH")
    for _ in range(count):
        status, oid, flags = fixed.unpack_from(body, start := at)
        at += fixed.size
        more_flags = body[at : at + 2] if flags & EXTENDED else b""
        at += len(more_flags)
        dropped = len(name)
        if version == 4:
            dropped, at = _number(body, at)
        end = body.index(b"\0", at)
        if dropped > len(name) or (length := len(name) - dropped + end - at) > min(MAX_NAME, room):
            raise ValueError("a name in the index is too long")
        name, room = name[: len(name) - dropped] + body[at:end], room - length
        at = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
        items.append(Item(name, status, oid, flags & ~LENGTH, more_flags))
    extensions = {}
    while at != len(body):
        label, length = struct.unpack_from(">4sI", body, at)
        if not label[:1].isupper() and label not in (SPLIT, SPARSE):
            raise ValueError("the index needs an extension that is not known")
        extensions[label], at = body[at + 8 : at + 8 + length], at + 8 + length
    return Index(version, algorithm, items, extensions)


def _number(body: bytes, at: int) -> tuple[int, int]:
    value = body[at] & 127
    while body[at] & 128 and value <= MAX_NAME:
        at += 1
        value = (value + 1) << 7 | body[at] & 127
    return value, at + 1


def _joined(base: list[Item], own: list[Item], bitmaps: bytes) -> list[Item]:
    """A split index says which shared entries it deletes and which it replaces, and then adds its own."""
    deleted, bitmaps = _bits(bitmaps, len(base)) if bitmaps else ([], b"")
    replaced = _bits(bitmaps, len(base))[0] if bitmaps else []
    kept = dict(enumerate(base))
    for position, item in zip(replaced, own[: len(replaced)], strict=True):
        kept[position] = item._replace(name=base[position].name)
    for position in deleted:
        kept.pop(position, None)
    by_key = {(item.name, item.flags & 0x3000): item for item in (*kept.values(), *own[len(replaced) :])}
    return [by_key[key] for key in sorted(by_key)]


def _bits(data: bytes, most: int) -> tuple[list[int], bytes]:
    """The set bits of an EWAH bitmap, and what follows it."""
    (count,) = struct.unpack_from(">I", data, 4)
    found, position, literals = list[int](), 0, 0
    for (word,) in struct.iter_unpack(">Q", data[8 : 8 + 8 * count]):
        width = 64 if literals else (word >> 1 & 0xFFFFFFFF) * 64
        if position + width > most + 64:
            raise ValueError("a split index names more entries than it shares")
        if literals or word & 1:
            found += (position + bit for bit in range(width) if not literals or word >> bit & 1)
        position, literals = position + width, literals - 1 if literals else word >> 33
    return found, data[12 + 8 * count :]


def _checksum(body: bytes, algorithm: str) -> bytes:
    return hashlib.new(algorithm, body, usedforsecurity=False).digest()


def _records(index: Index) -> Iterator[bytes]:
    previous = b""
    for name, status, oid, flags, more_flags in index.items:
        record = status + oid + (flags | min(len(name), LENGTH)).to_bytes(2) + more_flags
        if index.version < 4:
            yield record + name + bytes(8 - (len(record) + len(name)) % 8)
            continue
        common = len(os.path.commonprefix((previous, name)))  # noqa: RUF071
        dropped, previous = len(previous) - common, name
        number = [dropped & 127]
        while dropped := dropped >> 7:
            dropped -= 1
            number.insert(0, 128 | dropped & 127)
        yield record + bytes(number) + name[common:] + b"\0"


def render(index: Index) -> bytes:
    version = index.version if index.version == 4 else 2 + any(item.more_flags for item in index.items)
    extensions = (label + len(body).to_bytes(4) + body for label, body in index.extensions.items())
    body = b"".join((struct.pack(">4sII", b"DIRC", version, len(index.items)), *_records(index), *extensions))
    return body + _checksum(body, index.algorithm)


def differs_only_in_status(index: Index, content: bytes) -> bool:
    """Whether `content` is this index after a refresh, as by `git status`. It is compared, not parsed."""
    if content[:4] != b"DIRC" or content[8:12] != len(index.items).to_bytes(4):
        return False
    at = 12
    for record in _records(index):
        other, at = content[at : at + len(record)], at + len(record)
        if (other[MODE], other[STATUS.size :]) != (record[MODE], record[STATUS.size :]):
            return False
    return content[at : at + 4] != SPLIT


def _by_name(index: Index) -> dict[bytes, list[Item]]:
    found: dict[bytes, list[Item]] = {}
    for item in index.items:
        found.setdefault(item.name, []).append(item)
    return found


def _same(one: list[Item], other: list[Item]) -> bool:
    return [item.meaning for item in one] == [item.meaning for item in other]


def changed(base: Index, other: Index) -> dict[bytes, list[Item]]:
    """The other's entries for each name at which the two differ."""
    before, after = _by_name(base), _by_name(other)
    return {n: after.get(n, []) for n in before | after if not _same(before.get(n, []), after.get(n, []))}


def merge(base: Index, run: Index, host: Index) -> Index | None:
    """The host's index with the run's changes, or None if both changed one path in different ways."""
    before, merged, changes = _by_name(base), _by_name(host), changed(base, run)
    for name, items in changes.items():
        if _same(merged.get(name, []), items):
            continue
        if not _same(merged.get(name, []), before.get(name, [])):
            return None
        # The run's cached status is of its own copies. With none, git reads the file.
        merged[name] = [item._replace(status=bytes(24) + item.status[MODE] + bytes(12)) for item in items]
    names = sorted(name for name, items in merged.items() if items)
    leaves = {name.rstrip(b"/") for name in names if not merged[name][0].flags & 0x3000}
    for name in leaves:
        while name := name.rpartition(b"/")[0]:
            if name in leaves:  # a file on one side, and a folder on the other
                return None
    undone = run if run.extensions.get(RESOLVE_UNDO) != base.extensions.get(RESOLVE_UNDO) else host
    extensions = {label: body for label, body in undone.extensions.items() if label == RESOLVE_UNDO}
    if any(name.endswith(b"/") for name in names):
        extensions[SPARSE] = b""
    return host._replace(items=[item for name in names for item in merged[name]], extensions=extensions)
