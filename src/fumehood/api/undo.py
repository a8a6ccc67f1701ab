"""Runs that wrote to the workspace: reading what they changed, and taking it back."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from fumehood.api import naming, staged
from fumehood.api.logs import Logs
from fumehood.api.naming import is_near
from fumehood.api.parameters import Path, encode
from fumehood.api.staged import OnNote, Take
from fumehood.errors import ConflictError, FumehoodError, PolicyError
from fumehood.evidence.reader import is_sandbox_running
from fumehood.evidence.retention import remove_checkpoint
from fumehood.evidence.session_log import SessionLog
from fumehood.evidence.state import has_stage
from fumehood.evidence.summary import Summary
from fumehood.model import new_id
from fumehood.policy import Policy
from fumehood.workspace.applying.diff import printable
from fumehood.workspace.applying.recovery import recover_workspace
from fumehood.workspace.checkpoint import capture, restore, summary
from fumehood.workspace.checkpoint import record as records
from fumehood.workspace.checkpoint.blobs import Blobs, opened
from fumehood.workspace.checkpoint.planning import Shared, compare, plan_undo
from fumehood.workspace.checkpoint.record import Checkpoint
from fumehood.workspace.checkpoint.report import RunChanges
from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.checkpoint.snapshot import Snapshot
from fumehood.workspace.files.host import list_names, within, within_any
from fumehood.workspace.staging import JOURNAL, lineage
from fumehood.workspace.staging.selection import locate
from fumehood.workspace.staging.stage import Stage, require_ended

Confirm = Callable[[dict[str, Any]], object]  # gets what undo will do, and says whether to go on
RETRIES = 3
BY_HAND = "change those files back yourself, for example with `git restore`"
UNKNOWN_END = "the run's end was not recorded, as Fumehood was killed, so this may include later changes"


def diff(
    state: str,
    id: str,
    take: Take | None = None,
    *,
    ignored: bool = False,
    on_note: OnNote | None = None,
    here: str | None = None,
) -> dict[str, Any]:
    """What the run changed, and what it has waiting for `apply`. With `take`, the patch goes there.

    `last` prefers the runs of the project at `here`.
    """
    with staged.reporting(f"the checkpoint of {id}", (OSError, ValueError)):
        if named := naming.to_read(state, id):
            _tell(on_note, naming.notes_on(state, id, named, with_undo=False))
            id = named
        if id == "last":
            if not (_lookup(state, id, here) or staged.prefer_near(state, id, here) != id):
                here = None
            id = _latest_for_diff(state, here)
        if (record := _lookup(state, id, here)) and is_sandbox_running(state, record.id):
            return _diff_so_far(state, record, take, ignored)
        if not (found := _find(state, id, on_note, here)):
            return staged.diff(state, id, take, ignored=ignored, on_note=on_note)
        record, notes = found
        with opened(state) as blobs:
            report = compare(blobs, record)
            result = _changes(report, ignored, [UNKNOWN_END] * (not record.after))
            result["notes"] = notes
            lines = [_how_to_undo(record.id, result["changes"])] * bool(result["changes"])
            lines += _earlier_change(state, record) if id == "last" and not result["changes"] else ()
            held = None
            if has_stage(state, record.id):
                held = staged.diff(state, record.id, ignored=ignored, on_note=on_note)
            return _with_patch(result, report, lines, held, take)


def _tell(on_note: OnNote | None, notes: list[str]) -> None:
    if on_note:
        for note in notes:
            on_note(note)


def _how_to_undo(id: str, rows: list[dict[str, Any]]) -> str:
    if not any(row["shared_with"] for row in rows):
        return f"`fumehood undo {id}` takes this back"
    return f"`fumehood undo {id} --shared keep` takes back what is its own, and `--shared undo` all of this"


def _diff_so_far(state: str, record: Checkpoint, take: Take | None, ignored: bool) -> dict[str, Any]:
    from fumehood.api import running
    from fumehood.workspace.checkpoint.live import changes_so_far

    with running.waiting(state, record.id, record.workspace) as (stage, _):
        held = staged.describe(stage, None, ignored) if stage else None
    with changes_so_far(state, record, running.git_access(state, record.id)) as report:
        result = _changes(report, ignored, []) | {"running": True}
        return _with_patch(result, report, [running.SO_FAR], held, take)


def _changes(report: RunChanges, ignored: bool, caveats: list[str]) -> dict[str, Any]:
    record = report.record
    rows, refs, left_out = report.changes(not ignored), report.ref_changes(), report.left_out()
    lines = [*summary.lines_by_author(rows, refs, summary.AS_DONE), *summary.left_out_lines(left_out)]
    lines += caveats
    lines.append(f"{summary.totals(rows, summary.AS_DONE, left_out)} in {record.workspace}")
    result: dict[str, Any] = {"schema": 1, "id": record.id, "workspace": record.workspace, "running": False}
    result |= {"notes": [], "refs": refs, "left_out": left_out, "hash": None, "conflicts": []}
    result["changes"] = [row | {"held": False} for row in rows]
    return result | {"summary": "\n".join(map(printable, lines))}


def _with_patch(
    result: dict[str, Any],
    report: RunChanges,
    more: list[str],
    held: dict[str, Any] | None,
    take: Take | None,
) -> dict[str, Any]:
    """Adds `more` lines to the summary, and then the changes that are `held` for review."""
    patch = report.patch(list(result["changes"]))
    result["summary"] = "\n".join([result["summary"], *map(printable, more)])
    if held:
        patch = itertools.chain(patch, [held["patch"]])
        result |= {"hash": held["hash"], "conflicts": held["conflicts"]}
        result["changes"] += [row | {"held": True, "shared_with": []} for row in held["changes"]]
        result["summary"] += (
            f"\n\nheld back, and waiting for `fumehood apply {result['id']}`:\n{held['summary']}"
        )
    if take is None:
        return result | {"patch": b"".join(patch)}
    take(patch)
    return result


def undo(
    state: str,
    id: str,
    paths: Path | Sequence[Path] = (),
    confirm: Confirm | None = None,
    *,
    shared: Shared = None,
    on_note: OnNote | None = None,
    here: str | None = None,
) -> dict[str, Any]:
    """Takes back the run's changes, or those at `paths`, or raises and changes nothing.

    Without `paths`, its changes that wait for review are discarded too.
    With `here`, `last` is only ever a run of the project there.
    """
    if shared not in (None, "keep", "undo"):
        raise PolicyError(f"shared cannot be {shared!r}", 'pass "keep" or "undo"')
    given, id = id, naming.to_change(state, id, here)
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Sequence):
        paths = [paths]
    with staged.reporting(f"the checkpoint of {id}", (OSError, ValueError)):
        if not (found := _find(state, id, on_note, here)):
            _tell(on_note, naming.notes_on(state, given, id, with_undo=True))
            _explain_absence(state, id, here)
        record, notes = found
        if id == "last":
            _refuse_after_apply(state, record)
        if not os.path.isdir(record.workspace) or os.path.realpath(record.workspace) != record.workspace:
            raise FumehoodError(
                f"the workspace {record.workspace} is gone", "move it back, or make an empty folder there"
            )
        named = [_absolute(record, path) for path in paths]
        with opened(state) as blobs:
            report, now = plan_undo(blobs, record, named, shared)
            held = [] if named else _held_paths(state, record.id)
            result = _described(state, report, held, is_last=id == "last") | {"notes": notes}
            if not (result["changes"] or held):
                notes += (earlier := naming.notes_on(state, given, id, with_undo=True))
                _tell(on_note, earlier)
                return result
            if confirm is not None and not confirm(result):
                return result | {"status": "declined"}
            result["status"] = "undone"
            if result["changes"]:
                result |= _put_back_as_shown(blobs, report, now, shared)
        if held:
            try:
                result["moved_to"] = staged.discard(state, record.id)["moved_to"]
            except FumehoodError as error:  # the files are back, so this is no failure of the undo
                notes.append(f"The changes that wait for review were not discarded: {error.message}")
                if on_note:
                    on_note(notes[-1])
        if result["undo_id"]:
            capture.keep_within_limit(state, replace(record, id=result["undo_id"]))
        return result


def _held_paths(state: str, id: str) -> list[str]:
    """The files that the host runs, whose changes by this run wait for review."""
    with suppress(FumehoodError):
        if has_stage(state, id) and (stage := Stage.open(state, id, lock=False)).purpose == "held":
            return staged.held_paths(stage)
    return []


def _earlier_change(state: str, last: Checkpoint) -> list[str]:
    """A user who looks at the damage in a sandbox makes that look the `last` run."""
    if last.changed:
        return []
    near = [one for one in records.all_records(state) if is_near(one.workspace, last.workspace)]
    found = next((one for one in near if one.changed), None)
    if found is None or found.undoes:
        return []
    return [f"the latest run that changed files is {found.id}: see `fumehood diff {found.id}`"]


def _described(state: str, report: RunChanges, held: list[str], is_last: bool) -> dict[str, Any]:
    record, rows, refs = report.record, report.undoings(), report.ref_undoings()
    kept, left_out = report.kept(), report.left_out()
    lines = [*summary.lines_by_author(rows, refs, summary.AS_UNDO)]
    lines += [f"{'keep':<9}{row['path']}  ({row['reason']})" for row in kept]
    lines += [f"{'discard':<9}the change to {path} that waits for review" for path in held]
    lines += [*summary.left_out_lines(left_out), *[UNKNOWN_END] * (not record.after)]
    if has_stage(state, record.id) and not held:
        lines.append(f"the changes that were held back still wait: `fumehood discard {record.id}` drops them")
    if any(row["labels"]["staged"] == record.id for row in _applies(state)):
        lines.append("what `fumehood apply` put in place stays: undo does not take back an apply")
    if rows or summary.lost_rows(left_out):
        lines.append(f"{summary.totals(rows, summary.AS_UNDO, left_out)} in {record.workspace}")
    elif is_last and not held:
        lines += _earlier_change(state, record)
    return {
        "schema": 1,
        "status": "unchanged",
        "id": record.id,
        "undo_id": None,
        "workspace": record.workspace,
        "changes": rows,
        "refs": refs,
        "kept": kept,
        "held": held,
        "moved_to": None,
        "left_out": left_out,
        "lost": _lost(report, left_out),
        "summary": "\n".join(map(printable, lines)),
        "audit_log": None,
    }


def _lost(report: RunChanges, left_out: list[dict[str, Any]]) -> list[str]:
    """What the run is known to have changed or deleted, of the paths to take back, that was not saved."""
    named, paths = report.reversal.named, [row["path"] for row in summary.lost_rows(left_out)]
    places = {path: os.path.normpath(os.path.join(report.record.workspace, path)) for path in paths}
    return [path for path in paths if not named or within_any(places[path], named)]


def _put_back_as_shown(blobs: Blobs, shown: RunChanges, now: Snapshot, shared: Shared) -> dict[str, Any]:
    """An editor's `git status` can rewrite the index at any moment, so an unchanged plan is tried again."""
    report, record = shown, shown.record
    for _ in range(RETRIES if record.after else 0):
        try:
            return _put_back(blobs, record, report.reversal, now)
        except ConflictError:
            report, now = plan_undo(blobs, record, shown.reversal.named, shared)
            if not report.reversal.targets or report.effect() != shown.effect():
                raise
    return _put_back(blobs, record, report.reversal, now)


