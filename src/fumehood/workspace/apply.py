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
from fumehood.workspace import durable, journal, places
from fumehood.workspace.changes import Change
from fumehood.workspace.journal import Journal, Step
from fumehood.workspace.recovery import JOURNAL
from fumehood.workspace.stage import Stage, drop_applied
from fumehood.workspace.tree import FOLDER, closing, entry_of, is_folder

FINISHER = (
    "import sys; sys.path[:] = sys.argv[4:]; from fumehood.workspace.apply import finish; "
    "finish(*sys.argv[1:4])"
)


def final_mode(change: Change) -> int:
    """No set-ID bit, except the one by which an existing folder already passes on its group."""
    kept = change.old.mode & stat.S_ISGID if change.old and is_folder(change.old) else 0
    return change.new.mode & (0o1777 | kept if is_folder(change.new) else 0o777) if change.new else 0


def conflicts(stage: Stage, changes: Sequence[Change]) -> list[str]:
    """The paths where the host is no longer as it was when the run began."""
    restored, touched, found = journal.restored(stage.folder), {c.path: c for c in changes}, set()
    for change in changes:
        path, old, above = change.path, change.old, os.path.dirname(change.path)
        there = places.look(stage.workspace, path)
        now = there and entry_of(*there)
        if not (old and now):
            same = not old and not now and (above in touched or _has_folder(stage.workspace, above))
        elif old.kind == now.kind == "dir":
            same = old.mode == now.mode
            if not is_folder(change.new):
                with places.folder(stage.workspace, path) as at:
                    found |= {
                        f"{path}/{name}" for name in places.names(at) if f"{path}/{name}" not in touched
                    }
        else:
            same = old.identity == now.identity or restored.get(path) == journal.witness(
                stage.workspace, path
            )
        if not same:
            found.add(path)
    return sorted(found)


def _has_folder(workspace: str, path: str) -> bool:
    there = places.look(workspace, path or ".")
    return there is not None and stat.S_ISDIR(there[0].st_mode)


@contextmanager
def _locked(folder: str) -> Iterator[int]:
    """The finisher inherits this lock, so whoever comes next waits for it."""
    with closing(create(f"{folder}/apply.lock")) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd


def _settle(folder: str) -> bool:
    """Ends an apply one way or the other. True if the changes are in."""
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
        if not os.path.exists(f"{folder}/{JOURNAL}"):  # it was only under way
            return None
        if applied := _settle(folder):
            drop_applied(state, sandbox_id)
    return applied


def apply(
    state: str,
    stage: Stage,
    changes: Sequence[Change],
    hashes: Mapping[str, str],
    rest: Sequence[Change] = (),
) -> None:
    """Applies all of `changes`, whose files must still have these `hashes`, or raises and applies none.

    The `rest` stays staged. With none, the stage goes.
    """
    plan, members = _plan(stage, changes)
    if changed := conflicts(stage, changes):  # after the plan, whose fingerprints then stand for this check
        raise journal.conflict(changed)
    command = [sys.executable, "-I", "-c", FINISHER, state, stage.id, stage.folder]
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
        _prepare(stage, plan, members, hashes)
        plan.save()
        with suppress(BrokenPipeError):
            finisher.stdin.write(b"go\n")
        trouble = json.loads(finisher.stdout.readline() or '[false, "its helper process was killed", ""]')
        if not trouble or _settle(stage.folder):
            drop_applied(state, stage.id)
            return
    is_conflict, message, remedy = trouble
    if is_conflict:
        raise ConflictError(message, remedy)
    raise FumehoodError(f"nothing was applied: {message}", remedy or "put that right, and apply again")


