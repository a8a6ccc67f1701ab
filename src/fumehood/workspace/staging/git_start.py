"""The workspace's git folders as they were when a run began."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress

from fumehood.ipc.inside import ID_FOR_ROOT
from fumehood.workspace.files.tree import entry_of, is_within, open_file
from fumehood.workspace.git import gitfolder, gitindex
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.copy import Copy

GitFiles = dict[str, dict[str, bytes]]  # for each git folder, the files that `apply` may have to merge
NANOSECONDS, LOW_BITS = 10**9, 0xFFFFFFFF


def record(copy: Copy) -> GitFiles:
    found: GitFiles = {folder: {} for folder in copy.git_folders}
    for path, entry in copy.manifest.items():
        folder, name = gitfolder.holding(path, found)
        if entry.kind == "dir" or not gitfolder.is_merged(name):
            continue
        if entry.kind == "file" and path in copy.copies and entry.size <= gitfolder.MAX_FILE:
            with open(open_file(copy.target, path), "rb") as file:
                found[folder][name] = file.read()
        else:
            del found[folder]  # it is then compared file by file
    return found


def refresh_indexes(copy: Copy, folders: GitFiles) -> None:
    """Points the status that each index has cached at the copies, or git would take all for changed."""
    indexes = [(f, name) for f, files in folders.items() for name in files if gitfolder.INDEX.fullmatch(name)]
    listed = copy.copies if indexes else {}
    copies = {_cached(copy.manifest[path].identity): _cached(same) for path, same in listed.items()}
    for folder, name in indexes:
        with suppress(ValueError):  # git inside will say what is wrong with it
            index = gitfolder.read_index(folders[folder].get, name, folders[folder].get("config", b""))
            refreshed = index._replace(items=[_refreshed(item, copies) for item in index.items])
            _rewrite(copy, f"{folder}/{name}", gitindex.render(refreshed))


def _cached(identity: tuple[int, ...]) -> tuple[int, ...]:
    """The inode, size, mtime and ctime, as far as an index holds them."""
    return (identity[1] & LOW_BITS, identity[2] & LOW_BITS, *identity[3:]) if identity[2:] else ()


def _refreshed(item: gitindex.Item, copies: Mapping[tuple[int, ...], tuple[int, ...]]) -> gitindex.Item:
    ctime, ctime_ns, mtime, mtime_ns, device, inode, mode, _, _, size = gitindex.STATUS.unpack(item.status)
    copy = copies.get((inode, size, mtime * NANOSECONDS + mtime_ns, ctime * NANOSECONDS + ctime_ns))
    if not copy:
        return item
    fields = (*divmod(copy[3], NANOSECONDS), mtime, mtime_ns, device, copy[0], mode)
    owner = (
        os.geteuid() or ID_FOR_ROOT,
        (os.geteuid() and os.getegid()) or ID_FOR_ROOT,
    )  # as it shows inside
    return item._replace(status=gitindex.STATUS.pack(*fields, *owner, size))


def _rewrite(copy: Copy, path: str, content: bytes) -> None:
    before = os.lstat(path, dir_fd=copy.target)
    if before.st_mode & stat.S_IWUSR:
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC, dir_fd=copy.target), "wb") as file:
            file.write(content)
        # Git trusts no entry that is as new as the index itself, so the time must stay.
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns), dir_fd=copy.target)
        copy.copies[path] = entry_of(os.lstat(path, dir_fd=copy.target)).identity


def outside_worktree(workspace: str, folder: str, worktree: str) -> bool:
    """Whether the host has `worktrees/NAME` in this git folder, for a tree that no run here could see."""
    own = f"{workspace}/{folder}/{worktree}"
    try:
        with open(os.open(f"{own}/gitdir", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            named = os.fsdecode(file.read(gitindex.MAX_NAME) or b"").rstrip("\r\n")
        return not is_within(os.path.realpath(os.path.join(own, named)), workspace)
    except (OSError, ValueError):
        return False


def without_noise(changes: list[Change], files: int, workspace: str, folders: GitFiles) -> list[Change]:
    """Leaves out git's locks, an index that was only refreshed, and what git did to unseen worktrees."""
    gone = {change.path for change in changes if not change.new}
    standing = {f: named for f, named in folders.items() if f"{f}/HEAD" not in gone}
    kept, spared = [], set()
    for change in changes:
        folder, name = gitfolder.holding(change.path, standing)
        worktree = "/".join(name.split("/")[:2])
        is_worktree = worktree.startswith("worktrees/") and f"{worktree}/HEAD" in standing[folder]
        if is_worktree and outside_worktree(workspace, folder, worktree):
            spared.add(f"{folder}/worktrees")
        elif not (folder and _is_noise(change, files, standing[folder], name)):
            kept.append(change)
    return [change for change in kept if change.path not in spared]


def _is_noise(change: Change, files: int, start: dict[str, bytes], name: str) -> bool:
    old, new = change.old, change.new
    if not new or new.kind != "file":
        return False
    if gitfolder.is_lock(change.path):
        return True
    if old and gitfolder.INDEX.fullmatch(name) and new.size <= gitfolder.MAX_FILE:
        with suppress(ValueError), open(open_file(files, change.path), "rb") as file:
            index = gitfolder.read_index(start.get, name, start.get("config", b""))
            return gitindex.differs_only_in_status(index, file.read())
    return False