def _put_back(blobs: Blobs, record: Checkpoint, reversal: Reversal, now: Snapshot) -> dict[str, Any]:
    """The undo gets a log and a checkpoint of its own. That is saved first, so no kill can lose it."""
    state, undo_id, outcome = blobs.state, new_id("sb"), "failed"
    snapshots = now.save(blobs), now.edited(blobs, reversal.targets).save(blobs)
    own = Checkpoint(
        undo_id, record.scope, time.time_ns(), record.limit, record.keep, *snapshots, True, record.id
    )
    digest, labels = Policy().digest(), {"undoes": record.id}
    log = SessionLog(
        state, undo_id, digest, keep=record.keep, workspace=record.workspace, mode="undo", labels=labels
    )
    try:
        log.append("undo.start", undoes=record.id, changes=len(reversal.targets))
        with restore.staged(reversal, record.workspace, undo_id) as restoration:
            own.save(blobs)
            try:
                restoration.apply()
            except BaseException as error:
                recover_workspace(state, restoration.top)
                if has_stage(state, undo_id):
                    remove_checkpoint(state, undo_id)
                    if isinstance(error, FumehoodError):
                        raise _in_terms_of_undo(error, record) from None
                raise
        outcome = "undone"
    finally:
        log.failed |= outcome != "undone"
        log.seal(reason=outcome)
    return {"undo_id": undo_id, "audit_log": log.path if log.path and os.path.exists(log.path) else None}


