"""How a stage hands its changes on to the run that continues it.

The later stage is a copy. The earlier one stays whole, and only names its successor, until that is on disk.
So whenever a launch fails or the machine stops, one of the two has everything:

staged/OLD/next     the successor's ID, which counts only while that has a stage
staged/NEW/earlier  the runs before it, and what each changed
continued/OLD       the successor's ID, once the earlier stage has been removed
"""

import os
import time
from contextlib import suppress

import msgspec

from fumehood.errors import FumehoodError
from fumehood.evidence.state import checked_id, has_stage, log_path, remove, stage_path
from fumehood.workspace.files import durable
from fumehood.workspace.files.host import list_names, read_start

KEPT_S = 30 * 86400  # how long an ID says where its changes went, if its log has gone


class Author(msgspec.Struct):
    """The earlier runs that had one policy, and their share of the changes."""

    runs: list[str]
    policy: bytes
    paths: set[bytes]
    digests: set[str]  # of the files that they wrote, which a later run may have moved


class Lineage(msgspec.Struct):
    previous: str
    is_tainted: bool
    authors: list[Author]
    inherited: dict[bytes, bytes]  # the signature of each change when this run began


def name_successor(state: str, earlier: str, later: str) -> None:
    durable.write(f"{stage_path(state, earlier)}/next", later.encode())


def successor(state: str, sandbox_id: str) -> str:
    """The run that took over these changes, or ""."""
    pending = _id_in(f"{stage_path(state, sandbox_id)}/next")
    if pending and has_stage(state, pending):
        return pending
    return handed_to(state, sandbox_id)


def handed_to(state: str, sandbox_id: str) -> str:
    """The successor, if the changes can no longer come back."""
    return _id_in(f"{state}/continued/{checked_id(sandbox_id)}")


def refuse_if_continued(state: str, sandbox_id: str) -> None:
    chain = [sandbox_id]
    while (later := successor(state, chain[-1])) and later not in chain:
        chain.append(later)
    if chain[1:]:
        raise FumehoodError(
            f"the changes of {sandbox_id} went to {chain[-1]}, which continued it", f"use {chain[-1]} instead"
        )


def record_handover(state: str, earlier: str, later: str) -> None:
    """From here on the earlier stage is never used, whether or not its removal is cut short."""
    os.makedirs(folder := f"{state}/continued", 0o700, exist_ok=True)
    durable.write(f"{folder}/{checked_id(earlier)}", later.encode())
    for name in list_names(folder):
        with suppress(OSError, FumehoodError):
            is_old = time.time() - os.lstat(f"{folder}/{name}").st_mtime > KEPT_S
            if is_old and not os.path.exists(log_path(state, name)) and not has_stage(state, name):
                remove(f"{folder}/{name}")


def _id_in(path: str) -> str:
    name = read_start(path, 64).decode(errors="replace")
    return name and checked_id(name)
