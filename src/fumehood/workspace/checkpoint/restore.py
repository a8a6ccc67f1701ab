"""Puts a reversal into the workspace, as a stage: all or nothing, and recovered like any `apply`."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.evidence.state import stage_path
from fumehood.policy import Policy
from fumehood.workspace.applying import apply
from fumehood.workspace.checkpoint import access
from fumehood.workspace.checkpoint.blobs import copy_and_hash
from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.checkpoint.snapshot import Node, entry_for, is_file, is_folder
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.host import lineage
from fumehood.workspace.files.tree import FOLDER, closing
from fumehood.workspace.staging import JOURNAL, stage
from fumehood.workspace.staging.changes import Change


@contextmanager
def staged(reversal: Reversal, workspace: str, undo_id: str) -> Iterator["Restoration"]:
    """Nothing in the workspace changes until `Restoration.apply`. The undo's open log guards the stage."""
    state = reversal.now.blobs.state
    try:
        yield Restoration(reversal, workspace, undo_id)
    finally:
        with suppress(FumehoodError):
            if not os.path.exists(f"{stage_path(state, undo_id)}/{JOURNAL}"):
                stage.remove_stage(state, undo_id)


class Restoration:
    def __init__(self, reversal: Reversal, workspace: str, undo_id: str) -> None:
        self.reversal, self.blobs = reversal, reversal.now.blobs
        now, self.targets = reversal.now.nodes, dict(reversal.targets)
        reached = {above for path in self.targets for above in lineage(path)}
        self.closed = sorted(p for p in reached if is_folder(now.get(p)) and access.is_closed(now[p].mode))
        self.targets = {path: now[path] for path in self.closed} | self.targets
        self.top = os.path.commonpath([workspace, *map(os.path.dirname, self.targets)])
        self.changes: list[Change] = []
        self.hashes: dict[str, str] = {}
        began = time.time_ns()
        with closing(os.open(stage.files_folder(self.blobs.state, undo_id), FOLDER)) as files:
            made = {""}
            for path, node in sorted(self.targets.items()):
                name, old = path[len(self.top) :].lstrip("/"), now.get(path)
                if old and path in self.closed:
                    old = replace(old, mode=old.mode | 0o700)
                self.changes.append(Change(name, entry_for(old), entry_for(node, False)))
                if node:
                    for folder in sorted(
                        set(lineage(name if is_folder(node) else os.path.dirname(name))) - made
                    ):
                        os.mkdir(folder, 0o700, dir_fd=files)
                        made.add(folder)
                    # Old times would make build tools take what was built from the run's version for current.
                    is_source = old and not reversal.before.is_ignored(path)
                    self._write(
                        files, name, node, node.mtime if 0 < node.mtime < 1 << 63 and not is_source else began
                    )
        stage.assemble(self.blobs.state, undo_id, self.top, Policy(), self.changes, "undo")
        self.stage = stage.Stage(self.blobs.state, undo_id)

    def apply(self) -> None:
        with ExitStack() as on_failure:
            for path in self.closed:
                mode = stat.S_IMODE(self.reversal.now.nodes[path].mode)
                _set_mode(path, mode | 0o700)
                on_failure.callback(_set_mode, path, mode)
            apply.apply(self.stage, self.changes, self.hashes)
            on_failure.pop_all()
        for path, node in self.targets.items():
            if node and (is_file(node) or is_folder(node)):
                with suppress(OSError):  # only root can give a file to another user
                    _restore_privileges(path, node)

    def _write(self, files: int, name: str, node: Node, mtime: int) -> None:
        if node.target:
            os.symlink(node.target, name, dir_fd=files)
            return
        flags = FOLDER if is_folder(node) else os.O_RDWR | os.O_CREAT | os.O_EXCL
        with closing(os.open(name, flags, 0o600, dir_fd=files)) as fd:
            if not is_folder(node):
                self._copy(node, fd, name)
                os.utime(fd, ns=(mtime, mtime))
            attributes.write(fd, dict(node.attributes), 0o700)

    def _copy(self, node: Node, target: int, name: str) -> None:
        with suppress(FileNotFoundError), closing(os.open(self.blobs.path(node.digest), os.O_RDONLY)) as blob:
            self.hashes[name] = copy_and_hash(blob, target)
        if self.hashes.get(name) != node.digest:
            raise FumehoodError(
                f"nothing was undone: the checkpoint's copy of {name} is damaged, perhaps by a crash",
                "name the other paths: `fumehood undo ID PATH...`",
            )


def _set_mode(folder: str, mode: int) -> None:
    with nofollow.folder(folder) as at:
        nofollow.set_mode(at, mode)


def _restore_privileges(path: str, node: Node) -> None:
    """What `apply` never takes from a workload, but a checkpoint may give back: the owner and set-ID bits."""
    with nofollow.holder("/", path) as (at, name):
        found = os.lstat(name, dir_fd=at)
        if (found.st_mode, found.st_uid, found.st_gid) == (node.mode, node.uid, node.gid):
            return
        with access.reading(at, name, found.st_mode) as fd:
            found = os.fstat(fd)
            if is_file(node):  # another sandbox may be at work here
                is_ours = stat.S_ISREG(found.st_mode) and nofollow.content_hash(fd) == node.digest
            else:
                is_ours = stat.S_ISDIR(found.st_mode)
            if is_ours:
                os.fchown(fd, node.uid, node.gid)
                os.fchmod(fd, stat.S_IMODE(node.mode))
