"""What a running sandbox has on disk, so that a later command can finish up if its supervisor is killed.

running/SUPERVISOR/      locked for as long as that supervisor has a sandbox here
    ID/record            the `RunRecord`
    ID/branches          each repository's ref files at the start
    ID/...               the private copies and stand-ins
"""

import _thread
import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from fumehood.errors import FumehoodError
from fumehood.evidence.state import create
from fumehood.ipc.plan import GitAccess, Project
from fumehood.policy.schema import Approvals, Audit
from fumehood.workspace.files.host import list_names
from fumehood.workspace.files.tree import FOLDER
from fumehood.workspace.git.branches import Branches
from fumehood.workspace.project.config import ConfigCopy
from fumehood.workspace.project.copies import FileCopy

VERSION = 2


class _Versioned(msgspec.Struct):
    version: int


class RunRecord(_Versioned, kw_only=True):
    version: int = VERSION
    id: str
    began: int  # in nanoseconds, by the clock that stamps files
    workspace: str
    is_staged: bool
    project: Project
    mounts: dict[str, str]  # the kind of each, by its target
    access: GitAccess | None = None  # from version 2
    approvals: Approvals
    audit: Audit
    tips: dict[str, list[str]] = {}  # version 1 has these in place of the `branches` file
    copies: list[FileCopy | ConfigCopy] = []
    todos: list[tuple[int, ...]] = []  # the stamps of the rebases that were under way
    unmasked: list[str] = []  # where a mask was lost, and the run may have written

    def git_access(self) -> GitAccess:
        return self.access or GitAccess(readable=tuple(map(os.fsencode, self.project.git_dirs)))


def save(folder: str, record: RunRecord) -> None:
    with open(create(f"{folder}/record.new", os.O_TRUNC), "wb") as file:
        file.write(msgspec.msgpack.encode(record))
    os.rename(f"{folder}/record.new", f"{folder}/record")


def load(folder: str) -> RunRecord | None:
    """None if the sandbox never started, or has finished. DecodeError if the record is damaged."""
    try:
        with open(f"{folder}/record", "rb") as file:
            data = file.read()
        if msgspec.msgpack.decode(data, type=_Versioned).version > VERSION:
            raise FumehoodError(f"{folder} is from a newer Fumehood", "upgrade Fumehood")
        return msgspec.msgpack.decode(data, type=RunRecord)
    except (FileNotFoundError, NotADirectoryError):
        return None


def save_branches(folder: str, branches: Mapping[str, Branches]) -> None:
    """Apart from the record, which is saved often: packed-refs can be large."""
    with open(create(f"{folder}/branches", os.O_TRUNC), "wb") as file:
        file.write(msgspec.msgpack.encode(branches))


def load_branches(folder: str, record: RunRecord) -> dict[str, Branches]:
    """Where they are lost, nothing is trusted and every commit is searched."""
    with suppress(FileNotFoundError, msgspec.DecodeError), open(f"{folder}/branches", "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=dict[str, Branches])
    common_dirs = (repository.common_dir for repository in record.project.repositories)
    return {common_dir: Branches(tips=record.tips.get(common_dir, [])) for common_dir in common_dirs}


def others(state: str, id: str) -> Iterator[tuple[str, RunRecord]]:
    """The folders and records of the other sandboxes that have yet to finish."""
    for supervisor in _names(f"{state}/running"):
        for name in _names(f"{state}/running/{supervisor}"):
            with suppress(msgspec.DecodeError):  # an orphan's, which the next launch reports
                if name != id and (record := load(folder := f"{state}/running/{supervisor}/{name}")):
                    yield folder, record


def _names(folder: str) -> list[str]:
    return [name for name in list_names(folder) if not name.startswith(".")]


class _Claim:
    def __init__(self, state: str) -> None:
        name, self.users = os.urandom(8).hex(), 0
        self.path = f"{state}/running/{name}"
        with suppress(FileExistsError):
            os.mkdir(f"{state}/running", 0o700)
        os.mkdir(unseen := f"{state}/running/.{name}", 0o700)  # until it is locked
        self.fd = os.open(unseen, FOLDER)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        os.rename(unseen, self.path)


_claims: dict[str, _Claim] = {}  # by state folder
_claiming = _thread.allocate_lock()


def claim_folder(state: str, id: str) -> str:
    with _claiming:
        claim = _claims[state] = _claims.get(state) or _Claim(state)
        os.mkdir(folder := f"{claim.path}/{id}", 0o700)
        claim.users += 1
    return folder


def release_folder(state: str) -> None:
    """Drops the lock with the last sandbox. A later command finishes any run whose folder remains."""
    with _claiming:
        claim = _claims[state]
        claim.users -= 1
        if not claim.users:
            with suppress(OSError):
                os.rmdir(claim.path)
            os.close(_claims.pop(state).fd)
