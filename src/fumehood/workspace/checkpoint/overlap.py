"""Finds the changes in a run's record that another run may have made, as both could write at the time.

Snapshots tell when a path changed, and not who changed it. So such a change is never called either run's.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime

from fumehood.evidence import summary
from fumehood.evidence.reader import is_running, is_sandbox_running, stored_logs
from fumehood.evidence.state import checkpoint_path, log_path
from fumehood.workspace.checkpoint import git
from fumehood.workspace.checkpoint import record as records
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.git_queries import same_index
from fumehood.workspace.checkpoint.record import Checkpoint
from fumehood.workspace.checkpoint.snapshot import Snapshot, Tree, changed_paths, is_folder
from fumehood.workspace.files import TICK_NS
from fumehood.workspace.files.host import lineage, within, within_any

NEVER = 1 << 63  # the end of a run that goes on


class Overlap:
    """A repository counts as one path, since its refs, index and HEAD only make sense together."""

    def __init__(self, blobs: Blobs, record: Checkpoint, before: Tree, after: Tree) -> None:
        self.blobs, self.record, self.before, self.after = blobs, record, before, after
        self.repositories = git.repositories(before, after)
        self.shared: dict[str, list[str]] = {}  # the other runs, by absolute path
        if record.undoes:  # its record has only what it did itself
            return
        # If its end is not known, the present stands in for it, and later runs are in its record too.
        self.ended = _last_alive(blobs.state, record) if record.after else NEVER
        known = records.all_records(blobs.state)
        for other in known:
            if other.id != record.id and self._overlaps(other):
                self._add(other.id, self._changed_beside(other))
        for id, workspace, began in self._unrecorded_writers({one.id for one in known}):
            self._add(id, self._changed_since(began, workspace))

    def unit(self, path: str) -> str:
        """The repository that the path is in, or else the path."""
        return git.repository_of(path, self.repositories) or path

    def others(self, path: str) -> list[str]:
        return self.shared.get(self.unit(path), [])

    def is_work(self, path: str) -> bool:
        """Undo removes none of git's objects, and its housekeeping is nobody's work."""
        if (folder := self.unit(path)) == path:
            return True
        name, nodes = git.local_name(path, folder), (self.before.nodes.get(path), self.after.nodes.get(path))
        is_routine = git.OBJECTS.fullmatch(name) or git.HOUSEKEEPING.fullmatch(name)
        return not (is_routine or any(map(is_folder, nodes)))

    def _add(self, id: str, paths: Iterable[str]) -> None:
        for unit in {self.unit(path) for path in paths if self.is_work(path)}:
            self.shared.setdefault(unit, []).append(id)

    def _overlaps(self, other: Checkpoint) -> bool:
        ours, theirs = self.record.scope, other.scope
        # Undo already tells the worktrees of one repository apart, by what git says is whose.
        if ours.top != theirs.top and set(ours.git_folders[-1:]) & set(theirs.git_folders[-1:]):
            return False
        places = [os.fsdecode(path) for path in (*theirs.roots, *theirs.uncovered)]
        return (
            any(_meet(os.fsdecode(root), place) for root in ours.roots for place in places)
            and other.started <= self.ended
            and _last_alive(self.blobs.state, other) >= self.record.started
        )

    def _changed_beside(self, other: Checkpoint) -> Iterator[str]:
        """What changed from the later start to the earlier end."""
        blobs, roots = self.blobs, [os.fsdecode(path) for path in other.scope.roots]
        first, last = self.before, self.after
        if other.started > self.record.started or other.undoes:
            first = Tree(blobs, Snapshot.load(blobs, other.before))
        if other.after and _last_alive(blobs.state, other) < self.ended:
            last = Tree(blobs, Snapshot.load(blobs, other.after))
        skipped = [os.fsdecode(path) for path in other.scope.skipped]
        for path in changed_paths(first, last):
            if within_any(path, roots) and not within_any(path, skipped) and self._differs(path, first, last):
                yield path
        for place in map(os.fsdecode, other.scope.uncovered):  # a `write` grant, of which it has no snapshot
            yield from self._changed_since(other.started, place)

    def _changed_since(self, began: int, place: str) -> Iterator[str]:
        """For a writer with no snapshots. A file in a folder that was moved keeps its time."""
        changed = changed_paths(self.before, self.after)
        nodes = ((path, self.after.nodes.get(path)) for path in changed if within(path, place))
        late = {path for path, node in nodes if not node or node.ctime >= began - TICK_NS}
        for path in changed:
            if not late.isdisjoint(lineage(path)) and self._differs(path, self.before, self.after):
                yield path

    def _differs(self, path: str, one: Tree, other: Tree) -> bool:
        folder = self.unit(path)
        is_index = folder != path and git.local_name(path, folder) == "index"
        return not (is_index and same_index(self.record.scope, path, one, other))

    def _unrecorded_writers(self, recorded: set[str]) -> Iterator[tuple[str, str, int]]:
        """The ID, workspace and start of each apply, and of each run that has no checkpoint."""
        state, roots = self.blobs.state, [os.fsdecode(path) for path in self.record.scope.roots]
        for id, found in stored_logs(state).items():
            if id in recorded:
                continue
            with suppress(FileNotFoundError), open(log_path(state, id), "rb") as log:
                if found.st_mtime_ns < self.record.started and not is_running(log):
                    continue
                row = summary.glance(log)
                mode, workspace = row.get("mode"), str(row.get("workspace"))
                writes = mode == "workspace-write" or (mode == "apply" and row["reason"] == "applied")
                if not (writes and any(_meet(root, workspace) for root in roots)):
                    continue
                if (began := int(datetime.fromisoformat(row["started"]).timestamp() * 1e9)) <= self.ended:
                    yield id, workspace, began


def _meet(one: str, other: str) -> bool:
    return within(one, other) or within(other, one)


def _last_alive(state: str, record: Checkpoint) -> int:
    if not record.after and is_sandbox_running(state, record.id):
        return NEVER
    try:
        return max(os.stat(checkpoint_path(state, record.id)).st_mtime_ns, record.started)
    except FileNotFoundError:  # pruned just now
        return NEVER
