"""The files in a stage's folder, as they are stored. Names need not be UTF-8, so they are stored as bytes."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec

from fumehood.workspace.files import durable
from fumehood.workspace.files.tree import Entry, Kind
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.originals import Detail, Original

T = TypeVar("T")
# All that a staged run changed; what a live run changed of the files that the host runs; a run taken back.
Purpose = Literal["staged", "held", "undo"]
StoredEntry = tuple[Kind, int, int, bytes | None, tuple[int, ...]]
Changes = list[tuple[bytes, StoredEntry | None, StoredEntry | None]]
StoredGitFiles = dict[bytes, dict[bytes, bytes]]


class Versioned(msgspec.Struct):
    version: int


class Header(Versioned):
    workspace: str = ""
    overlay: bool = False
    hidden: tuple[str, ...] = ()
    git_controls: tuple[bytes, ...] = ()
    policy: msgspec.Raw = msgspec.Raw()  # read last: only `apply` needs it
    purpose: Purpose = "staged"
    boot: str = ""  # the kernel's ID for the boot in which the run began
    began: int = 0  # by the disk's clock, in nanoseconds


class Manifest(NamedTuple):
    entries: dict[bytes, StoredEntry]
    copies: dict[bytes, tuple[int, ...]]


class Originals(msgspec.Struct):
    entries: dict[bytes, Original] = {}


class Details(msgspec.Struct):
    details: dict[bytes, Detail] = {}
    retimed: dict[bytes, tuple[int, int]] = {}


def encoded(table: Mapping[str, T]) -> dict[bytes, T]:
    return {os.fsencode(path): value for path, value in table.items()}


def decoded(table: Mapping[bytes, T]) -> dict[str, T]:
    return {os.fsdecode(path): value for path, value in table.items()}


def stored(entry: Entry) -> StoredEntry:
    kind, mode, size, target, identity = entry
    return kind, mode, size, None if target is None else os.fsencode(target), identity


def entry(row: StoredEntry) -> Entry:
    kind, mode, size, target, identity = row
    return Entry(kind, mode, size, None if target is None else os.fsdecode(target), identity)


def rows(changes: Sequence[Change]) -> Changes:
    return [(os.fsencode(path), old and stored(old), new and stored(new)) for path, old, new in changes]


def changes(listed: Changes) -> list[Change]:
    return [Change(os.fsdecode(path), old and entry(old), new and entry(new)) for path, old, new in listed]


def save(path: str, content: object) -> None:
    durable.write(path, msgspec.msgpack.encode(content))


def load(path: str, shape: type[T]) -> T:
    with open(path, "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=shape)


def load_if_there(path: str, shape: type[T]) -> T | None:
    """For the files that only some stages have."""
    try:
        return load(path, shape)
    except FileNotFoundError:
        return None
