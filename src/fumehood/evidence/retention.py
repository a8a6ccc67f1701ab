"""Removes the logs whose time is up. A log's age counts from its last write.

A log with unapplied changes stays, whatever its `keep` says. Checkpoints and the service's results
go with their logs. So do discarded files, but never within 30 days.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.evidence.audit import SEAL
from fumehood.evidence.reader import (
    first_event,
    is_newer,
    is_running,
    lines_backwards,
    parse,
    stored_ids,
    stored_logs,
)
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
    for count, sandbox_id in enumerate(sorted(name for name in stored_ids(state) if name > reached), 1):
        with suppress(OSError):  # `fumehood prune` reports it
            if _remove_if_expired(state, sandbox_id, None):
                removed.add(sandbox_id)
        if count >= STEP and leaving():
            return sandbox_id
    with suppress(OSError):
        _prune_results(state, removed, time.time() - STALE_S)
        _prune_checkpoints(state, time.time() - LOGLESS_S)
        _prune_discarded(state)
    _prune_cancellations(state)
    return DONE


def prune(state: str, older_than: float | None = None) -> list[str]:
    """Removes logs by their own `keep`, or else all that are older than so many seconds. Returns the IDs."""
    now, removed, problems = time.time(), [], []
    for sandbox_id in stored_logs(state):
        try:
            if _remove_if_expired(state, sandbox_id, older_than):
                removed.append(sandbox_id)
        except FileNotFoundError:
            continue
        except OSError as error:
            problems.append(f"{log_path(state, sandbox_id)}: {cause(error)}")
    try:
        _prune_results(state, set(removed), now - (STALE_S if older_than is None else older_than))
        _prune_checkpoints(state, now - (LOGLESS_S if older_than is None else older_than))
        _prune_discarded(state)
    except OSError as error:
        problems.append(f"{error.filename}: {cause(error)}")
    _prune_cancellations(state)
    if problems:
        raise SetupError(
            f"removed {len(removed)} logs, but could not prune {len(problems)}, such as {problems[0]}",
            f"check the owners and modes in {state}",
        )
    return removed


def _prune_results(state: str, removed: set[str], cutoff: float) -> None:
    """A result whose log was not kept stays until `cutoff`, as a client may have yet to fetch it."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{state}/results") as results:
        for result in results:
            sandbox_id = result.name.partition(".")[0]
            with suppress(FileNotFoundError, SetupError):  # gone already, or not named for a sandbox
                logless = not os.path.exists(log_path(state, sandbox_id))
                if sandbox_id in removed or (logless and result.stat().st_mtime <= cutoff):
                    remove(result.path)


def _prune_checkpoints(state: str, cutoff: float) -> None:
    """A checkpoint whose log was not kept stays until `cutoff`, so that its run can still be undone."""
    with suppress(FileNotFoundError), os.scandir(f"{checkpoints_folder(state)}/runs") as records:
        for record in records:
            with suppress(FileNotFoundError, SetupError):  # gone already, or not named for a sandbox
                if not os.path.exists(log_path(state, record.name)) and record.stat().st_mtime <= cutoff:
                    remove_checkpoint(state, record.name)


def _prune_discarded(state: str) -> None:
    with suppress(FileNotFoundError), os.scandir(discarded_folder(state)) as folders:
        for folder in folders:
            with suppress(FileNotFoundError, SetupError):  # gone already, or not named for a sandbox
                logless = not os.path.exists(log_path(state, folder.name.partition(".")[0]))
                if logless and time.time() - folder.stat().st_mtime >= DISCARDED_S:
                    import shutil

                    shutil.rmtree(folder.path)


def remove_checkpoint(state: str, sandbox_id: str) -> None:
    """Its content is shared with other checkpoints, and goes in the next sweep."""
    if remove(checkpoint_path(state, sandbox_id)):
        os.close(create(unswept_path(state)))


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
        if is_running(file):
            return False
        if older_than is not None:
            return age >= older_than
        first = first_event(file) or {}
        keep = None if is_newer(first) else first.get("keep")
        if keep == "failures":
            last = parse(next(lines_backwards(file), b"")) or {}
            return last.get("type") == SEAL and last.get("failed") is False
        return keep == "never" or (isinstance(keep, int | float) and age >= keep)
