"""One run's staged changes, in <state>/staged/<sandbox id>.

stage     the version, the workspace and the policy; written last and removed first
manifest  the host's entries when the run began
files/    the overlay's upper layer (with work/), or the copy
changes   the list, once the run has ended in good order
rest      during an apply of some paths: the list that will be left
modes     the true modes of what had to be opened up to be read
"""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, Self, TypeVar

import msgspec
from msgspec.structs import replace

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.reader import is_running
from fumehood.evidence.state import cause, has_stage, log_path, remove, stage_path
from fumehood.kernel.mount import open_exactly
from fumehood.policy import Policy
from fumehood.workspace import durable
from fumehood.workspace.changes import Change, Modes, Start, find_changes
from fumehood.workspace.copy import Copy
from fumehood.workspace.recovery import JOURNAL
from fumehood.workspace.tree import FOLDER, Entry, Kind, closing, open_file, remove_tree, walk

VERSION = 1
STALE_S = 3600
T = TypeVar("T")
# All that a staged run changed; what a live run changed of the files that the host runs; a run taken back.
Purpose = Literal["staged", "held", "undo"]
# Names need not be UTF-8, so they are stored as bytes.
Stored = tuple[Kind, int, int, bytes | None, tuple[int, ...]]
Changes = list[tuple[bytes, Stored | None, Stored | None]]


class _Manifest(NamedTuple):
    entries: dict[bytes, Stored]
    copies: dict[bytes, tuple[int, ...]]


class _Versioned(msgspec.Struct):
    version: int


class _Header(_Versioned):
    workspace: str = ""
    overlay: bool = False
    hidden: tuple[str, ...] = ()
    git_controls: tuple[bytes, ...] = ()
    policy: msgspec.Raw = msgspec.Raw()  # read last: only `apply` needs it
    purpose: Purpose = "staged"


class Stage:
    """The changes of a run that has ended."""

    def __init__(self, state: str, sandbox_id: str) -> None:
        self.id, self.folder = sandbox_id, stage_path(state, sandbox_id)
        self.state, self._lock = state, -1
        with self._reading():
            if _load(f"{self.folder}/stage", _Versioned).version > VERSION:  # the rest may have any shape
                raise FumehoodError(f"the changes of {self.id} are from a newer Fumehood", "upgrade Fumehood")
            self._header = _load(f"{self.folder}/stage", _Header)
        self.workspace, self.purpose = self._header.workspace, self._header.purpose
        self.git_controls = tuple(map(os.fsdecode, self._header.git_controls))
        """Paths in the workspace, present or not, that steered the host's git when the run began."""

    @classmethod
    def open(cls, state: str, sandbox_id: str, *, lock: bool = True) -> Self:
        """Without the lock, for a look at changes that someone may be applying."""
        none = FumehoodError(
            f"{sandbox_id} has no staged changes",
            "it changed nothing, was applied or discarded, or did not run with --mode staged",
        )
        if not has_stage(state, sandbox_id):
            raise none
        if _is_running(state, sandbox_id):
            raise FumehoodError(
                f"{sandbox_id} is still running", f"wait for it, or run `fumehood cancel {sandbox_id}`"
            )
        stage = cls(state, sandbox_id)
        if lock:
            with stage._reading():
                stage._lock = os.open(stage.folder, FOLDER)
            try:
                fcntl.flock(stage._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                stage.close()
                raise FumehoodError(
                    f"the changes of {sandbox_id} are in use by another command", "try again when it ends"
                ) from None
            if not has_stage(state, sandbox_id):
                stage.close()
                raise none
        return stage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        lock, self._lock = self._lock, -1
        if lock >= 0:
            with closing(lock), suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that another thread forked may have a copy

    @property
    def policy(self) -> Policy:
        """As at the run, without the values of variables."""
        with self._reading():
            return msgspec.msgpack.decode(self._header.policy, type=Policy)

    def changes(self) -> list[Change]:
        """Sorted by path. A removed folder brings all that was beneath it."""
        with self._reading():
            if os.path.exists(f"{self.folder}/changes"):
                return [
                    Change(os.fsdecode(path), old and _entry(old), new and _entry(new))
                    for path, old, new in _load(f"{self.folder}/changes", Changes)
                ]
            entries, copies = _load(f"{self.folder}/manifest", _Manifest)
            start = Start(
                {os.fsdecode(path): _entry(entry) for path, entry in entries.items()},
                {os.fsdecode(path): identity for path, identity in copies.items()},
                set(self._header.hidden),
            )
            files, modes = f"{self.folder}/files", Modes(f"{self.folder}/modes")
            return find_changes(files, self.workspace, start, modes, overlay=self._header.overlay)

    def open_new(self, change: Change) -> int:
        """A descriptor for reading the staged regular file."""
        with self._reading(), closing(os.open(f"{self.folder}/files", FOLDER)) as top:
            return open_file(top, change.path)

    def expect_rest(self, rest: Sequence[Change]) -> None:
        """Before an apply: notes what will still be staged once it has gone through."""
        if rest:
            _save(f"{self.folder}/rest", _rows(rest))
        else:
            durable.remove(f"{self.folder}/rest")

    def discard(self) -> None:
        remove_stage(self.state, self.id)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, msgspec.DecodeError) as error:
            raise FumehoodError(
                f"cannot read the changes of {self.id}: {cause(error)}",
                f"look in {self.folder}/files for what you need, then remove {self.folder}",
            ) from None