def _in_terms_of_undo(error: FumehoodError, record: Checkpoint) -> FumehoodError:
    message = error.message.replace("nothing was applied", "nothing was undone")
    message = message.replace("since the run began", "just now")
    return type(error)(message, f"put that right, and run `fumehood undo {record.id}` again")


def _absolute(record: Checkpoint, given: Path) -> str:
    """As for `apply`, but a git folder outside the workspace can be named too."""
    path, workspace = os.fsdecode(encode(given, "a path")), record.workspace
    outer = [root for root in map(os.fsdecode, record.scope.roots) if not within(root, workspace)]
    readings = [os.path.normpath(os.path.join(workspace, path))]
    with suppress(FileNotFoundError):  # the run may have removed the current folder
        readings.insert(0, os.path.abspath(path))
    for reading in readings:
        if any(within(reading, root) for root in outer):
            return reading
    return os.path.normpath(os.path.join(workspace, locate(workspace, path)))


def _find(
    state: str, id: str, on_note: OnNote | None, here: str | None
) -> tuple[Checkpoint, list[str]] | None:
    """The checkpoint, once interrupted applies and undos in its workspace are dealt with."""
    notes: list[str] = []
    while record := _lookup(state, id, here):
        recovered, dropped = recover_workspace(state, record.workspace), _drop_failed_undos(state)
        for note in recovered:
            if any(name in note for name in dropped):
                note = f"Rolled back an interrupted undo in {record.workspace!a}."
            notes.append(note)
            if on_note:
                on_note(note)
        require_ended(state, record.id)
        if latest := records.load(state, record.id):  # its end may have been recorded just now
            return latest, notes
    return None


