"""Finds the files that the host would run because git's settings, or a symlink, lead to them."""

from collections.abc import Iterator

from fumehood.planner import git, git_settings
from fumehood.planner.git_settings import MAX_HOOKS, LoadedConfig
from fumehood.workspace.files.host import Host, parent
from fumehood.workspace.git import discovery
from fumehood.workspace.sensitive import host_run


def by_setting(host: Host, git_dir: str, home: str, user: LoadedConfig) -> Iterator[str]:
    """The hooks folders and included files that a git folder's settings name, present or not."""
    folders = {git_dir, discovery.common_folder(host, git_dir).real}
    own = [path for folder in folders for path in host_run.configs_of(folder)]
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
            elif (entry.is_symlink() or entry.is_file()) and (found := host.lstat(entry.path)):
                sizes[entry.path] = found.st_size
            if len(sizes) + len(todo) > most:
                return None
    return sizes