def finish(state: str, sandbox_id: str, folder: str) -> None:
    """The finisher. Its input ends when the command does, however that ends."""
    if sys.stdin.readline():
        trouble = None
        try:
            if plan := journal.load(folder):
                plan.commit()
            if not _settle(folder):
                raise FumehoodError("the journal has gone")
        except (OSError, FumehoodError) as error:
            trouble = [isinstance(error, ConflictError), str(error), getattr(error, "remedy", "")]
        with suppress(BrokenPipeError):
            os.write(1, json.dumps(trouble).encode() + b"\n")
        sys.stdin.read()
    if _settle(folder):
        drop_applied(state, sandbox_id)


def _plan(stage: Stage, changes: Sequence[Change]) -> tuple[Journal, list[list[Change]]]:
    """The journal, and the changes that each of its steps stands for."""
    plan = Journal(stage.folder, stage.workspace, os.urandom(6).hex(), [], {}, {}, {})
    members: list[list[Change]] = []
    step_of: dict[str, int] = {}
    for change in sorted(changes, key=lambda change: change.path):  # a folder comes before what it holds
        path, (above, name) = change.path, os.path.split(change.path)
        plan.seen[path] = journal.witness(stage.workspace, path)
        if is_folder(change.new):
            plan.modes[path] = final_mode(change)
        if above in step_of:
            step_of[path] = step_of[above]
            members[step_of[path]].append(change)
            continue
        try:
            with places.folder(stage.workspace, above) as at:
                if is_folder(change.old) and is_folder(change.new):
                    _check_owner(at, name, path)
                    continue
                if not os.access(".", os.W_OK, dir_fd=at):
                    _check_owner(at, ".", above or ".")
                    plan.opened[above] = stat.S_IMODE(os.fstat(at).st_mode)
                plan.steps.append(Step(path, places.fingerprint(at, name)))
        except (FileNotFoundError, NotADirectoryError):
            raise journal.conflict([path]) from None
        step_of[path] = len(members)
        members.append([change])
    return plan, members


def _check_owner(at: int, name: str, path: str) -> None:
    if os.geteuid() not in (0, os.lstat(name, dir_fd=at).st_uid):
        raise FumehoodError(f"nothing was applied: the folder {path} is another user's", "ask its owner")


def _prepare(stage: Stage, plan: Journal, members: list[list[Change]], hashes: Mapping[str, str]) -> None:
    plan.set_modes({path: mode | 0o700 for path, mode in plan.opened.items()})
    few = len(plan.seen) <= durable.MANY
    for index, step in enumerate(plan.steps):
        with plan.place(index) as (at, _, spare, _):
            root = os.path.join(os.path.dirname(step.path), spare)
            for change in members[index]:
                above, name = os.path.split(root + change.path[len(step.path) :])
                if not change.new:
                    continue
                try:
                    with places.folder(stage.workspace, above) as inner:
                        _make(stage, change, inner, name, hashes, few)
                except OSError as error:
                    raise FumehoodError(
                        f"nothing was applied: cannot write {change.path}: {cause(error)}",
                        "put that right, and apply again",
                    ) from None
            step.new = places.fingerprint(at, spare)


def _make(stage: Stage, change: Change, at: int, name: str, hashes: Mapping[str, str], sync: bool) -> None:
    assert change.new
    if change.new.kind == "dir":
        os.mkdir(name, 0o700, dir_fd=at)
    elif change.new.kind == "link":
        os.symlink(change.new.target or "", name, dir_fd=at)
    else:
        with (
            closing(stage.open_new(change)) as source,
            closing(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at)) as fd,
        ):
            if places.content_hash(source, copy_to=fd) != hashes[change.path]:
                raise ConflictError(
                    f"nothing was applied: the staged {change.path} changed after it was decided",
                    "read `fumehood diff` again, and apply again",
                )
            if change.old and (there := places.look(stage.workspace, change.path)):
                with suppress(OSError):  # only root can keep another's ownership
                    os.fchown(fd, there[0].st_uid, there[0].st_gid)
            os.fchmod(fd, final_mode(change))
            if sync:
                os.fsync(fd)
    if sync:
        with closing(os.open(".", FOLDER, dir_fd=at)) as fd:
            os.fsync(fd)