def _drop_failed_undos(state: str) -> list[str]:
    """Removes the stage and checkpoint of each undo that was killed and rolled back."""
    dropped = []
    for name in list_names(f"{state}/staged"):
        with suppress(FumehoodError):
            stage = Stage.open(state, name, lock=False)  # which refuses one that is under way
            if stage.purpose == "undo" and not os.path.exists(f"{stage.folder}/{JOURNAL}"):
                remove_checkpoint(state, name)
                stage.discard()
                dropped.append(name)
    return dropped


def _lookup(state: str, id: str, here: str | None) -> Checkpoint | None:
    if not (names := records.recorded_ids(state)):
        return None
    with opened(state):  # which refuses a newer format
        if id == "last":
            return next((one for one in records.all_records(state) if is_near(one.workspace, here)), None)
        if id in names:
            return records.load(state, id)
        try:
            name = staged.sandbox_of(state, id)
        except FumehoodError:  # a checkpoint can outlast a log that was not to be kept
            matching = [name for name in names if id.startswith("sb_") and name.startswith(id)]
            return records.load(state, matching[0]) if len(matching) == 1 else None
        return records.load(state, name)


def _latest_for_diff(state: str, here: str | None) -> str:
    """The latest run that could change the workspace. One that changed nothing yields to a waiting stage."""
    if not (record := _lookup(state, "last", here)):
        return staged.prefer_near(state, "last", here)
    run = next((row for row in _runs(state, here) if row["mode"] == "staged" or row["staged"]), None)
    if run is None or run["mode"] == "undo":
        return "last"
    return str(run["id"]) if _is_later(run, record) or (run["staged"] and not record.changed) else "last"


def _runs(state: str, here: str | None) -> list[Summary]:
    return [row for row in Logs(state).list() if is_near(row["workspace"], here)]


def _applies(state: str, here: str | None = None) -> list[Summary]:
    """Those that went through, the latest first."""
    return [row for row in staged.apply_attempts(_runs(state, here)) if row["reason"] == "applied"]


def _is_later(run: Summary, record: Checkpoint) -> bool:
    began = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.started // 10**9))
    return (run["started"] or "") > f"{began}.{record.started // 1000 % 10**6:06}"


def _refuse_after_apply(state: str, record: Checkpoint) -> None:
    """After an apply, `undo last` would take back the run before it, which the user did not mean."""
    applies = _applies(state, record.workspace)
    if applies and _is_later(applies[0], record):
        raise _not_for_apply(applies[0], f"; `fumehood undo {record.id}` takes back the run before it")


def _not_for_apply(apply: Summary, otherwise: str = "") -> FumehoodError:
    return FumehoodError(
        f"nothing was undone: the changes of {apply['labels']['staged']} were applied to "
        f"{apply['workspace']}, and undo does not take back an apply",
        BY_HAND + otherwise,
    )


def _explain_absence(state: str, id: str, here: str | None) -> NoReturn:
    if id == "last" and here:
        near = next(iter(_runs(state, here)), None)
        is_staged = near and near["mode"] in ("staged", "apply")
        if not is_staged and (other := _lookup(state, id, None)):
            raise FumehoodError(
                f"nothing was undone: no run in {here} has a checkpoint; "
                f"the latest that has is {other.id}, in {other.workspace}",
                f"if you mean that one, run `fumehood undo {other.id}`",
            )
        id = near["id"] if near else id
    name = staged.sandbox_of(state, id)
    lineage.refuse_if_continued(state, name)
    require_ended(state, name)
    for row in _applies(state):
        if name in (row["id"], row["labels"]["staged"]):
            raise _not_for_apply(row)
    if has_stage(state, name):
        raise FumehoodError(
            f"{name} has changed nothing yet: its changes are staged", f"`fumehood discard {name}` drops them"
        )
    raise FumehoodError(
        f"{name} has no checkpoint",
        "it could not write to the workspace, ran without one, or its checkpoint made room for later ones",
    )
