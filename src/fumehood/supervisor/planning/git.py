"""Lets git commit inside, and finds the files through which the host's git would run code."""

import os
import stat
from collections.abc import Iterable, Iterator

from fumehood.errors import PolicyError
from fumehood.supervisor.plan import MountKind
from fumehood.supervisor.planning import gitconfig
from fumehood.supervisor.planning.gitconfig import Settings
from fumehood.supervisor.planning.grants import caller_home
from fumehood.supervisor.planning.host import Host, Trace, parent, within, within_any
from fumehood.supervisor.planning.layout import Layout

MAX_ENTRIES = 4096  # of one folder
MAX_GIT_FOLDERS = 512  # of one repository's submodules and worktrees
NOT_SEARCHED = frozenset((".git", "node_modules", ".venv", "__pycache__"))
CONTROLS = ("config", "config.worktree", "commondir", "hooks", "info/attributes")


def add_repository(
    host: Host, layout: Layout, workspace: str, homes: tuple[str, ...], kind: MountKind
) -> str:
    """Grant the git folder of the repository that the workspace is in. Returns its top, or ""."""
    top = workspace
    while host.lstat(f"{top}/.git") is None:
        top = parent(top)
        if any(within(home, top) for home in homes) or not host.owned(top):
            return ""
    own = git_folder(host, top)
    shared = _common_folder(host, own.real) if own.is_dir else own
    if own.mode and within(own.real, workspace) and within(shared.real, workspace):
        return top
    if not _belongs(host, top, own, shared) or any(within(home, shared.real) for home in homes):
        if not (shared.is_dir and layout.visible(shared.real)):
            layout.notes.append(
                f"git will not work: {top + '/.git'!r} does not lead to a git folder of yours that points "
                "back to it. If you trust it, grant that folder with --write."
            )
        return top
    if not (layout.writable if kind == "write" else layout.visible)(shared.real):
        layout.grant(host, kind, shared, "the workspace's git folder")
    layout.spell(host, own)
    if top != workspace and not layout.visible(top):
        if own.real != f"{top}/.git":
            layout.grant(host, "read", host.trace(f"{top}/.git"), "points to the git folder")
        layout.notes.append(
            f"The workspace is part of the repository {top!r}. All its history is visible, but its other "
            "files are not, so git sees them as deleted. Use `git add .`, never `-A` or `commit -a`."
        )
    return top


def git_folder(host: Host, top: str) -> Trace:
    found = host.trace(f"{top}/.git")
    if not stat.S_ISREG(found.mode):
        return found
    text = _line(host, found.real)
    return host.trace(os.path.join(top, text[8:])) if text.startswith("gitdir: ") else Trace(top, (), 0)


def _line(host: Host, path: str) -> str:
    return os.fsdecode(host.read(path)).rstrip("\r\n")


def _common_folder(host: Host, folder: str) -> Trace:
    return host.trace(os.path.join(folder, _line(host, f"{folder}/commondir")))


def _belongs(host: Host, top: str, own: Trace, shared: Trace) -> bool:
    """An earlier run could have written the pointer, but not the way back from the folder that it names."""
    if not (own.is_dir and shared.is_dir and host.owned(own.real) and host.owned(shared.real)):
        return False
    if not all(host.exists(f"{shared.real}/{name}") for name in ("HEAD", "objects", "refs")):
        return False
    if own.real == f"{top}/.git":
        return shared.real == own.real
    if within(own.real, top) or host.trace(f"{top}/.git").links:
        return False
    if shared.real != own.real:
        back = host.trace(os.path.join(own.real, _line(host, f"{own.real}/gitdir")))
        return parent(own.real) == f"{shared.real}/worktrees" and back.real == f"{top}/.git"
    return _named_worktree(host, own.real, gitconfig.load(host, "", f"{own.real}/config")) == top


def _named_worktree(host: Host, folder: str, settings: Settings) -> str:
    if named := settings.values.get("core.worktree"):
        found = host.trace(os.path.join(folder, named))
    elif named := _line(host, f"{folder}/gitdir"):
        found = host.trace(parent(os.path.join(folder, named)))
    else:
        return parent(folder) if folder.endswith("/.git") else ""
    return found.real if found.is_dir else ""


