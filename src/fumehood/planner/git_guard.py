"""Puts git_guard.sh in front of git, and shows git that the worktrees which it cannot see still exist."""

import os

from fumehood.ipc.plan import GIT_GUARD, OWN
from fumehood.planner import git
from fumehood.planner.project import ProjectDraft
from fumehood.workspace.files.host import parent, within

# In an image with no git, the guard is a link that leads here only once a package has installed it.
WAITING = f"{OWN}/git-guard"


def add(project: ProjectDraft, is_view_shown: bool) -> None:
    """`is_view_shown`: if the workspace is a part of a repository, its other tracked files show."""
    host, layout, draft = project.host, project.layout, project.draft
    if not any(layout.writable(repository.common_dir) for repository in project.repositories):
        return
    is_blind = bool(draft.top) and not is_view_shown and not layout.visible(draft.top)
    for folder in project.git_dirs:
        tree = git.named_worktree(host, folder) if parent(folder).endswith("/worktrees") else ""
        if tree and not layout.shows(tree) and not within(draft.inside, tree):
            layout.links[f"{tree}/.git"] = "outside the sandbox"  # `git worktree prune` only looks
    place, program = GIT_GUARD, project.copier.program("git")
    if layout.has_image and not program:
        place, program = WAITING, "/usr/bin/git"
        layout.links[GIT_GUARD] = f"/usr/share/git-core{'/..' * 8}{WAITING}"
    elif layout.has_image and not project.copier.program("/bin/sh"):
        layout.notes.append(
            "The image has no /bin/sh, so nothing keeps git from tripping over read-only files."
        )
        return
    if not program:
        return
    fixed = [path for path, mask in layout.masks.items() if mask.kind != "pin" and "/.git/" not in path + "/"]
    copies = [path for path in fixed if path in project.shadows and project.shadows[path].kind == "file"]
    is_copied = any(path in project.shadows for path in fixed)
    values = {
        "GIT": program,
        "WORKSPACE": draft.inside,
        "TOP": "" if layout.writable(draft.top) else draft.top,
        "BLIND": "yes" * is_blind,
        "COPIES": "\n".join(copies),
        "HIDDEN": "\n".join(sorted(project.hidden_tracked)),
        "POINTERS": "\n".join(top for top in project.tops if f"{top}/.git" in layout.masks),
        "RESTAT": "yes" * bool(os.geteuid() == 0 or layout.has_image or project.hidden_tracked or is_copied),
        "FIXED": "\n".join(path for path in fixed if layout.writable(path)),
    }
    with open(os.path.splitext(__file__)[0] + ".sh", "rb") as file:
        script = file.read()
    quoted = ("{}='{}'\n".format(name, value.replace("'", "'\\''")) for name, value in values.items())
    layout.files[place] = b"#!/bin/sh\n" + os.fsencode("".join(quoted)) + script