class ForeignGroup(Exception):
    """Names a path of the caller's that an overlay could not change: the sandbox maps only one group."""


def begin(
    state: str,
    sandbox_id: str,
    workspace: str,
    policy: Policy,
    *,
    overlay: bool,
    hidden: Mapping[str, bool],
    git_controls: Sequence[str] = (),
) -> list[str]:
    """Makes the stage, and returns the paths that could not be copied. It walks the whole workspace."""
    folder = stage_path(state, sandbox_id)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.mkdir(folder, 0o700)
    try:
        os.mkdir(f"{folder}/files")
        with (
            closing(open_exactly(workspace, os.O_DIRECTORY)) as host,
            closing(os.open(f"{folder}/files", FOLDER)) as files,
        ):
            copy = Copy(host, files)
            if overlay:
                os.mkdir(f"{folder}/work")
                manifest = _survey(host, set(hidden))
            else:
                copy.fill(hidden)
                manifest = copy.manifest
            os.chmod(files, os.fstat(host).st_mode & 0o1777)
        entries = {os.fsencode(path): _stored(entry) for path, entry in manifest.items()}
        _save(f"{folder}/manifest", (entries, {os.fsencode(p): same for p, same in copy.copies.items()}))
        encoded = _encoded(policy)
        controls = tuple(map(os.fsencode, git_controls))
        _save(f"{folder}/stage", _Header(VERSION, workspace, overlay, tuple(hidden), controls, encoded))
    except BaseException:
        with suppress(FumehoodError):
            remove_stage(state, sandbox_id)
        raise
    return copy.left_out


def files_folder(state: str, sandbox_id: str) -> str:
    """Makes the folder in which the caller of `assemble` puts new content, each file at its own path."""
    os.makedirs(f"{state}/staged", 0o700, exist_ok=True)
    os.makedirs(files := f"{stage_path(state, sandbox_id)}/files", 0o700, exist_ok=True)
    return files


def assemble(
    state: str, sandbox_id: str, top: str, policy: Policy, changes: Sequence[Change], purpose: Purpose
) -> None:
    """Makes a stage of changes that were not found in a workload's own tree. Paths start at `top`."""
    folder = stage_path(state, sandbox_id)
    _flush(files_folder(state, sandbox_id), changes)
    _save(f"{folder}/changes", _rows(sorted(changes, key=lambda change: change.path)))
    _save(f"{folder}/stage", _Header(VERSION, top, policy=_encoded(policy), purpose=purpose))


