"""What a sandbox that still runs has changed so far. Nothing that it or a later command uses is written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood.api.logs import Logs
from fumehood.errors import FumehoodError
from fumehood.evidence.state import has_stage
from fumehood.ipc.plan import GitAccess
from fumehood.workspace.files.host import within
from fumehood.workspace.project import live, records
from fumehood.workspace.project.copies import HeldChange
from fumehood.workspace.project.run import ProjectRun
from fumehood.workspace.staging.stage import Stage

SO_FAR = "the sandbox is still running: these are its changes so far"
WHY_NOTHING = {
    "ephemeral": (
        "has no workspace of the host's",
        "`fumehood cp {id}:/workspace FOLDER` copies its files out",
    ),
    "read-only": ("cannot write to its workspace", "start one with --mode staged, or the default mode"),
    "staged": ("has no staged changes", "its whole workspace is protected, or it is just starting or ending"),
}
NO_CHECKPOINT = (
    "has no checkpoint to compare with",
    "use `git diff`; next time leave out --no-checkpoint, or in Python set filesystem.checkpoint = true",
)


def _project(state: str, id: str) -> ProjectRun | None:
    found = (ProjectRun(state, folder, one) for folder, one in records.others(state, "") if one.id == id)
    return next(found, None)


def _private_changes(state: str, id: str) -> list[HeldChange]:
    project = _project(state, id)
    found = list(project.changes_so_far()) if project else []
    return found if found and _project(state, id) else []  # at the end the copies go, after their record


def git_access(state: str, id: str) -> GitAccess | None:
    """So that git reads the workload's repository in a confined process, as it does when the run ends."""
    project = _project(state, id)
    return project.record.git_access() if project else None


@contextmanager
def waiting(state: str, id: str, workspace: str | None = None) -> Iterator[tuple[Stage | None, list[str]]]:
    """The changes that will wait for `apply`, and the paths that could not be read.

    `workspace` is given for a run with a checkpoint, which may have none.
    """
    private = _private_changes(state, id)
    if workspace is None and has_stage(state, id) and (stage := Stage(state, id)).purpose == "staged":
        inside = [change for change in private if within(change.path, stage.workspace)]
        with live.staged_so_far(state, id, inside) as found:
            if not os.path.exists(f"{stage.folder}/stage"):  # files that went with it would pass for deleted
                raise FumehoodError(f"{id} ended while its changes were read", "try again")
            yield found
    elif workspace is None:
        problem, remedy = WHY_NOTHING.get(Logs(state).show(id)["mode"], NO_CHECKPOINT)
        raise FumehoodError(f"{id} is running, and {problem}", remedy.format(id=id))
    elif private:
        with live.held_so_far(state, id, workspace, private) as stage:
            yield stage, []
    else:
        yield None, []
