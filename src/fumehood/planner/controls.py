"""Finds the files that the host would run, and the git folders, at any depth."""

import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fumehood.planner import git, git_settings
from fumehood.planner.git_settings import MAX_HOOKS, Loaded
from fumehood.planner.host import Host, parent
from fumehood.workspace import host_run, secret_files, survey

NAMES = survey.Names(lowered=(*host_run.NAMES, *secret_files.NAMES))  # one search serves both


class Controls(NamedTuple):
    paths: dict[str, str]  # by their names, with the reason for each; present or not
    git_dirs: list[str]
    tops: list[str]  # the folders that have a `.git`
    closed: list[str]  # folders that could not be searched


def search(host: Host, root: str, state: str) -> survey.Found:
    return host.probe(survey.find, root, NAMES, state)


def by_name(host: Host, roots: Iterable[str], state: str) -> Controls:
    paths: dict[str, str] = {}
    git_dirs: dict[str, None] = {}
    tops, closed = [], list[str]()
    for root in roots:
        found = search(host, root, state)
        closed += found.closed
        for path in found.paths:
            folder, _, name = path.rpartition("/")
            if name.lower() == ".git":
                tops.append(folder)
                git_dirs |= dict.fromkeys(git.folders_of(host, folder))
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


def by_setting(host: Host, git_dir: str, home: str, user: Loaded) -> Iterator[str]:
    """The hooks folders and included files that a git folder's settings name, present or not."""
    own = [
        f"{folder}/{name}"
        for folder in {git_dir, git.common_folder(host, git_dir).real}
        for name in host_run.CONFIGS
    ]
    loaded = git_settings.load(host, home, *own)
    yield from loaded.files[len(own) :]
    for value in (*loaded.values("core.hookspath"), *user.values("core.hookspath")):
        hooks = git_settings.locate(value, git.named_worktree(host, git_dir) or git_dir, home)
        # husky points git at `_`, whose hooks run those beside it.
        yield parent(hooks.rstrip("/")) if hooks.rstrip("/").endswith("/_") else hooks


def linked_from(host: Host, folder: str) -> list[str]:
    """The symlinks beneath a folder of hooks or settings: what they lead to is run too."""
    links, todo = [], [folder]
    for place in todo:
        entries = host.entries(place, MAX_HOOKS)
        links += [entry.path for entry in entries if entry.is_symlink()]
        todo += [
            entry.path for entry in entries if entry.is_dir(follow_symlinks=False) and len(todo) < MAX_HOOKS
        ]
    return links


def files_in(host: Host, folder: str, most: int) -> dict[str, int] | None:
    """The size of each file and symlink beneath a folder, or None if there are more than `most` entries."""
    sizes, todo = {}, [folder]
    for place in todo:
        for entry in host.entries(place, most + 1):
            if entry.is_dir(follow_symlinks=False):
                todo.append(entry.path)
            elif entry.name.endswith(".sample"):
                sizes[entry.path] = 0
            elif (found := host.lstat(entry.path)) and stat.S_IFMT(found.st_mode) in (
                stat.S_IFREG,
                stat.S_IFLNK,
            ):
                sizes[entry.path] = found.st_size
            if len(sizes) + len(todo) > most:
                return None
    return sizes
