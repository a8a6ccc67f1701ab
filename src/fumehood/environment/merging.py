"""Chooses which layers of a stack to merge, so that it stays short and no file is linked often."""

import os
from contextlib import suppress

from fumehood.environment import layers, trees

MAX_STACK = 16  # the kernel allows 500 layers, but only 4,096 bytes of options, and looks a name up in each
RATIO = 2  # a layer joins a merge unless it has this many times the entries of those above it


def shorten(state: str, ids: list[str], sync: bool) -> list[str]:
    if len(ids) <= MAX_STACK:
        return ids
    # The lowest is left alone: it is the image, which is large, and which other stacks share.
    start = MAX_STACK - 1
    entries = sum(measured(state, layer_id)[0] + 1 for layer_id in ids[start:])
    while start > 1 and (below := measured(state, ids[start - 1])[0]) < RATIO * entries:
        start, entries = start - 1, entries + below + 1
    return [*ids[:start], merged(state, ids[start:], sync)]


def merged(state: str, ids: list[str], sync: bool = False) -> str:
    """One layer in the place of several. Forks of one snapshot share it."""
    note, wanted = f"{layers.store(state)}/{ids[-1]}/merged", " ".join(ids)
    known, _, sources = _read(note).partition(" ")
    if sources == wanted and layers.is_id(known) and layers.exists(state, known):
        if sync:
            layers.flush(state)
        return known
    while len(ids) > 4 * MAX_STACK:  # each costs a descriptor
        ids = [merged(state, ids[: 4 * MAX_STACK]), *ids[4 * MAX_STACK :]]
    with layers.new(state) as draft:
        trees.run("merge", draft.path, *(layers.path(state, layer_id) for layer_id in ids))
        draft.commit(sync=sync)
    _write(note, f"{draft.id} {wanted}")
    return draft.id


def measured(state: str, layer_id: str) -> tuple[int, int]:
    """A layer's entries and bytes, which are counted once. One that is gone has none."""
    files = layers.path(state, layer_id)
    note = f"{os.path.dirname(files)}/size"
    with suppress(ValueError):
        entries, size = map(int, _read(note).split())
        return entries, size
    try:
        entries, size = trees.run("measure", files)
    except FileNotFoundError:
        return 0, 0
    _write(note, f"{entries} {size}")
    return entries, size


def _read(note: str) -> str:
    """A note only saves work. One that is missing or torn reads as empty."""
    with suppress(OSError, ValueError), open(note, encoding="ascii") as file:
        text, end, _ = file.read().partition("\n")
        return text if end else ""
    return ""


def _write(note: str, text: str) -> None:
    with suppress(OSError), open(note, "w", encoding="ascii") as file:
        file.write(f"{text}\n")
