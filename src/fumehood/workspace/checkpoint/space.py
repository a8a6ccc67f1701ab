"""Removes the content that no checkpoint uses, and the oldest checkpoints when there is too much."""

import os
from collections.abc import Iterable
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.evidence.reader import is_sandbox_running
from fumehood.evidence.state import checkpoint_path, remove, unswept_path
from fumehood.workspace.checkpoint import cache
from fumehood.workspace.checkpoint.blobs import SECTOR, Blobs, opened
from fumehood.workspace.checkpoint.record import Checkpoint, all_records
from fumehood.workspace.checkpoint.snapshot import Snapshot, load_listing
from fumehood.workspace.files.host import list_names

WAIT_SECONDS = 5  # for other scans to end; if they do not, the next run tries again
HEADROOM = 0.8  # of the limit, to shrink to, so that the next run need not shrink again
DAMAGED = (FileNotFoundError, ValueError)


def remove_unused(state: str) -> None:
    """After checkpoints have been pruned. Those of a newer format are left as they are."""
    with suppress(TimeoutError, FumehoodError), opened(state, alone_within=WAIT_SECONDS) as blobs:
        _collect(blobs, None)


def shrink(state: str, latest: Checkpoint) -> None:
    """Down to the limit of `latest`. That checkpoint stays, and so do those of running sandboxes."""
    with suppress(TimeoutError), opened(state, alone_within=WAIT_SECONDS) as blobs:
        _collect(blobs, latest)


def _collect(blobs: Blobs, latest: Checkpoint | None) -> None:
    remove(unswept_path(blobs.state))
    sizes, records = _sizes(blobs), all_records(blobs.state)
    pinned = {
        r.id for r in records if latest and (r.id == latest.id or is_sandbox_running(blobs.state, r.id))
    }
    used: set[str] = set()
    caches, total, full = set[str](), 0, False
    # A run that changed nothing has nothing to lose, so its checkpoint goes first.
    for record in sorted(records, key=lambda record: (record.id not in pinned, not record.changed)):
        name = cache.name_for(record.scope)
        listings = [] if name in caches else [c.listing for c in cache.load(blobs, name).folders.values()]
        more = set() if full else _reached(blobs, filter(None, (record.before, record.after)), listings, used)
        size = sum(sizes.get(digest, 0) for digest in more)
        if latest and record.id not in pinned and (full or (size and total + size > latest.limit * HEADROOM)):
            full = True
            remove(checkpoint_path(blobs.state, record.id))
        else:
            used |= more
            caches.add(name)
            total += size
    for name in set(list_names(f"{blobs.folder}/cache")) - caches:  # first, or one would name a removed blob
        remove(f"{blobs.folder}/cache/{name}")
    for digest in sizes.keys() - used:
        remove(blobs.path(digest))
    blobs.count(total=total)


def _reached(blobs: Blobs, snapshots: Iterable[str], listings: list[str], known: set[str]) -> set[str]:
    """The blobs that these need, besides the `known`. Any error but damage stops the sweep."""
    found = set(snapshots) - known
    for digest in found:
        with suppress(*DAMAGED):
            listings += Snapshot.load(blobs, digest).folders.values()
    for digest in set(listings) - known:
        found.add(digest)
        with suppress(*DAMAGED):
            found.update(node.digest for node in load_listing(blobs, digest).values() if node.digest)
    return found - known


def _sizes(blobs: Blobs) -> dict[str, int]:
    """Also removes what a killed process left half written."""
    sizes: dict[str, int] = {}
    for prefix in os.listdir(top := f"{blobs.folder}/blobs"):
        if prefix.startswith("new-"):
            remove(f"{top}/{prefix}")
            continue
        with os.scandir(f"{top}/{prefix}") as entries:
            sizes |= {prefix + entry.name: entry.stat().st_blocks * SECTOR for entry in entries}
    return sizes
