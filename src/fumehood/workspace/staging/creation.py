"""Makes a stage before a run: copies the workspace, and notes how its files and git folders stand."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import stage_path
from fumehood.kernel.mount import open_exactly
from fumehood.policy import Policy
from fumehood.workspace.files.host import boot_id
from fumehood.workspace.files.tree import FOLDER, closing, open_file
from fumehood.workspace.git import gitfolder
from fumehood.workspace.git.command import Git
from fumehood.workspace.staging import layers, records
from fumehood.workspace.staging.changes import StageStart
from fumehood.workspace.staging.copy import Copy
from fumehood.workspace.staging.git_start import GitFiles
from fumehood.workspace.staging.indexes import refresh_indexes
from fumehood.workspace.staging.records import Header, encoded, save
from fumehood.workspace.staging.stage import PLAIN_VERSION, encoded_policy, remove_stage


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
