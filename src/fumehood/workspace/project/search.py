"""Finds the files that the host would run, and the git folders, by their names and at any depth."""

from collections.abc import Iterable
from typing import NamedTuple

from fumehood.workspace.files import name_search
from fumehood.workspace.files.host import Host
from fumehood.workspace.git import discovery
from fumehood.workspace.sensitive import host_run, secret_files

NAMES = name_search.NameQuery(lowered=(*host_run.NAMES, *secret_files.NAMES))  # one search serves both


class Controls(NamedTuple):
    paths: dict[str, str]  # by their names, with the reason for each; present or not
    git_dirs: list[str]
    tops: list[str]  # the folders that have a `.git`
    closed: list[str]  # folders that could not be searched


def matches(host: Host, root: str, state: str) -> name_search.Matches:
    return host.probe(name_search.find, root, NAMES, state)


def by_name(host: Host, roots: Iterable[str], state: str) -> Controls:
    paths: dict[str, str] = {}
    git_dirs: dict[str, None] = {}
    tops, closed = [], list[str]()
    for root in roots:
        found = matches(host, root, state)
        closed += found.closed
        for path in found.paths:
            folder, _, name = path.rpartition("/")
            if name.lower() == ".git":
                tops.append(folder)
                git_dirs |= dict.fromkeys(discovery.folders_of(host, folder))
            elif name.lower() in ("head", "config") and folder not in git_dirs and _is_git_dir(host, folder):
                git_dirs[folder] = None
            paths |= {root + place: why for place, why in host_run.beneath(path[len(root) :])}
    return Controls(paths, list(git_dirs), tops, closed)


def _is_git_dir(host: Host, folder: str) -> bool:
    """As git tells one, or by its config, which holds secrets whatever a run has removed around it."""
    if folder.endswith(("/logs", "/refs/remotes/origin")) and "/.git/" in folder:
        # Every repository has a HEAD in these, and they change with each commit.
        return host.probe(_looks_like_git_dir, folder)
    return _has_git_files(host, folder)


def _looks_like_git_dir(folder: str) -> bool:
    return _has_git_files(Host(), folder)


def _has_git_files(host: Host, folder: str) -> bool:
    def has(*names: str) -> bool:
        return all(host.lstat(f"{folder}/{name}") for name in names)

    if has("HEAD") and (has("objects", "refs") or has("commondir")):
        return True
    return has("config") and b"\n\trepositoryformatversion = " in host.read(f"{folder}/config")[:200]
