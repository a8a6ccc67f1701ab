"""The parts of an apply that are not renames: git's locks, and the times and attributes of what stays.

They are noted beside the journal, so that any process which completes the apply can do them.
"""

import os
import stat
import time
from contextlib import suppress

import msgspec

from fumehood.errors import ConflictError, FumehoodError
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import MISSING
from fumehood.workspace.staging import records

NAME = "finishing"
LOCK_WAIT_S = 5.0  # longer than a `git status` or `git add` holds the index


class Finishing(msgspec.Struct):
    token: str = ""  # the journal's
    locks: list[bytes] = []
    times: dict[bytes, tuple[int, int]] = {}  # the mtime that a file must still have, and its new one
    folders: dict[bytes, attributes.Attributes] = {}

    def save(self, folder: str) -> None:
        records.save(f"{folder}/{NAME}", self)

    def lock(self, workspace: str) -> None:
        """Takes git's locks. Each is a symlink, which is made in one step and names its owner."""
        deadline = time.monotonic() + LOCK_WAIT_S
        for path in map(os.fsdecode, self.locks):
            with suppress(FileNotFoundError), nofollow.holder(workspace, path) as (at, name):
                while not self._take(at, name):
                    if time.monotonic() > deadline:
                        raise ConflictError(
                            f"nothing was applied: git is at work on the host, and holds {path}",
                            "apply again when it has ended; if no git is running, remove that file",
                        )
                    time.sleep(0.01)

    def _take(self, at: int, name: str) -> bool:
        try:
            os.symlink(f"fumehood-{self.token}", name, dir_fd=at)
        except FileExistsError:
            return False
        except PermissionError:  # git could not take it either
            pass
        return True

    def unlock(self, workspace: str) -> None:
        for path in map(os.fsdecode, self.locks):
            with suppress(*MISSING), nofollow.holder(workspace, path) as (at, name):
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=at).st_mode)
                if is_link and os.readlink(name, dir_fd=at) == f"fumehood-{self.token}":
                    os.unlink(name, dir_fd=at)

    def complete(self, workspace: str) -> None:
        """Once every rename is in. Safe to repeat."""
        for path, (before, after) in records.decoded(self.times).items():
            with suppress(*MISSING, PermissionError), nofollow.holder(workspace, path) as (at, name):
                if (found := os.lstat(name, dir_fd=at)).st_mtime_ns % (1 << 63) == before:
                    os.utime(name, ns=(found.st_atime_ns, after), dir_fd=at, follow_symlinks=False)
        for path, wanted in records.decoded(self.folders).items():
            with suppress(*MISSING), nofollow.folder(workspace, path) as at:
                # Closed to others until the journal sets its mode.
                mode = os.fstat(at).st_mode & 0o7700 | 0o700
                nofollow.set_mode(at, mode)
                with nofollow.reopened(at) as fd:
                    attributes.write(fd, wanted, mode)


def load(folder: str, token: str) -> Finishing:
    try:
        found = records.load_if_there(f"{folder}/{NAME}", Finishing)
    except msgspec.DecodeError:
        raise FumehoodError(f"{folder}/{NAME} is damaged", "remove it, and try again") from None
    return found if found and found.token == token else Finishing()
