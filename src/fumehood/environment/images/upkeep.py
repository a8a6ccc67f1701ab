"""Listing, removing and pruning images, and all else that holds layers."""

import os
import re
import time
from contextlib import suppress
from typing import TypedDict

from fumehood.environment import layers
from fumehood.environment.images import locks, records, references
from fumehood.environment.images.records import Record
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence import state as files

UNUSED_SECONDS = 30 * 86400  # after which `prune` removes an image or a set-up step


class StoredImage(TypedDict):
    name: str
    digest: str
    platform: str
    size: int  # bytes on the disk
    pulled: str
    used: str


def describe(state: str, record: Record) -> StoredImage:
    return {
        "name": record.name,
        "digest": record.digest,
        "platform": record.platform,
        "size": layers.size(state, record.layers),
        "pulled": record.pulled,
        "used": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_last_use(state, record))),
    }


def listed(state: str) -> list[StoredImage]:
    return [describe(state, record) for record in records.listed(state) if records.is_whole(state, record)]


def other_size(state: str) -> int:
    """The bytes in the layers that belong to no listed image."""
    named = {layer for record in records.listed(state) for layer in record.layers}
    total = 0
    for layer in set(layers.listed(state)) - named:
        with suppress(FumehoodError):  # it has just been collected
            total += layers.size(state, layer)
    return total


def remove(state: str, reference: str) -> list[StoredImage]:
    """By name; or by the start of its digest, under all its names. A running sandbox keeps its files."""
    from fumehood.environment.steps import cache as steps

    chosen = _matching(records.listed(state), reference)
    removed = [describe(state, record) for record in chosen]
    for record in chosen:
        with locks.locked(state, f"name {record.name}", time.sleep):
            records.remove(state, record.name)
    for digest in {record.digest for record in chosen} - {record.digest for record in records.listed(state)}:
        steps.forget_image(state, digest)
    layers.collect(state)
    return removed


def _matching(known: list[Record], reference: str) -> list[Record]:
    if named := [record for record in known if record.name == reference]:
        return named
    start = re.fullmatch(r"(?:sha256:)?([0-9a-f]{6,64})", reference)
    with suppress(*[FumehoodError] if start else []):
        source = references.parse(reference)
        if named := [
            record for record in known if record.name == str(source) or records.is_pinned(record, source)
        ]:
            return named
    found = [record for record in known if start and record.digest.startswith(f"sha256:{start[1]}")]
    if len({record.digest for record in found}) > 1:
        raise SetupError(f"{reference} is the start of several digests", "give more of it")
    if not found:
        is_short = re.fullmatch(r"(?:sha256:)?[0-9a-f]{1,5}", reference)
        remedy = "give at least 6 digits of a digest; " * bool(is_short) + "see `fumehood image ls`"
        raise SetupError(f"no image {reference!a} is stored", remedy)
    return found


def prune(state: str, older_than: float | None) -> list[str]:
    """Removes what has not been used for so many seconds, and leftovers. Returns the images' names."""
    since = time.time() - (UNUSED_SECONDS if older_than is None else older_than)
    removed = []
    for record in records.listed(state):
        with locks.if_free(state, f"name {record.name}") as is_free:
            if is_free and (_last_use(state, record) <= since or not records.is_whole(state, record)):
                records.remove(state, record.name)
                removed.append(record.name)
    try:
        _remove_leftovers(state)
        _prune_other_owners(state, since)
    finally:
        layers.collect(state)
    return removed


def _prune_other_owners(state: str, since: float) -> None:
    from fumehood.environment import shipping
    from fumehood.environment.snapshots import records as snapshots
    from fumehood.environment.steps import cache as steps
    from fumehood.ipc import roots

    steps.prune(state, since)
    roots.sweep(files.roots_folder(state))
    shipping.prune(state, since)
    snapshots.prune(state)


def _remove_leftovers(state: str) -> None:
    """Of pulls that were killed: their downloads, and a layer that was kept but never recorded."""
    for name in layers.names_in(records.downloads(state)):
        locks.remove_download(state, name.removesuffix(".part"))
    for owner, kept in layers.owners(state).items():
        if owner.startswith(records.OWNER):
            name = owner.removeprefix(records.OWNER)
            with locks.if_free(state, f"name {name}") as is_free:
                if not is_free:
                    continue
                files.remove(f"{(path := records.path(state, name))}.part")
                if not (record := records.read(path)):
                    records.remove(state, name)
                elif set(kept) != set(record.layers) and records.is_whole(state, record):
                    layers.keep(state, owner, record.layers)


def _last_use(state: str, record: Record) -> float:
    try:
        return os.stat(records.path(state, record.name)).st_mtime
    except FileNotFoundError:
        return 0
