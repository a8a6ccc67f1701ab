"""What create commands left in the workspace. Once that is undone, discarded or cleaned, they run again.

A trace is a path, with its time of modification from before the commands. It holds while that differs.
"""

import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import is_folder

ABSENT = -1
MAX_TRACES = 64  # the shallowest
MAX_FOLDERS = 2000  # searched for new names, the shallowest first
PASSING = (".git", "__pycache__", ".cache", ".pytest_cache", ".mypy_cache", ".ruff_cache")
Listing = dict[str, set[str]]


def listing(top: str) -> Listing:
    """The names in the workspace's upper folders."""
    found: Listing = {}
    todo = deque([""])
    while todo and len(found) < MAX_FOLDERS:
        entries = names_in(top, folder := todo.popleft())
        found[folder] = set(entries)
        todo += [os.path.join(folder, name) for name in entries if entries[name] and name not in PASSING]
    return found


def names_in(top: str, folder: str) -> dict[str, bool]:
    """Whether each is a folder."""
    with suppress(OSError), nofollow.folder(top, folder) as at, nofollow.reopened(at) as fd:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(fd)}
    return {}


def made_since(top: str, before: Listing, earlier: Iterable[bytes]) -> tuple[bytes, ...]:
    new = (
        os.path.join(at, name) for at, names in before.items() for name in names_in(top, at).keys() - names
    )
    paths = {*new, *(os.fsdecode(trace).partition(" ")[2] for trace in earlier)}
    return encoded((path, ABSENT) for path in paths)


def staged(top: str, state: str, sandbox_id: str) -> tuple[bytes, ...]:
    """They hold once the stage is applied."""
    from fumehood.workspace.staging.stage import Stage

    changes = Stage.open(state, sandbox_id, lock=False).changes()
    new = {change.path for change in changes if not change.old}
    paths = (one.path for one in changes if os.path.dirname(one.path) not in new and not is_folder(one.old))
    return encoded((path, modified(top, path)) for path in paths)


def encoded(traces: Iterable[tuple[str, int]]) -> tuple[bytes, ...]:
    lasting = [
        (path.count("/"), path, time) for path, time in traces if {*path.split("/")}.isdisjoint(PASSING)
    ]
    return tuple(os.fsencode(f"{time} {path}") for _, path, time in sorted(lasting)[:MAX_TRACES])


def missing(top: str, traces: Iterable[bytes]) -> str | None:
    """The first path whose trace does not hold."""
    pairs = (os.fsdecode(trace).partition(" ")[::2] for trace in traces)
    return next((path for time, path in pairs if str(modified(top, path)) == time), None)


def modified(top: str, path: str) -> int:
    with suppress(OSError):
        if found := nofollow.look(top, path):
            return found[0].st_mtime_ns
    return ABSENT
