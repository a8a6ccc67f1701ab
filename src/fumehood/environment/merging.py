"""Chooses which layers of a stack to merge, so that it stays short and no file is linked often."""

import os
from contextlib import suppress

from fumehood.environment import trees

MAX_STACK = 16  # the kernel allows 500 layers, but only 4,096 bytes of options, and looks a name up in each
RATIO = 2  # a layer joins a merge unless it has this many times the entries of those above it


def first_to_merge(folders: list[str]) -> int:
    """In a stack that is too long. Never the lowest: that is the image, which is large and shared."""
    start = MAX_STACK - 1
    entries = sum(measured(folder)[0] + 1 for folder in folders[start:])
    while start > 1 and (below := measured(folders[start - 1])[0]) < RATIO * entries:
        start, entries = start - 1, entries + below + 1
    return start


def known_merge(highest: str, ids: list[str]) -> str:
    """The ID that was last noted for these layers, if any. `highest` is the last one's folder."""
    known, *sources = _read(f"{os.path.dirname(highest)}/merged").split(" ")
    return known if sources == ids else ""


def note_merge(highest: str, ids: list[str], result: str) -> None:
    _write(f"{os.path.dirname(highest)}/merged", " ".join([result, *ids]))


def measured(files: str) -> tuple[int, int]:
    """A layer's entries and bytes, which are counted once. One that is gone has none."""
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
