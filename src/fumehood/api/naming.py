"""Which run a name means. Every project has a `dev`, and has had several."""

import os
from collections.abc import Callable
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.evidence import names
from fumehood.evidence.reader import first_event, is_sandbox_running, stored_ids
from fumehood.evidence.state import has_stage, log_path
from fumehood.workspace.files.host import within
from fumehood.workspace.files.wording import first_few
from fumehood.workspace.git.discovery import repository_top

SEE_LS = "`fumehood ls` lists the sandboxes whose logs are kept"
Runs = dict[str, str | None]  # each one's workspace on the host, by its ID, the newest first


def current_folder() -> str:
    """Even if a run has removed it."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.readlink("/proc/self/cwd").removesuffix(" (deleted)")


def is_near(workspace: str | None, here: str | None) -> bool:
    """Whether the workspace is, holds or lies in the folder. With no folder, every workspace counts."""
    if here is None:
        return True
    return workspace is not None and (within(here, workspace) or within(workspace, here))


def to_read(state: str, name: str) -> str | None:
    """This project's newest run of the name, or else anyone's. None if it is no sandbox's name."""
    if not (newest := _newest(state, name)):
        return None
    here, runs = current_folder(), _runs(state, name)
    if runs.get(newest) is None:  # it belongs to no project, and so to this one as much as any
        return newest
    return next(iter(_of_project(runs, here)), newest)


def to_reach(state: str, id: str) -> str:
    """Only one sandbox of a name runs, so it is meant from anywhere. Anything else comes back as it is."""
    newest = names.named(state, id) if names.is_name(id) else None
    return newest if newest and is_sandbox_running(state, newest) else id


def to_change(
    state: str,
    id: str,
    here: str | None = None,
    on_note: Callable[[str], object] | None = None,
    *,
    needs_stage: bool = False,
) -> str:
    """The ID of this project's newest run of the name, never another's. An ID comes back as it is."""
    if not _newest(state, id):
        return id
    here, runs = here or current_folder(), _runs(state, id)
    own = _of_project(runs, here)
    found = next(iter(own), None)
    if found is None or not all(is_near(workspace, own[found]) for workspace in own.values()):
        latest = {workspace: one for one, workspace in reversed((own or runs).items())}
        listed = first_few([f"{one} in {place or 'no workspace'}" for place, one in latest.items()], 3)
        problem = "several projects under" if own else "no run in"
        raise FumehoodError(
            f"{problem} {here} {'have' if own else 'has'} the name {id}; it is that of {listed}",
            "give the ID of the one that you mean, or run this in its folder",
        )
    if note := _waiting_note(state, id, [one for one in own if one != found]):
        if needs_stage and not has_stage(state, found):
            raise FumehoodError(f"{id} now means {found}, which has no staged changes", note)
        if on_note:
            on_note(note)
    return found


def notes_on(state: str, id: str, found: str, *, with_undo: bool) -> list[str]:
    """If `id` is a name that now means `found`, what it has left behind in that run's project."""
    workspace = _runs(state, id).get(found) if names.is_name(id) else None
    return earlier_work(state, id, workspace, found, with_undo=with_undo) if workspace else []


def earlier_work(
    state: str, name: str, workspace: str, besides: str | None, *, with_undo: bool = True
) -> list[str]:
    """Notes on what the name has led to in this project, `besides` the run that is being dealt with."""
    if not names.named(state, name):
        return []
    from fumehood.workspace.checkpoint import record as records

    earlier = [one for one in _of_project(_runs(state, name), workspace) if one != besides]
    notes = list(filter(None, [_waiting_note(state, name, earlier)]))
    kept = records.all_records(state) if earlier and with_undo else []
    changed = next((one.id for one in kept if one.id in earlier and one.changed), None)
    if changed and not any(one.undoes == changed for one in kept):
        notes.append(f"An earlier {name} changed files: `fumehood undo {changed}` takes that back.")
    return notes


def _waiting_note(state: str, name: str, earlier: list[str]) -> str:
    from fumehood.workspace.staging.lineage import successor

    if not (waiting := [one for one in earlier if has_stage(state, one) and not successor(state, one)]):
        return ""
    return (
        f"The changes of an earlier {name} still wait: "
        f"give `fumehood diff`, `apply` or `discard` the ID {first_few(waiting, 3)}."
    )


def _newest(state: str, name: str) -> str | None:
    """Without its log, its project is not known, and an older run must not be taken for it."""
    newest = names.named(state, name) if names.is_name(name) else None
    if newest and not os.path.exists(log_path(state, newest)):
        raise FumehoodError(f"the sandbox {name} has ended, and its log was not kept", SEE_LS)
    return newest


def _runs(state: str, name: str) -> Runs:
    found = []
    for id in stored_ids(state):
        with suppress(OSError), open(log_path(state, id), "rb") as log:
            first = first_event(log) or {}
            if first.get("type") == "sandbox.start" and first.get("name") == name:
                workspace = None if first.get("mode") == "ephemeral" else str(first.get("workspace"))
                found.append((first["time"], id, workspace))
    return {id: workspace for _, id, workspace in sorted(found, reverse=True)}


def _of_project(runs: Runs, here: str) -> Runs:
    """A repository or worktree inside another is a project of its own."""
    top = repository_top(here)
    return {
        id: workspace
        for id, workspace in runs.items()
        if workspace and is_near(workspace, here) and (not top or repository_top(workspace) == top)
    }
