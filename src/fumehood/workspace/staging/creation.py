"""Makes a stage before a run: copies the workspace, and notes how its files and git folders stand."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import stage_path
from fumehood.ipc.inside import ID_FOR_ROOT
from fumehood.kernel.mount import open_exactly
from fumehood.policy import Policy
from fumehood.workspace.files.host import boot_id
from fumehood.workspace.files.tree import FOLDER, closing, entry_of, open_beneath, open_file
from fumehood.workspace.git import gitfolder, gitindex
from fumehood.workspace.git.command import Git
from fumehood.workspace.staging import layers, records
from fumehood.workspace.staging.changes import StageStart
from fumehood.workspace.staging.copy import Copy
from fumehood.workspace.staging.git_start import GitFiles
from fumehood.workspace.staging.records import Header, encoded, save
from fumehood.workspace.staging.stage import PLAIN_VERSION, encoded_policy, remove_stage

NANOSECONDS, LOW_BITS = 10**9, 0xFFFFFFFF
Identity = tuple[int, ...]


class Omissions(NamedTuple):
    unreadable: list[str]  # paths that a copy lacks
    vast: list[str]  # folders that an overlay did not copy, and so cannot rename


def begin(
    state: str,
    sandbox_id: str,
    workspace: str,
    policy: Policy,
    *,
    overlay: bool,
    hidden: Mapping[str, bool],
    git_controls: Sequence[str] = (),
) -> Omissions:
    """Makes the stage. It walks the whole workspace, and raises ForeignGroup for what no overlay can do."""
    with new_stage(state, sandbox_id) as folder:
        began, lower = os.stat(folder).st_mtime_ns, None
        with (
            closing(open_exactly(workspace, os.O_DIRECTORY)) as place,
            closing(os.open(".", FOLDER, dir_fd=place)) as host,
            closing(os.open(f"{folder}/files", FOLDER)) as files,
        ):
            if overlay:
                os.mkdir(f"{folder}/work")
                lower = layers.choose(host, workspace, set(hidden), Git((workspace, state)))
            copy = Copy(host, files, lower and lower.paths)
            copy.fill(hidden)
            if overlay:
                layers.make_shield_layer(f"{folder}/shield", copy.git_folders, copy.uncopied)
            git_files = _git_files(copy)
            copied = {copy.manifest[path].identity: same for path, same in copy.copies.items()}
            copy.copies |= {path: new for path, (_, new) in refresh_indexes(files, git_files, copied).items()}
        save_start(folder, StageStart(copy.manifest, copy.copies, set(hidden), copy.originals), git_files)
        controls = tuple(map(os.fsencode, git_controls))
        header = Header(PLAIN_VERSION, workspace, overlay, tuple(hidden), controls, encoded_policy(policy))
        save(f"{folder}/stage", replace(header, boot=boot_id(), began=began))
    return Omissions(copy.left_out, lower.vast if lower else [])


@contextmanager
def new_stage(state: str, sandbox_id: str) -> Iterator[str]:
    """Makes its folder, and removes that again if it cannot be filled."""
    folder = stage_path(state, sandbox_id)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.mkdir(folder, 0o700)
    try:
        os.mkdir(f"{folder}/files")
        yield folder
    except BaseException as error:
        with suppress(FumehoodError):
            remove_stage(state, sandbox_id)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise SetupError(
                f"cannot stage the workspace: there is no room for its copy in {state}",
                "make room, hide large folders, or set FUMEHOOD_HOME to a folder on a larger disk",
            ) from None
        raise


def save_start(folder: str, start: StageStart, git_files: GitFiles) -> None:
    entries = {os.fsencode(path): records.stored(entry) for path, entry in start.manifest.items()}
    save(f"{folder}/manifest", (entries, encoded(start.copies)))
    save(f"{folder}/originals", records.Originals(encoded(start.originals)))
    save(f"{folder}/git", {os.fsencode(name): encoded(found) for name, found in git_files.items()})


def _git_files(copy: Copy) -> GitFiles:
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


def refresh_indexes(
    top: int, folders: GitFiles, copied: Mapping[Identity, Identity]
) -> dict[str, tuple[Identity, Identity]]:
    """Points the status that each index has cached at the copies, or git would take all for changed.

    `copied` leads from each file to its copy. Returns each rewritten index, as it was and as it is.
    """
    indexes = [(f, name) for f, files in folders.items() for name in files if gitfolder.INDEX.fullmatch(name)]
    copies = {_cached(old): _cached(new) for old, new in copied.items()} if indexes else {}
    rewritten = {}
    for folder, name in indexes:
        with suppress(ValueError):  # git inside will say what is wrong with it
            index = gitindex.read(folders[folder].get, name, folders[folder].get("config", b""))
            refreshed = index._replace(items=[_refreshed(item, copies) for item in index.items])
            before = os.lstat(path := f"{folder}/{name}", dir_fd=top)
            if before.st_mode & stat.S_IWUSR:
                _rewrite(top, path, before, gitindex.render(refreshed))
                rewritten[path] = entry_of(before).identity, entry_of(os.lstat(path, dir_fd=top)).identity
    return rewritten


def _cached(identity: tuple[int, ...]) -> tuple[int, ...]:
    """The inode, size, mtime and ctime, as far as an index holds them."""
    return (identity[1] & LOW_BITS, identity[2] & LOW_BITS, *identity[3:]) if identity[2:] else ()


def _refreshed(item: gitindex.Item, copies: Mapping[tuple[int, ...], tuple[int, ...]]) -> gitindex.Item:
    ctime, ctime_ns, mtime, mtime_ns, device, inode, mode, _, _, size = gitindex.STATUS.unpack(item.status)
    copy = copies.get((inode, size, mtime * NANOSECONDS + mtime_ns, ctime * NANOSECONDS + ctime_ns))
    if not copy:
        return item
    fields = (*divmod(copy[3], NANOSECONDS), mtime, mtime_ns, device, copy[0], mode)
    uid, gid = os.geteuid() or ID_FOR_ROOT, (os.geteuid() and os.getegid()) or ID_FOR_ROOT  # as seen inside
    return item._replace(status=gitindex.STATUS.pack(*fields, uid, gid, size))


def _rewrite(top: int, path: str, before: os.stat_result, content: bytes) -> None:
    with open(open_beneath(top, path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(content)
    # Git rereads files that are as new as the index ("racy git"), so the index keeps its time.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns), dir_fd=top)
