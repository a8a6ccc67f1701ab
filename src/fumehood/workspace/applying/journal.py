"""Makes an apply all or nothing. The journal is on disk before the workspace is touched.

Each step's new content is made under a spare name beside its place, and the old is kept under another
until every step is in. Until the journal says `done`, recovery undoes; after that, it only tidies.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from fumehood.errors import ConflictError, FumehoodError
from fumehood.workspace.applying import finishing
from fumehood.workspace.files import durable, nofollow
from fumehood.workspace.files.tree import MISSING
from fumehood.workspace.files.wording import first_few
from fumehood.workspace.staging import JOURNAL, RESTORED

VERSION = 1


class HostChanged(ConflictError):
    """The host changed a path during the apply. That need not be a conflict, so it is tried again."""


class Step(msgspec.Struct):
    """One rename. It stands for everything beneath the path too."""

    path: str
    old: str  # fingerprints; "" for nothing
    new: str = ""


class Journal(msgspec.Struct):
    folder: str
    workspace: str
    token: str
    steps: list[Step]
    opened: dict[str, int]  # read-only folders that must be written, with their modes
    modes: dict[str, int]  # what folders get at the end
    seen: dict[str, list[int]]  # each touched entry, as `status_of` saw it
    done: bool = False
    version: int = VERSION

    def save(self) -> None:
        write_durably(self.folder, JOURNAL, msgspec.to_builtins(self))

    def spare(self, index: int) -> str:
        return f".fumehood-{self.token}-{index}"

    @contextmanager
    def place(self, index: int) -> Iterator[tuple[int, str, str, str]]:
        """The step's folder, its name there, and the spare names for the new and the old."""
        spare = self.spare(index)
        with nofollow.holder(self.workspace, self.steps[index].path) as (at, name):
            yield at, name, f"{spare}.new", f"{spare}.old"

    def commit(self) -> None:
        """Puts the prepared content in place. After an error, call `undo`."""
        self._flush()
        finishing.load(self.folder, self.token).lock(self.workspace)
        self._check(moved=False)
        for index, step in enumerate(self.steps):
            with self.place(index) as (at, name, new, old):
                if step.old:
                    _keep(at, name, old, replaced_by=new if step.new else None)
                elif nofollow.status(at, name):
                    raise conflict([step.path], HostChanged)
                if step.new:
                    _rename(at, new, name)
        self._check(moved=True)  # a program that had a file open could have written meanwhile
        self._flush()
        self.done = True
        self.save()

    def tidy(self) -> None:
        last = finishing.load(self.folder, self.token)
        last.unlock(self.workspace)
        for index in range(len(self.steps)):
            with suppress(*MISSING), self.place(index) as (at, _, _, old):
                nofollow.remove(at, old)
        last.complete(self.workspace)
        self.set_modes(self.opened | self.modes)
        self._flush()

    def undo(self) -> None:
        """Safe to repeat, from any point. Never overwrites what the host has written since."""
        for index, step in reversed(list(enumerate(self.steps))):
            with suppress(*MISSING), self.place(index) as (at, name, new, old):
                if step.new and not nofollow.status(at, new) and nofollow.fingerprint(at, name) == step.new:
                    _rename(at, name, new)
                kept, there = nofollow.status(at, old), nofollow.status(at, name)
                if kept and not there:
                    _rename(at, old, name)
                elif kept and there and not os.path.samestat(kept, there):
                    raise ConflictError(
                        f"an interrupted apply cannot be undone: {step.path} was edited since",
                        f"move it aside and try again; what it was before is beside it, as {old}",
                    )
                elif there and step.new and not step.old and not nofollow.status(at, new):
                    raise ConflictError(
                        f"an interrupted apply cannot be undone: {step.path} was added, and edited since",
                        "move it aside and try again",
                    )
                nofollow.remove(at, old)
                nofollow.remove(at, new)
        finishing.load(self.folder, self.token).unlock(self.workspace)
        self.set_modes(self.opened)
        self._flush()
        # Renames and links change a file's ctime. The next apply must not take that for the host's work.
        now = {path: status_of(self.workspace, path) for path in self.seen}
        same = {path: found for path, found in now.items() if found[:-1] == self.seen[path][:-1]}
        write_durably(self.folder, RESTORED, restored(self.folder) | same)
        os.unlink(f"{self.folder}/{JOURNAL}")

    def set_modes(self, modes: dict[str, int]) -> None:
        for path in sorted(modes, reverse=True):  # the deepest first, while it can be reached
            with suppress(*MISSING), nofollow.folder(self.workspace, path) as at:
                nofollow.set_mode(at, modes[path])

    def _check(self, moved: bool) -> None:
        for index, step in enumerate(self.steps):
            with suppress(*MISSING), self.place(index) as (at, name, _, old):
                if nofollow.fingerprint(at, old if moved else name) == step.old:
                    continue
            raise conflict([step.path], HostChanged)

    def _flush(self) -> None:
        """Makes the renames durable, and for a large apply the content too."""
        disks = set()
        for path in {os.path.dirname(step.path) for step in self.steps}:
            with (
                suppress(*MISSING, PermissionError),
                nofollow.folder(self.workspace, path) as at,
                nofollow.reopened(at) as fd,
            ):
                if len(self.seen) <= durable.MANY:
                    os.fsync(fd)
                elif (disk := os.fstat(fd).st_dev) not in disks:
                    disks.add(disk)
                    durable.flush_disk(fd)


def _rename(at: int, source: str, target: str) -> None:
    os.rename(source, target, src_dir_fd=at, dst_dir_fd=at)


def _keep(at: int, name: str, old: str, replaced_by: str | None) -> None:
    """Keeps the old entry as `old`: by a hard link where that works, so that the name is never missing."""
    if replaced_by and not stat.S_ISDIR(os.lstat(replaced_by, dir_fd=at).st_mode):
        with suppress(OSError):  # a folder, another user's file, or a disk without links
            return os.link(name, old, src_dir_fd=at, dst_dir_fd=at, follow_symlinks=False)
    return _rename(at, name, old)


def status_of(workspace: str, path: str) -> list[int]:
    if not (there := nofollow.look(workspace, path)):
        return []
    found = there[0]
    return [found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def conflict(paths: list[str], kind: type[ConflictError] = ConflictError) -> ConflictError:
    return kind(
        f"nothing was applied: the host has changed {first_few(paths, 10)} since the run began",
        "run the command again, or name the other paths: `fumehood apply ID PATH...`",
    )


def write_durably(folder: str, name: str, data: object) -> None:
    durable.write(f"{folder}/{name}", json.dumps(data).encode())  # json keeps names that are not UTF-8


def restored(folder: str) -> dict[str, list[int]]:
    """The entries as the last undo left them."""
    try:
        with open(f"{folder}/{RESTORED}") as file:
            return dict(json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return {}  # which can only make an apply refuse


def load(folder: str) -> Journal | None:
    path = f"{folder}/{JOURNAL}"
    try:
        with open(path) as file:
            data = json.load(file)
        if data["version"] != VERSION:
            raise FumehoodError(f"{path} was written by a newer Fumehood", "upgrade Fumehood")
        return Journal(**{**data, "folder": folder, "steps": [Step(**step) for step in data["steps"]]})
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError):
        raise FumehoodError(
            f"the journal {path} is damaged",
            "look for .fumehood-*.old in the workspace, which hold the earlier content; then remove it",
        ) from None
