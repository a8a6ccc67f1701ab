"""Tells the runs of the project in which the user stands from those of other projects."""

import os

from fumehood.workspace.files.host import within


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
