"""Keeps changes to the files that the host runs as a stage, where they wait for `apply`."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from fumehood.errors import FumehoodError
from fumehood.evidence.state import cause, has_stage
from fumehood.kernel.mount import open_exactly
from fumehood.model import new_id
from fumehood.policy import Policy
from fumehood.supervisor.planning.secrets import listed
from fumehood.supervisor.project.change import Held
from fumehood.workspace import host_run, places, stage, versions
from fumehood.workspace.changes import Change
from fumehood.workspace.config_changes import keep_base
from fumehood.workspace.tree import Entry, closing, entry_of

ASIDE = ".fumehood-held"  # no tool runs a file with this ending


def hold(state: str, id: str, workspace: str, policy: Policy, changes: Sequence[Held]) -> str:
    """Takes the changes off the host, once they are safe in a stage. Returns what to tell the user."""
    changes = sorted({held.path: held for held in changes}.values(), key=lambda held: held.path)
    names = listed([held.path for held in changes], workspace)
    top = os.path.commonpath([workspace, *(os.path.dirname(held.path) for held in changes)])
    id = new_id("sb") if has_stage(state, id) else id
    on_host = [held for held in changes if held.new == held.path]
    try:
        files = stage.files_folder(state, id)
        for held in changes:
            _keep(held, files + held.path[len(top.rstrip("/")) :])
            if held.base is not None:
                keep_base(state, id, held.path, held.base)
        stage.assemble(state, id, top, policy, _described(changes, top, files), "held")
    except (OSError, FumehoodError) as error:
        with suppress(FumehoodError):
            stage.remove_stage(state, id)
        stuck = [held.path for held in on_host if not _take_off(held, aside=True)]
        return (
            f"Changes to files that the host runs ({names}) could not be kept for review: {cause(error)}. "
            f"New files were renamed to end in {ASIDE}, and other changes are lost.{_stuck(stuck, workspace)}"
        )
    stuck = [held.path for held in on_host if not _take_off(held, aside=False)]
    if on_host:  # again, now that the host is as `apply` will find it
        stage.assemble(state, id, top, policy, _described(changes, top, files), "held")
    return (
        f"Changes to files that the host runs wait for your review: {names}. `fumehood diff {id}` shows "
        f"them, and `fumehood apply {id}` puts them in place, with any that you made meanwhile."
        f"{_stuck(stuck, workspace)}"
    )


def _stuck(paths: list[str], workspace: str) -> str:
    return f" STILL IN PLACE, so read them now: {listed(paths, workspace)}." if paths else ""


def _keep(held: Held, target: str) -> None:
    version = versions.read(held.new) if isinstance(held.new, str) else held.new
    if version is None:
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    versions.create(target, version._replace(mode=version.mode | 0o400))
    if isinstance(held.new, str) and stat.S_ISREG(version.mode):
        with (
            closing(places.open_file("/", held.new)) as source,
            open(target, "r+b" if version.mode & 0o200 else "rb") as copy,
        ):
            if not version.is_whole:
                copy.truncate(0)
                places.content_hash(source, copy_to=copy.fileno())
            found = os.fstat(source)
            os.utime(copy.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))


def _described(changes: Sequence[Held], top: str, files: str) -> list[Change]:
    found: dict[str, Change] = {}
    for held in changes:
        path = held.path[len(top.rstrip("/")) + 1 :]
        old, new = _entry(top, path), _entry(files, path)
        if old or new:
            found[path] = Change(path, old, new and new._replace(identity=()))
        while new and (path := os.path.dirname(path)) and not _entry(top, path):
            found[path] = Change(path, None, Entry("dir", 0o755, 0, None, ()))
    return list(found.values())


def _entry(top: str, path: str) -> Entry | None:
    there = places.look(top, path)
    return there and entry_of(*there)


def _take_off(held: Held, aside: bool) -> bool:
    folder, name = os.path.split(held.path)
    try:
        with _writable(folder) as at:
            if aside:
                os.rename(name, name + ASIDE, src_dir_fd=at, dst_dir_fd=at)
            try:
                versions.replace(held.path, held.left)
            except OSError:  # a full disk still lets it go
                versions.replace(held.path, None)
    except OSError:
        return False
    with suppress(OSError):
        while host_run.reason(folder):
            os.rmdir(folder)
            folder = os.path.dirname(folder)
    return True


@contextmanager
def _writable(folder: str) -> Iterator[int]:
    """A run can take away the owner's right to write."""
    with closing(open_exactly(folder, os.O_DIRECTORY)) as at:
        mode = stat.S_IMODE(os.fstat(at).st_mode)
        if mode & 0o300 != 0o300:
            places.set_mode(at, mode | 0o300)
        try:
            yield at
        finally:
            if mode & 0o300 != 0o300:
                places.set_mode(at, mode)
