"""Asks the host's git which paths it ignores. Where git cannot tell, none is."""

import os
import stat
from collections.abc import Collection, Iterator
from functools import cache

from fumehood.errors import SetupError
from fumehood.workspace.files.tree import ancestors
from fumehood.workspace.git import gitfolder
from fumehood.workspace.git.command import Git

CHECK_IGNORE = ("check-ignore", "--no-index", "-z", "--stdin")


def by_repository(workspace: str, paths: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each working tree's top, with the paths in it: from that top, and as they were given.

    A folder's path ends with a slash. Paths in a git folder or behind a symlink are left out.
    """

    @cache
    def top_of(folder: str) -> str:
        for above in (folder, *ancestors(folder)):
            try:
                if stat.S_ISLNK(os.lstat(above).st_mode):
                    return ""
                found = os.lstat(f"{above}/.git")
            except OSError:
                continue
            is_ours = len(above) >= len(workspace) or found.st_uid == os.geteuid()
            return above if is_ours and os.path.realpath(above) == above else ""
        return ""

    groups: dict[str, dict[str, str]] = {}
    for path in paths:
        whole = f"{workspace}/{path}"
        if gitfolder.is_inside(path) or (path.endswith("/") and os.path.islink(whole[:-1])):
            continue
        if top := top_of(whole.rstrip("/").rpartition("/")[0]):
            groups.setdefault(top, {})[whole[len(top) + 1 :]] = path
    yield from groups.items()


def matching(git: Git, top: str, names: Collection[str], rules_from: str = "") -> set[str]:
    """The names that an ignore rule matches. `rules_from` is another tree of .gitignore files."""
    asked = b"".join(b"./%s\0" % os.fsencode(name) for name in names)  # ./ so that none is read as magic
    try:
        found = git.run(f"{top}/.git", rules_from or top, *CHECK_IGNORE, input=asked)
    except SetupError:  # it also fails if no name matches
        return set()
    return {line.removeprefix("./") for line in os.fsdecode(found).split("\0") if line}


def tracked(git: Git, top: str) -> set[str] | None:
    """The files in the index, and the folders above them with a final slash. None if git cannot tell."""
    try:
        files = set(os.fsdecode(git.run(f"{top}/.git", top, "ls-files", "-z")).split("\0")) - {""}
    except SetupError:
        return None
    folders = {name.rpartition("/")[0] for name in files}
    return files | {f"{above}/" for folder in folders for above in (folder, *ancestors(folder))}


def ignored(git: Git, workspace: str, paths: Collection[str]) -> set[str]:
    """Those of the paths that are ignored, and that neither are tracked nor hold what is."""
    found = set[str]()
    for top, given in by_repository(workspace, paths):
        if (names := matching(git, top, given)) and (kept := tracked(git, top)) is not None:
            found.update(given[name] for name in names - kept if name in given and name[:-1] not in kept)
    return found
