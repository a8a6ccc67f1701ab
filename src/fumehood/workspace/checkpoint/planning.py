"""From a run's record to what undo would do, or to the reason why it will not."""

import os
from collections.abc import Sequence

from fumehood.errors import ConflictError, FumehoodError
from fumehood.evidence.state import checkpoint_path
from fumehood.workspace.checkpoint import capture
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.git import reverse_git
from fumehood.workspace.checkpoint.record import Checkpoint
from fumehood.workspace.checkpoint.report import RunChanges
from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.checkpoint.snapshot import Snapshot, Tree
from fumehood.workspace.files.host import within
from fumehood.workspace.files.wording import first_few


def compare(blobs: Blobs, record: Checkpoint) -> RunChanges:
    """What the run changed, whatever has happened since."""
    return between(blobs, record, *_snapshots(blobs, record))


def between(blobs: Blobs, record: Checkpoint, before: Snapshot, after: Snapshot) -> RunChanges:
    return RunChanges(record, _reversal(blobs, record, before, after, after))


def plan_undo(blobs: Blobs, record: Checkpoint, named: Sequence[str]) -> tuple[RunChanges, Snapshot]:
    """What undo would do now, and the snapshot that it starts from."""
    before, after = _snapshots(blobs, record)
    now = capture.scan_again(blobs, record, before, after) if record.after else after
    report = RunChanges(record, _reversal(blobs, record, before, after, now, named))
    _refuse_unmatched(report)
    _refuse_conflicts(blobs.state, report)
    return report, now


def _snapshots(blobs: Blobs, record: Checkpoint) -> tuple[Snapshot, Snapshot]:
    """If the run's end was not recorded, the present stands in for it."""
    before = Snapshot.load(blobs, record.before)
    after = Snapshot.load(blobs, record.after) if record.after else capture.scan_again(blobs, record, before)
    return before, after


def _reversal(
    blobs: Blobs,
    record: Checkpoint,
    before: Snapshot,
    after: Snapshot,
    now: Snapshot,
    named: Sequence[str] = (),
) -> Reversal:
    later = Tree(blobs, after)
    reversal = Reversal(Tree(blobs, before), later, later if now is after else Tree(blobs, now), named)
    reversal.changed = record.without_hidden(reversal.changed)
    reversal.pending &= reversal.changed
    reverse_git(reversal, record.scope)
    reversal.finish()
    return reversal


def _refuse_unmatched(report: RunChanges) -> None:
    reversal = report.reversal
    known = {*reversal.changed, *reversal.refs, *reversal.kept, *reversal.conflicts}
    for name in reversal.named:
        if not any(within(path, name) for path in known):
            is_left_out = any(
                within(name, path) for path in reversal.before.left_out | reversal.after.left_out
            )
            problem = "is left out of the checkpoint" if is_left_out else "was not changed by the run"
            raise FumehoodError(
                f"nothing was undone: {report.name(name)} {problem}",
                f"`fumehood diff {report.record.id} --summary` lists what it changed",
            )


def _refuse_conflicts(state: str, report: RunChanges) -> None:
    record, reversal = report.record, report.reversal
    naming = f"`fumehood undo {record.id} PATH...`"
    if blocked := [report.name(path) for path in sorted(reversal.conflicts.intersection(reversal.kept))]:
        raise ConflictError(
            f"nothing was undone: {first_few(blocked)} could not be saved, and would be lost",
            "move that out of the way, and undo again",
        )
    if reversal.conflicts:
        names = first_few([report.name(path) for path in sorted(reversal.conflicts)])
        raise ConflictError(
            f"nothing was undone: the host has changed {names} since the run ended",
            f"name the other paths with {naming}, or first undo the later runs",
        )
    if record.after or reversal.named:
        return
    alive = os.stat(checkpoint_path(state, record.id)).st_mtime_ns
    now = {path: node for path in reversal.targets if (node := reversal.current(path))}
    if unsure := [report.name(path) for path in sorted(now) if now[path].ctime >= alive]:
        everything = " ".join(report.name(os.fsdecode(root)) for root in record.scope.roots)
        raise ConflictError(
            f"nothing was undone: {first_few(unsure)} may have changed after Fumehood was killed",
            f"read `fumehood diff {record.id}`, and name what to take back with {naming}; "
            f"for all of it, the paths are: {everything}",
        )