def _flush(files: str, changes: Sequence[Change]) -> None:
    regular = [c.path for c in changes if c.new and c.new.kind == "file"]
    try:
        durable.flush_paths(files, regular, [c.path for c in changes if c.new and c.new.kind != "file"])
    except (PermissionError, FileNotFoundError):  # a file is closed to its owner, or a folder is only listed
        with closing(os.open(files, FOLDER)) as fd:
            durable.flush_disk(fd)
    durable.flush_folder(os.path.dirname(os.path.dirname(files)))


def _encoded(policy: Policy) -> msgspec.Raw:
    policy = replace(policy, env=replace(policy.env, set=dict.fromkeys(policy.env.set, "")))
    return msgspec.Raw(msgspec.msgpack.encode(policy))


def _rows(changes: Sequence[Change]) -> Changes:
    return [(os.fsencode(path), old and _stored(old), new and _stored(new)) for path, old, new in changes]


def _survey(host: int, hidden: set[str]) -> dict[str, Entry]:
    manifest, uid, gid = {}, os.geteuid(), os.getegid()
    for found in walk(host, hidden, live=True):
        if found.status.st_uid == uid and found.status.st_gid != gid:
            raise ForeignGroup(found.path)
        manifest[found.path] = found.entry
    return manifest


def settle(state: str, sandbox_id: str) -> int:
    """For a run that has just ended: fixes its list of changes, and counts them. An empty stage goes."""
    stage = Stage(state, sandbox_id)
    if not (changes := stage.changes()):
        stage.discard()
        return 0
    with suppress(OSError):  # on a full disk, the list is worked out again when it is needed
        _flush(f"{stage.folder}/files", changes)
        _save(f"{stage.folder}/changes", _rows(changes))
    return len(changes)


def drop_applied(state: str, sandbox_id: str) -> None:
    """After an apply has gone through: keeps the rest, or else removes the stage. Safe to repeat."""
    folder = stage_path(state, sandbox_id)
    if not os.path.exists(f"{folder}/rest"):
        return remove_stage(state, sandbox_id)
    _save(f"{folder}/changes", _load(f"{folder}/rest", Changes))
    durable.remove(f"{folder}/{JOURNAL}")  # before the rest goes, or recovery would remove the stage
    durable.remove(f"{folder}/rest")


def remove_stage(state: str, sandbox_id: str) -> None:
    folder = stage_path(state, sandbox_id)
    try:
        remove(f"{folder}/stage")  # first, so that half a stage is never taken for a whole one
        if os.path.lexists(folder):
            remove_tree(folder)
    except OSError as error:
        raise SetupError(f"cannot remove {folder}: {cause(error)}", "remove it yourself") from None


def sweep(state: str) -> None:
    """Removes what a killed process left half made or half removed."""
    for name in os.listdir(f"{state}/staged"):
        with suppress(OSError, FumehoodError):
            stale = time.time() - os.lstat(stage_path(state, name)).st_mtime > STALE_S
            if stale and not has_stage(state, name) and not _is_running(state, name):
                remove_stage(state, name)


def _is_running(state: str, sandbox_id: str) -> bool:
    try:
        with open(log_path(state, sandbox_id), "rb") as log:
            return is_running(log)
    except FileNotFoundError:
        return False


def _stored(entry: Entry) -> Stored:
    kind, mode, size, target, identity = entry
    return kind, mode, size, None if target is None else os.fsencode(target), identity


def _entry(stored: Stored) -> Entry:
    kind, mode, size, target, identity = stored
    return Entry(kind, mode, size, None if target is None else os.fsdecode(target), identity)


def _save(path: str, content: object) -> None:
    durable.write(path, msgspec.msgpack.encode(content))


def _load(path: str, shape: type[T]) -> T:
    with open(path, "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=shape)
