"""Moves staged changes to the host. A detached process does the renames, and outlives a killed command."""

import fcntl
import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from fumehood.errors import ConflictError, FumehoodError
from fumehood.evidence.state import cause, create, has_stage, stage_path
from fumehood.workspace.applying import journal
from fumehood.workspace.applying.finishing import Finishing
from fumehood.workspace.applying.journal import Journal, Step
from fumehood.workspace.applying.new_entries import make, set_time
from fumehood.workspace.applying.reconcile import Reconciliation
from fumehood.workspace.applying.times import final_times
from fumehood.workspace.applying.updates import Update, final_mode
from fumehood.workspace.files import attributes, durable, nofollow
from fumehood.workspace.files.tree import MISSING, closing, is_folder
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging import JOURNAL, records
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import Stage, drop_applied

ATTEMPTS = 4  # an editor's `git status` can rewrite the index between the reading and the renames
FINISHER = (
    "import sys; sys.path[:] = sys.argv[4:]; from fumehood.workspace.applying.apply import finish; "
    "finish(*sys.argv[1:4])"
)


@contextmanager
def _locked(folder: str) -> Iterator[int]:
    """The finisher inherits this lock, so whoever comes next waits for it."""
    with closing(create(f"{folder}/apply.lock")) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd


def _complete_or_undo(folder: str) -> bool:
    """Completes an apply that its journal says is done, and undoes any other. True if it was done."""
    if not (found := journal.load(folder)):
        return False
    try:
        (found.tidy if found.done else found.undo)()
    except OSError as error:
        what = "the changes are in, but the backups remain" if found.done else "an apply is not yet undone"
        raise FumehoodError(f"{what}: {error}", "put that right; `fumehood diff` then tries again") from None
    return found.done


def recover(stage: Stage) -> bool:
    """Deals with an interrupted apply. True if it had gone through, and the stage is gone."""
    recover_stage(stage.state, stage.id)
    return not has_stage(stage.state, stage.id)


def recover_stage(state: str, sandbox_id: str) -> bool | None:
    """True if an interrupted apply was finished, False if it was undone, and None if there was none."""
    folder = stage_path(state, sandbox_id)
    if not os.path.exists(f"{folder}/{JOURNAL}"):
        return None
    with _locked(folder):
        if not os.path.exists(f"{folder}/{JOURNAL}"):  # the apply was still running, and has now ended
            return None
        if applied := _complete_or_undo(folder):
            drop_applied(state, sandbox_id)
    return applied


def apply(
    stage: Stage, changes: Sequence[Change], hashes: Mapping[str, str], rest: Sequence[Change] = ()
) -> None:
    """Applies all of `changes`, whose files must still have these `hashes`, or raises and applies none.

    The `rest` stays staged. With none, the stage goes.
    """
    for attempts_left in reversed(range(ATTEMPTS)):
        found = Reconciliation(stage, changes, hashes)
        if found.conflicts:
            raise journal.conflict(found.conflicts)
        try:
            return _attempt(found, rest)
        except journal.HostChanged:
            if not attempts_left:
                raise


def _attempt(found: Reconciliation, rest: Sequence[Change]) -> None:
    stage = found.stage
    plan, members = _plan(found, whole=not rest)
    command = [sys.executable, "-I", "-c", FINISHER, stage.state, stage.id, stage.folder]
    with (
        _locked(stage.folder) as lock,
        subprocess.Popen(
            [*command, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            pass_fds=[lock],
            start_new_session=True,
        ) as finisher,
    ):
        assert finisher.stdin and finisher.stdout
        stage.expect_rest(rest)
        plan.save()
        _prepare(stage, plan, members)
        plan.save()
        with suppress(BrokenPipeError):
            finisher.stdin.write(b"go\n")
        trouble = json.loads(finisher.stdout.readline() or '["", "its helper process was killed", ""]')
        if not trouble or _complete_or_undo(stage.folder):
            drop_applied(stage.state, stage.id)
            return
    kind, message, remedy = trouble
    for conflict in (journal.HostChanged, ConflictError):
        if kind == conflict.__name__:
            raise conflict(message, remedy)
    raise FumehoodError(f"nothing was applied: {message}", remedy or "put that right, and apply again")


def finish(state: str, sandbox_id: str, folder: str) -> None:
    """The detached process that does the renames. Its input ends when the command exits or is killed."""
    if sys.stdin.readline():
        trouble = None
        try:
            if plan := journal.load(folder):
                plan.commit()
            if not _complete_or_undo(folder):
                raise FumehoodError("the journal has gone")
        except (OSError, FumehoodError) as error:
            trouble = [type(error).__name__, str(error), getattr(error, "remedy", "")]
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(trouble).encode() + b"\n")
        sys.stdin.read()
    if _complete_or_undo(folder):
        drop_applied(state, sandbox_id)


