"""Reads logs that may be running, huge or damaged. Nothing here vouches for a log: verify.py does."""

import fcntl
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from fumehood.evidence.audit import MAX_LINE, SCHEMA
from fumehood.evidence.state import log_path
from fumehood.model import Event

MAX_DEPTH = 64  # events nest a few levels; whoever prints them recurses
CONTAINERS = (dict, list)


def parse(line: bytes) -> Event | None:
    """None for anything but a whole event."""
    if len(line) > MAX_LINE or not line.endswith(b"\n"):
        return None
    try:
        event = msgspec.json.decode(line, type=Event)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    if line.count(b"[") + line.count(b"{") > MAX_DEPTH and _too_deep(event):
        return None
    return event if isinstance(event.get("type"), str) and isinstance(event.get("time"), str) else None


def is_newer(event: Event | None) -> bool:
    """Whether a later release wrote it, so that its fields may mean something else."""
    schema = event and event.get("schema")
    return type(schema) is int and schema > SCHEMA


def _too_deep(event: Event) -> bool:
    level: list[Any] = [event]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in nested for child in items if isinstance(child, CONTAINERS)]
        if not level:
            return False
    return True


def lines(file: BinaryIO) -> Iterator[bytes]:
    """From the file's position on. An overlong line comes in pieces, which do not parse."""
    return iter(lambda: file.readline(MAX_LINE + 1), b"")


def first_event(file: BinaryIO) -> Event | None:
    file.seek(0)
    return parse(next(lines(file), b""))


def lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Last line first, reading no further than the caller goes. Stops at an overlong line."""
    position, pending = file.seek(0, os.SEEK_END), b""
    while position and len(pending) <= MAX_LINE:
        step = min(position, max(8192, len(pending)))
        position = file.seek(position - step)
        pending = file.read(step) + pending
        end = len(pending)
        while start := pending.rfind(b"\n", 0, end - 1) + 1:
            yield pending[start:end]
            end = start
        pending = pending[:end]
    if pending and not position:
        yield pending


def is_running(file: BinaryIO) -> bool:
    """Whether a supervisor holds the log. Not for an empty one, whose writer may be about to lock it."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def is_sandbox_running(state: str, sandbox_id: str) -> bool:
    try:
        with open(log_path(state, sandbox_id), "rb") as log:
            return is_running(log)
    except FileNotFoundError:
        return False


def stored_ids(state: str) -> list[str]:
    try:
        names = os.listdir(f"{state}/logs")
    except FileNotFoundError:
        return []
    stems = (name[:-6] for name in names if name.endswith(".jsonl") and name.startswith("sb_"))
    return [stem for stem in stems if stem.isascii() and stem.isidentifier()]


def stored_logs(state: str) -> dict[str, os.stat_result]:
    """By sandbox ID, the most recently written first."""
    found = {}
    for sandbox_id in stored_ids(state):
        try:
            found[sandbox_id] = os.stat(f"{state}/logs/{sandbox_id}.jsonl")
        except OSError:
            continue  # just removed
    return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime_ns))
