"""Picks the changes that `apply ID PATH...` names."""

import os
from collections.abc import Container, Sequence

from fumehood.errors import FumehoodError
from fumehood.workspace.files.host import within
from fumehood.workspace.files.tree import ancestors, is_folder
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.changes import Change

Paths = Sequence[str | os.PathLike[str]]


def locate(top: str, given: str | os.PathLike[str]) -> str:
    """The path from `top`, or "" for `top` itself. A relative one starts where the user stands.

    For a caller that stands outside `top`, a relative path that does not lead into it starts at `top`.
    """
    path = os.fspath(given)
    if not path or "\0" in path:
        raise FumehoodError(f"{path!a} is not a path", "name a file or folder that `fumehood diff` lists")
    try:
        here = os.getcwd()
    except FileNotFoundError:
        here = top
    plain = os.path.normpath(os.path.join(here, path))
    above, name = os.path.split(plain)
    readings = [plain, os.path.join(os.path.realpath(above), name), os.path.realpath(plain)]
    if not within(here, top):
        readings.append(os.path.normpath(os.path.join(top, path)))
    for reading in readings:
        if within(reading, top):
            return reading[len(top) :].lstrip("/")
    raise FumehoodError(f"{path!a} is outside {top!a}", "name a file or folder that `fumehood diff` lists")


def require_whole_repositories(
    chosen: Sequence[Change], rest: Sequence[Change], folders: Container[str]
) -> None:
    """A ref without its objects, or a pruning without its pack, would leave a repository broken."""

    def with_history(changes: Sequence[Change]) -> set[str]:
        places = (gitfolder.holding(change.path, folders) for change in changes)
        return {folder for folder, name in places if gitfolder.is_history(name)}

    for folder in sorted(with_history(rest) & with_history(chosen)) if rest else ():
        raise FumehoodError(
            f"the objects, refs and index in {folder!a} can only be applied together",
            "name that whole folder",
        )


def select(top: str, changes: Sequence[Change], paths: Paths) -> list[Change]:
    """The changes at or beneath the paths, with the new folders that hold them."""
    if isinstance(paths, str | os.PathLike) or not paths:
        raise FumehoodError("paths must be a list of one or more paths", "leave it out to take every change")
    named = {locate(top, path): os.fspath(path) for path in paths}
    chosen, used, holders = set[str](), set[str](), set[str]()
    for change in changes:
        if naming := named.keys() & {"", change.path, *ancestors(change.path)}:
            chosen.add(change.path)
            used |= naming
            holders.update(ancestors(change.path) if change.new else ())
    for path in sorted(named.keys() - used):
        raise FumehoodError(
            f"nothing is staged at {named[path]!a}, which is {os.path.join(top, path)!a}",
            "name a file or folder that `fumehood diff` lists; a path starts at the current folder",
        )
    return [c for c in changes if c.path in chosen or (c.path in holders and not is_folder(c.old))]
