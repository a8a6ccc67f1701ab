"""The changes of a sandbox that still runs, as a stage of their own that lasts for one look.

What has changed is copied aside first. The sandbox's stage is only read, and no mode in it is touched.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.evidence.state import FREE_SPACE, stage_path
from fumehood.model import new_id
from fumehood.policy import Policy
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import within_any
from fumehood.workspace.files.tree import FOLDER, Found, closing
from fumehood.workspace.project import held
from fumehood.workspace.project.copies import HeldChange
from fumehood.workspace.staging import EARLIER, records
from fumehood.workspace.staging.changes import StageStart
from fumehood.workspace.staging.clone import Clone, copy_notes, is_closed
from fumehood.workspace.staging.records import Header
from fumehood.workspace.staging.stage import VERSION, Stage, config_base_path, encoded_policy, remove_stage

SECTOR = 512  # the unit of st_blocks
REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EACCES, errno.EIO, errno.E2BIG)


class _ChangedFiles(Clone):
    is_live = True

    def __init__(self, source: int, target: int, start: StageStart) -> None:
        super().__init__(source, target, start, {})
        self.skip.update(start.hidden)
        self.unchanged, self.unread = set[str](), set[str]()
        disk = os.fstatvfs(target)
        self.room = disk.f_bavail * disk.f_frsize // 2  # the sandbox writes to the same disk

    def add(self, found: Found) -> None:
        path = found.path
        if found.entry.kind != "dir" and self.start.copies.get(path) == found.entry.identity:
            return self.unchanged.add(path)
        with suppress(FileNotFoundError):
            os.lstat(path, dir_fd=self.target)
            self.skip.update(() if path in self._folders else [path])
            return None  # a listing can have a name twice, if it was removed and made again
        self.room -= found.status.st_blocks * SECTOR
        if self.room < 0:
            raise FumehoodError("there is no room to copy the changes of a running sandbox", FREE_SPACE)
        is_too_deep = found.entry.kind == "other" and stat.S_ISDIR(found.status.st_mode)
        if is_too_deep or (is_closed(found.entry) and os.geteuid()):
            return self._leave_out(path)
        try:
            return super().add(found)
        except OSError as error:
            if error.errno not in REPLACED:
                raise
            with suppress(FileNotFoundError):
                os.unlink(path, dir_fd=self.target)
            return self._leave_out(path)

    def _leave_out(self, path: str) -> None:
        self.unread.add(path)
        self.skip.add(path)


class _Look(Stage):
    """Its folder has no header, so no other command takes it for a stage."""

    def __init__(self, state: str, sandbox_id: str, folder: str, header: Header) -> None:
        self.id, self.state, self.folder = sandbox_id, state, folder
        self._adopt(replace(header, boot=""))  # nothing here need reach the disk


@contextmanager
def scratch_folder(state: str) -> Iterator[str]:
    """A stage's folder with no header, which is cleared away later if this process is killed."""
    os.makedirs(f"{state}/staged", 0o700, exist_ok=True)
    os.mkdir(folder := stage_path(state, name := new_id("sb")), 0o700)
    try:
        os.mkdir(f"{folder}/files", 0o700)
        yield folder
    finally:
        with suppress(FumehoodError):
            remove_stage(state, name)


@contextmanager
def staged_so_far(state: str, id: str, private: Sequence[HeldChange]) -> Iterator[tuple[Stage, list[str]]]:
    """The stage, and the paths that could not be read. `private` are the changes to its git settings."""
    real = Stage(state, id)
    with scratch_folder(state) as folder:
        look, start = _Look(state, id, folder, real.header), real.start
        look.manifest, look.git_files = real.manifest, real.git_files
        with (
            closing(os.open(f"{real.folder}/files", FOLDER)) as source,
            closing(os.open(f"{folder}/files", FOLDER)) as target,
        ):
            clone = _ChangedFiles(source, target, start)
            clone.fill()
            copy_notes(real.folder, folder, EARLIER)
            for change in private:
                name = change.path.removeprefix(f"{real.workspace}/")
                if isinstance(change.new, versions.Version):
                    with suppress(OSError):  # its folder has just been replaced
                        versions.replace(f"{folder}/files/{name}", change.new)
                        clone.unchanged.discard(name)
                    if change.base is not None and not real.lineage:
                        _keep_base(folder, change.path, change.base)
            clone.finish()
        copies, originals = clone.translated()
        manifest = {
            path: entry
            for path, entry in start.manifest.items()
            if path not in clone.unchanged and not within_any(path, clone.unread)
        }
        originals = {path: one for path, one in originals.items() if path in manifest}
        look.start = StageStart(manifest, copies, start.hidden, originals)
        yield look, sorted(clone.unread)


@contextmanager
def held_so_far(state: str, id: str, workspace: str, changes: Sequence[HeldChange]) -> Iterator[Stage]:
    """The changes to the private copies of files that the host runs."""
    with scratch_folder(state) as folder:
        top = held.top_of(workspace, changes)
        for change in changes:
            held.keep(change, f"{folder}/files{change.path[len(top.rstrip('/')) :]}")
            if change.base is not None:
                _keep_base(folder, change.path, change.base)
        listed = sorted(held.described(changes, top, f"{folder}/files"), key=lambda change: change.path)
        records.save(f"{folder}/changes", records.rows(listed))
        yield _Look(state, id, folder, Header(VERSION, top, policy=encoded_policy(Policy()), purpose="held"))


def _keep_base(folder: str, path: str, content: bytes) -> None:
    versions.replace(config_base_path(folder, path), versions.Version(0o100600, content))