def _plan(found: Reconciliation, whole: bool = True) -> tuple[Journal, list[list[Update]]]:
    """The journal, and the updates that each of its steps stands for."""
    stage = found.stage
    plan = Journal(stage.folder, stage.workspace, os.urandom(6).hex(), [], {}, {}, {})
    times, retimed = final_times(found, with_retimed=whole)
    last = Finishing(plan.token)
    last.times = records.encoded(
        {path: (found.listing.retimed[path][0], when) for path, when in retimed.items()}
    )
    members: list[list[Update]] = []
    step_of: dict[str, int] = {}
    for path in sorted(found.updates):  # a folder comes before what it holds
        update, (above, name) = found.updates[path]._replace(time=times.get(path)), os.path.split(path)
        plan.seen[path] = journal.status_of(stage.workspace, path)
        if is_folder(update.new):
            plan.modes[path] = final_mode(update)
        if above in step_of:
            step_of[path] = step_of[above]
            members[step_of[path]].append(update)
            continue
        try:
            with nofollow.folder(stage.workspace, above) as at:
                if is_folder(update.old) and is_folder(update.new):
                    _check_owner(at, name, path)
                    if update.attributes is not None and update.attributes != attributes.read_at(at, name):
                        last.folders[os.fsencode(path)] = update.attributes
                    continue
                if not os.access(".", os.W_OK, dir_fd=at):
                    _check_owner(at, ".", above or ".")
                    plan.opened[above] = stat.S_IMODE(os.fstat(at).st_mode)
                plan.steps.append(Step(path, nofollow.fingerprint(at, name)))
        except MISSING:
            raise journal.conflict([path], journal.HostChanged) from None
        step_of[path] = len(members)
        members.append([update])
    if changed := found.changed_since():  # after the plan, whose fingerprints then stand for this check
        raise journal.conflict(changed, journal.HostChanged)
    locks = {lock for step in plan.steps for lock in gitfolder.locks_for(step.path)}
    last.locks = sorted(map(os.fsencode, locks - found.updates.keys()))
    last.save(stage.folder)
    return plan, members


def _check_owner(at: int, name: str, path: str) -> None:
    if os.geteuid() not in (0, os.lstat(name, dir_fd=at).st_uid):
        raise FumehoodError(f"nothing was applied: the folder {path} is another user's", "ask its owner")


def _prepare(stage: Stage, plan: Journal, members: list[list[Update]]) -> None:
    plan.set_modes({path: mode | 0o700 for path, mode in plan.opened.items()})
    few = len(plan.seen) <= durable.MANY
    for index, step in enumerate(plan.steps):
        made = [update for update in members[index] if update.new]
        root = os.path.join(os.path.dirname(step.path), f"{plan.spare(index)}.new")
        # Folders get their times last, the deepest first: filling one changes its time.
        folders = [update for update in reversed(made) if is_folder(update.new)]
        for position, update in enumerate((*made, *folders)):
            place = root + update.path[len(step.path) :]
            try:
                with nofollow.holder(stage.workspace, place) as (at, name):
                    if position < len(made):
                        make(stage, update, at, name, sync=few)
                    else:
                        set_time(update, at, name)
            except MISSING:
                raise journal.conflict([update.path], journal.HostChanged) from None
            except OSError as error:
                raise FumehoodError(
                    f"nothing was applied: cannot write {update.path}: {cause(error)}",
                    "put that right, and apply again",
                ) from None
        with suppress(*MISSING), plan.place(index) as (at, _, spare, _):
            step.new = nofollow.fingerprint(at, spare)
        if made and not step.new:
            raise journal.conflict([step.path], journal.HostChanged)
