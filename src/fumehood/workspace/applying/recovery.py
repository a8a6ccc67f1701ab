"""Finishes or undoes interrupted applies before a workspace is used. Every launch imports this module."""

import os

from fumehood.errors import FumehoodError
from fumehood.evidence.state import cause
from fumehood.workspace.git.discovery import pointed_to, repository_top
from fumehood.workspace.staging import JOURNAL


def recover_workspace(state: str, workspace: str) -> list[str]:
    """Covers applies to the workspace, above it and beneath it, and returns what it did, for the user.

    It waits for an apply that is still under way, and raises if one can be neither finished nor undone.
    """
    try:
        names = os.listdir(f"{state}/staged")
    except (FileNotFoundError, NotADirectoryError):
        return []
    notes = []
    for name in sorted(names):
        if os.access(f"{state}/staged/{name}/{JOURNAL}", os.F_OK):
            try:
                notes += _recover(state, name, workspace)
            except OSError as error:
                raise FumehoodError(
                    f"cannot recover the interrupted apply of {name}: {cause(error)}",
                    "put that right, and try again",
                ) from None
    return notes


def _recover(state: str, sandbox_id: str, workspace: str) -> list[str]:
    from fumehood.workspace.applying import apply

    top = _target(state, sandbox_id)
    if not top or not any(os.path.commonpath((top, place)) in (top, place) for place in _places(workspace)):
        return []
    applied = apply.recover_stage(state, sandbox_id)
    if applied is None:
        return []
    if applied:
        return [f"Finished an interrupted apply of {sandbox_id}: its changes are now in {top!a}."]
    return [
        f"Undid an interrupted apply of {sandbox_id} in {top!a}; `fumehood apply {sandbox_id}` repeats it."
    ]


def _target(state: str, sandbox_id: str) -> str:
    """The folder that was being changed. A journal that is damaged or newer must stop only its own."""
    import json

    from fumehood.workspace.staging.stage import Stage

    try:
        with open(f"{state}/staged/{sandbox_id}/{JOURNAL}") as file:
            top = json.load(file)["workspace"]
        if isinstance(top, str) and top.startswith("/"):
            return top
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        pass
    try:
        return Stage(state, sandbox_id).workspace
    except FumehoodError:
        return ""


def _places(workspace: str) -> list[str]:
    """The workspace, and the git folder of a linked worktree, which is in another workspace."""
    real = os.path.realpath(workspace)
    linked = pointed_to(f"{repository_top(real)}/.git")
    return [real, os.path.realpath(linked)] if linked else [real]
