"""Uploads and downloads for a sandbox on a node. A tree passes through the node, and is not stored there."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import msgspec

from fumehood.api.file_records import Skipped
from fumehood.api.handle import Handle
from fumehood.api.parameters import MAX_OFFSET
from fumehood.api.transfer import copying
from fumehood.api.transfer.call import Call
from fumehood.api.transfer.tally import Tally
from fumehood.fleet.pipes import Pipe, PipeStream
from fumehood.ipc.plan import Plan
from fumehood.ipc.trees.entries import END, MAX_SKIPPED, Entry, Stream


class View(NamedTuple):
    """The node's plan holds here too, since the two machines may be one, or share folders."""

    plan: Plan
    state: str


class Written(msgspec.Struct):
    entries: int
    size: int
    skipped: list[tuple[bytes, str]]  # each path, which need not be UTF-8, and reason
    skipped_count: int
    is_denied: bool


# The fleet's side.


def send(opening: AbstractContextManager[Pipe], tally: Tally, entries: Iterable[Entry]) -> None:
    with opening as pipe:
        stream = PipeStream(pipe)
        for entry in entries:
            tally.skip(entry) if entry.code else stream.send(entry)
        stream.send(Entry(END))
        written: Written = pipe.finish(Written)
    tally.entries, tally.size = written.entries, written.size
    skipped = [Skipped(os.fsdecode(path), reason) for path, reason in written.skipped]
    tally.skipped = (tally.skipped + skipped)[:MAX_SKIPPED]
    tally.skipped_count += written.skipped_count
    tally.is_denied |= written.is_denied


@contextmanager
def fetch(opening: AbstractContextManager[Pipe]) -> Iterator[Iterator[Entry]]:
    """The entries are checked as those from a sandbox here are."""
    with opening as pipe:
        yield Call(PipeStream(pipe), has_content=True).tree()
        pipe.finish(None)


# The node's side. The fleet's side holds the limits.


def write(handle: Handle, target: str, sock: socket.socket) -> Written:
    stream, tally = Stream(sock), Tally(target, MAX_OFFSET, MAX_OFFSET)
    with stream.reader:
        copying.send_tree(handle, Call(stream, has_content=True).tree(), target, tally)
    skipped = [(os.fsencode(one.path), one.reason) for one in tally.skipped]
    return Written(tally.entries, tally.size, skipped, tally.skipped_count, tally.is_denied)


def read(handle: Handle, source: str, sock: socket.socket) -> None:
    stream = Stream(sock)
    with stream.reader, copying.fetch_tree(handle, source, follow=True) as entries:
        for entry in entries:
            stream.send(entry)
    stream.send(Entry(END))
