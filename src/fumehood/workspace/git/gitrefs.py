"""Reads and merges git's refs and reflogs. No I/O. What a workload malformed raises ValueError."""

import os
import re
from collections import Counter
from collections.abc import Mapping

MAX_NAME = 1024  # bytes
OID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
# As `git check-ref-format` has it. A name becomes a path, so this is what keeps it under refs/.
BAD_NAME = re.compile(r"[\x00-\x20\x7f~^:?*[\\]|\.\.|@\{|/\.|//|\.lock(/|\Z)|[/.]\Z|[^/]{251}")
RefTable = dict[str, bytes]  # an object's ID, or `ref: ` and another name


def parse(files: Mapping[str, bytes]) -> RefTable:
    """`files` are packed-refs and those under refs/, by their paths in the git folder."""
    found = {}
    for line in files.get("packed-refs", b"").split(b"\n"):
        if line and not line.startswith((b"#", b"^")):
            value, _, name = line.partition(b" ")
            found[os.fsdecode(name)] = value
    return found | {name: content.strip() for name, content in files.items() if name.startswith("refs/")}


def changed(base: RefTable, run: RefTable) -> dict[str, bytes | None]:
    """None for a ref that was deleted."""
    found = {name: run.get(name) for name in base | run if base.get(name) != run.get(name)}
    for name, value in found.items():
        if not name.startswith("refs/") or BAD_NAME.search(name) or len(os.fsencode(name)) > MAX_NAME:
            raise ValueError("a ref has a name that git refuses")
        if value is not None and not re.fullmatch(OID + rb"|ref: refs/[^\0- ]+", value):
            raise ValueError("a ref has a value that git refuses")
    return found


def without(packed: bytes, names: set[str]) -> bytes:
    """packed-refs less these refs, and less the lines that say what they peel to."""
    kept, dropping = [], False
    for line in packed.removesuffix(b"\n").split(b"\n"):
        if not line.startswith(b"^"):
            dropping = os.fsdecode(line.partition(b" ")[2]) in names
        if line and not dropping:
            kept.append(line + b"\n")
    return b"".join(kept)


def _lines(reflog: bytes) -> list[bytes]:
    return [line for line in reflog.split(b"\n") if line]


def _event(line: bytes) -> bytes:
    """A line without the old value, which git rewrites when the line before it is dropped."""
    return line.partition(b" ")[2]


def _beyond(lines: list[bytes], known: Counter[bytes]) -> list[bytes]:
    found, left = [], known.copy()
    for line in lines:
        left[_event(line)] -= 1
        if left[_event(line)] < 0:
            found.append(line)
    return found


def merge_reflog(base: bytes, run: bytes, host: bytes) -> tuple[bytes, list[bytes]]:
    """The host's lines, less those that the run dropped, then the run's own. Also the objects in those."""
    before, ours, theirs = (Counter(map(_event, _lines(reflog))) for reflog in (base, run, host))
    added = _beyond(_lines(run), before | theirs)
    lines = _lines(run) if host == base else _beyond(_lines(host), (before - ours) & theirs) + added
    named = [oid for line in added for oid in line.split(b" ")[:2] if re.fullmatch(OID, oid)]
    return b"".join(line + b"\n" for line in lines), [oid for oid in named if oid.strip(b"0")]
