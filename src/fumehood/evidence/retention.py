"""Removes the logs whose time is up. A log's age counts from its last write.

A log with unapplied changes stays, whatever its `keep` says. Checkpoints, names, output and the
service's results go with their logs. So do discarded files, but never within 30 days.
"""

import fcntl
import os
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.evidence import names, reader
from fumehood.evidence.audit import SEAL
from fumehood.evidence.output import output_folder
from fumehood.evidence.state import (
    cause,
    checkpoint_path,
    checkpoints_folder,
    create,
    discarded_folder,
    has_stage,
    log_path,
    remove,
    unswept_path,
)
from fumehood.ipc.joining import sockets_folder

INTERVAL_S = 3600
STALE_S = 3600  # an empty log or a cancellation request this old has no owner any more
LOGLESS_S = 86400  # how long a run can be undone if its log was not to be kept
DISCARDED_S = 30 * 86400  # the least that discarded files are kept: some may be the user's own
STEP = 32  # the fewest logs that a pass checks: more than a run adds, and quick to check
DONE = "\n"  # in the file `pruned`, which otherwise holds the ID that an unfinished pass has reached


def prune_if_due(state: str, leaving: Callable[[], bool] = lambda: False) -> None:
    """Prunes if no process has in the last hour. Never raises: no run should fail over housekeeping.

    Once the process is `leaving`, the rest is left to the next, so that no exit waits for thousands of logs.
    """
    with suppress(OSError, SetupError):
        # No folder is made: a state folder that was removed must stay removed.
        stamp = os.open(f"{state}/pruned", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(stamp, fcntl.LOCK_EX | fcntl.LOCK_NB)
            reached = os.read(stamp, 256).decode(errors="replace")
            if reached != DONE or abs(time.time() - os.fstat(stamp).st_mtime) >= INTERVAL_S:
                reached = _prune_after(state, reached, leaving)
                os.ftruncate(stamp, os.pwrite(stamp, reached.encode(), 0))
        finally:
            os.close(stamp)


def _prune_after(state: str, reached: str, leaving: Callable[[], bool]) -> str:
    removed = set()
    for count, sandbox_id in enumerate(
        sorted(name for name in reader.stored_ids(state) if name > reached), 1
    ):
        with suppress(OSError):  # `fumehood prune` reports it
            if _remove_if_expired(state, sandbox_id, None):
                removed.add(sandbox_id)
        if count >= STEP and leaving():
            return sandbox_id
    with suppress(OSError):
        _prune_orphans(state, removed, None)
    _prune_cancellations(state)
    return DONE


def prune(state: str, older_than: float | None = None) -> list[str]:
    """Removes logs by their own `keep`, or else all that are older than so many seconds. Returns the IDs."""
    removed, problems = [], []
    for sandbox_id in reader.stored_logs(state):
        try:
            if _remove_if_expired(state, sandbox_id, older_than):
                removed.append(sandbox_id)
        except FileNotFoundError:
            continue
        except OSError as error:
            problems.append(f"{log_path(state, sandbox_id)}: {cause(error)}")
    try:
        _prune_orphans(state, set(removed), older_than)
    except OSError as error:
        problems.append(f"{error.filename}: {cause(error)}")
    _prune_cancellations(state)
    if problems:
        raise SetupError(
            f"removed {len(removed)} logs, but could not prune {len(problems)}, such as {problems[0]}",
            f"check the owners and modes in {state}",
        )
    return removed


def _prune_orphans(state: str, removed: set[str], older_than: float | None) -> None:
    """Removes the results, checkpoints and discarded files that have outlived their logs."""
    result_age, checkpoint_age = (STALE_S, LOGLESS_S) if older_than is None else (older_than, older_than)
    with suppress(NotADirectoryError):  # a client may have yet to fetch a result whose log was not kept
        for result in _orphans(state, f"{state}/results", result_age, removed):
            remove(result.path)
    for part in _orphans(state, output_folder(state), 0):
        remove(part.path)
    _prune_names(state)
    prune_sockets(state)
    for record in _orphans(state, f"{checkpoints_folder(state)}/runs", checkpoint_age):
        with suppress(FileNotFoundError, SetupError):  # not a whole ID
            remove_checkpoint(state, record.name)
    for folder in _orphans(state, discarded_folder(state), DISCARDED_S):
        import shutil

        with suppress(FileNotFoundError):
            shutil.rmtree(folder.path)


def _orphans(state: str, folder: str, age: float, removed: Container[str] = ()) -> Iterator[os.DirEntry[str]]:
    """Entries whose sandbox has no log: at once if that was just `removed`, and otherwise from `age` on."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            sandbox_id = entry.name.partition(".")[0]
            with suppress(FileNotFoundError, SetupError):  # gone already, or not named for a sandbox
                logless = not os.path.exists(log_path(state, sandbox_id))
                if sandbox_id in removed or (logless and time.time() - entry.stat().st_mtime >= age):
                    yield entry


def remove_checkpoint(state: str, sandbox_id: str) -> None:
    """Its content is shared with other checkpoints, and goes in the next sweep."""
    if remove(checkpoint_path(state, sandbox_id)):
        os.close(create(unswept_path(state)))


def _prune_names(state: str) -> None:
    with suppress(FileNotFoundError):
        for name in filter(names.is_name, os.listdir(f"{state}/names")):
            with suppress(BlockingIOError, SetupError):
                names.remove_if_unused(state, name)


def prune_sockets(state: str) -> None:
    """Removes those of supervisors that were killed. One is made only once its log is locked."""
    with suppress(FileNotFoundError), os.scandir(sockets_folder(state)) as sockets:
        for entry in sockets:
            with suppress(OSError, SetupError):
                if not reader.is_sandbox_running(state, entry.name):
                    remove(entry.path)


def _prune_cancellations(state: str) -> None:
    with suppress(OSError), os.scandir(f"{state}/mail") as requests:
        for request in requests:
            if time.time() - request.stat().st_mtime > STALE_S:
                remove(request.path)


def _remove_if_expired(state: str, sandbox_id: str, older_than: float | None) -> bool:
    found = os.stat(path := log_path(state, sandbox_id))
    age = time.time() - found.st_mtime
    expired = _expired(path, age, older_than) if found.st_size else age > STALE_S
    if not expired or has_stage(state, sandbox_id):
        return False
    remove_checkpoint(state, sandbox_id)
    return remove(path)


def _expired(path: str, age: float, older_than: float | None) -> bool:
    with open(path, "rb") as file:
        if reader.is_running(file):
            return False
        if older_than is not None:
            return age >= older_than
        first = reader.first_event(file) or {}
        keep = None if reader.is_newer(first) else first.get("keep")
        if keep == "failures":
            last = reader.parse(next(reader.lines_backwards(file), b"")) or {}
            return last.get("type") == SEAL and last.get("failed") is False
        return keep == "never" or (isinstance(keep, int | float) and age >= keep)
