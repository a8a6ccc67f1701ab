"""Reads a repository's ref files as they are, without parsing them. Equal bytes mean that nothing moved."""

import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from fumehood.workspace.files.versions import read, stamp, stamps_beneath

MAX_REFS = 100_000
MAX_REF = 256  # bytes that are kept of a loose ref; an object's ID has at most 64


class Branches(msgspec.Struct, array_like=True):
    packed: bytes = b""
    loose: dict[bytes, bytes] = {}  # by their names
    tips: list[str] = []  # instead of the files, where git had to be asked


def uses_reftable(common_dir: str) -> bool:
    return all(os.path.isfile(f"{common_dir}/{name}") for name in ("reftable/tables.list", "HEAD", "config"))


def read_branches(common_dir: str) -> Branches:
    packed = read(f"{common_dir}/packed-refs")
    loose = read_refs(stamps_beneath(f"{common_dir}/refs/heads", MAX_REFS), common_dir)
    return Branches(packed.content if packed else b"", loose)


def written_since(common_dir: str, since: int) -> dict[bytes, bytes]:
    """The HEADs, tags and other loose refs that were written since that time."""
    paths = [f"{common_dir}/HEAD", *stamps_beneath(f"{common_dir}/refs", MAX_REFS)]
    with suppress(OSError):
        paths += [f"{entry.path}/HEAD" for entry in os.scandir(f"{common_dir}/worktrees")]
    return read_refs((path for path in paths if (found := stamp(path)) and found[-1] >= since), common_dir)


def read_refs(paths: Iterable[str], top: str) -> dict[bytes, bytes]:
    """By their paths from `top`."""
    return {os.fsencode(p[len(top) + 1 :]): found.content[:MAX_REF] for p in paths if (found := read(p))}
