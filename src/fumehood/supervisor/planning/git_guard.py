"""Puts git_guard.sh in front of git, and shows git that the worktrees which it cannot see still exist."""

import os
from typing import TYPE_CHECKING

from fumehood.supervisor.plan import CONFIGS, OWN
from fumehood.supervisor.planning import git
from fumehood.supervisor.planning.host import parent, within

if TYPE_CHECKING:
    from fumehood.supervisor.planning.project import ProjectDraft

FOLDER = f"{OWN}/bin"
SCRIPT = f"{FOLDER}/git"


def add(project: "ProjectDraft", is_blind: bool) -> None:
    """`is_blind`: the workspace is part of a repository whose other files do not show."""
    host, layout, draft = project.host, project.layout, project.draft
    for folder in project.git_dirs:
        tree = git.named_worktree(host, folder) if parent(folder).endswith("/worktrees") else ""
        if tree and not layout.shows(tree) and not within(draft.inside, tree):
            layout.links[f"{tree}/.git"] = "outside the sandbox"  # `git worktree prune` only looks
    if not (program := project.carrier.program("git")):
        return
    copies = [s.path for s in project.shadows.values() if s.kind == "file" and "/.git/" not in s.path]
    is_copied = any("/.git/" not in path for path in project.shadows)
    values = {
        "GIT": program,
        "WORKSPACE": draft.inside,
        "TOP": "" if layout.writable(draft.top) else draft.top,
        "BLIND": "yes" * is_blind,
        "COPIES": "\n".join(copies),
        "HIDDEN": "\n".join(sorted(project.hidden_tracked)),
        "POINTERS": "\n".join(top for top in project.tops if f"{top}/.git" in layout.masks),
        "RESTAT": "yes" * bool(os.geteuid() == 0 or project.hidden_tracked or is_copied),
        "MADE": f"{CONFIGS}/worktrees",
    }
    with open(os.path.splitext(__file__)[0] + ".sh", "rb") as file:
        script = file.read()
    quoted = ("{}='{}'\n".format(name, value.replace("'", "'\\''")) for name, value in values.items())
    layout.files[SCRIPT] = b"#!/bin/sh\n" + os.fsencode("".join(quoted)) + script