def folders_of(host: Host, top: str) -> list[str]:
    """The git folders that a working tree uses: its own, and the one that it shares."""
    own = git_folder(host, top)
    return (
        [found.real for found in (own, _common_folder(host, own.real)) if found.is_dir] if own.is_dir else []
    )


def controls(host: Host, git_dirs: Iterable[str], home: str, user: Settings) -> Iterator[str]:
    """Every path that steers these git folders, their submodules and their worktrees, present or not."""
    todo = list(dict.fromkeys(git_dirs))
    for count, folder in enumerate(todo):
        if len(todo) > MAX_GIT_FOLDERS and host.strict:
            raise PolicyError(
                f"cannot protect more than {MAX_GIT_FOLDERS} submodules and worktrees, in {todo[0]!r}",
                remedy="run `git worktree prune`, or use --mode read-only",
            )
        if count >= MAX_GIT_FOLDERS:
            return
        if host.lstat(f"{folder}/HEAD") is None and host.lstat(f"{folder}/config") is None:
            todo += _subfolders(host, folder, todo)  # a submodule's name may have slashes in it
            continue
        for name in ("modules", "worktrees"):
            if (found := host.trace(f"{folder}/{name}")).is_dir:
                todo += _subfolders(host, found.real, todo)
        settings = gitconfig.load(host, home, f"{folder}/config", f"{folder}/config.worktree")
        yield from (f"{folder}/{name}" for name in CONTROLS)
        yield from settings.files
        if top := _named_worktree(host, folder, settings):
            yield f"{top}/.git"
        if parent(folder).endswith("/worktrees"):
            yield f"{folder}/gitdir"
            settings.hook_folders.extend(gitconfig.load(host, home, f"{folder}/../../config").hook_folders)
        for value in (f"{folder}/hooks", *settings.hook_folders, *user.hook_folders):
            yield (hooks := gitconfig.locate(value, top or folder, home))
            if (found := host.trace(hooks)).is_dir:
                entries = host.entries(found.real, MAX_ENTRIES)
                # No hook's name has a dot in it, and the samples' names do.
                yield from (entry.path for entry in entries if "." not in entry.name)


def _subfolders(host: Host, folder: str, known: list[str]) -> list[str]:
    entries = host.entries(folder, MAX_ENTRIES)
    if len(entries) == MAX_ENTRIES:  # too many to see whole: let them all count against the limit
        return [entry.path for entry in entries]
    return sorted({entry.path for entry in entries if entry.is_dir(follow_symlinks=False)}.difference(known))


def control_files(
    git_dirs: Iterable[str], workspace: str | None, search: int = 200, host: Host | None = None
) -> dict[str, tuple[int, ...]]:
    """A signature of each file that makes the host's git run code. Compare two, to see what a run did.

    `search` is how many folders to look into for nested repositories, nearest first.
    """
    host, paths, folders = host or Host(), [], list(git_dirs)
    home, roots = caller_home(os.environ), [*folders, workspace] if workspace else list(folders)
    tops = [workspace] if workspace else []
    for top in tops:
        if host.lstat(f"{top}/.git") is not None:
            paths.append(f"{top}/.git")
            folders += [folder for folder in folders_of(host, top) if within_any(folder, roots)]
        if len(tops) < search:
            entries = host.entries(top, MAX_ENTRIES)
            tops += [
                e.path for e in entries if e.name not in NOT_SEARCHED and e.is_dir(follow_symlinks=False)
            ]
    if not paths and not folders:
        return {}
    user = gitconfig.load(host, home, *gitconfig.global_files(home, os.environ))
    snapshot: dict[str, tuple[int, ...]] = {}
    for path in {*paths, *controls(host, folders, home, user)}:
        found = host.trace(path)
        for place in (*found.links, found.real) if found.mode else found.links:
            status = host.lstat(place)
            if status and not stat.S_ISDIR(status.st_mode) and within_any(place, roots):
                snapshot[place] = (status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns)
    return snapshot
