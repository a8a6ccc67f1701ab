"""Takes a run's two snapshots: before its first command starts, and when its sandbox has ended."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import ELSEWHERE, cause, create, unswept_path
from fumehood.policy.units import parse_size
from fumehood.workspace.checkpoint import record as records
from fumehood.workspace.checkpoint.blobs import Blobs, opened
from fumehood.workspace.checkpoint.coverage import OR_WITHOUT, Coverage, LaterCoverage
from fumehood.workspace.checkpoint.record import Record, Scope
from fumehood.workspace.checkpoint.scan import Scan
from fumehood.workspace.checkpoint.snapshot import Snapshot, Tree, changed_paths

LIMIT_VARIABLE = "FUMEHOOD_CHECKPOINT_SPACE"
DEFAULT_LIMIT = 10 << 30
RESERVE = 64 << 20  # bytes of the disk that are left for the run and its log
SLOW_SECONDS = 0.5  # before progress is shown
SLOW_FILES, SLOW_BYTES = 1000, 64 << 20  # to read, past which a supervisor that is leaving may not finish
Progress = Callable[[str, bool], object]  # hears how far a slow checkpoint is, and whether it is done


def space_limit(environ: Mapping[str, str]) -> int:
    try:
        return parse_size(environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT, least=1 << 20)
    except FumehoodError as error:
        raise SetupError(f"{LIMIT_VARIABLE}: {error.message}", error.remedy) from None


def begin(
    state: str, sandbox_id: str, scope: Scope, keep: float | str, limit: int, progress: Progress | None = None
) -> None:
    """Raises if it cannot cover the scope."""
    try:
        with opened(state) as blobs:
            meter = _Meter(progress)
            scan = meter.scan = Scan(blobs, Coverage(blobs, scope), meter.tick)
            try:
                scan.walk_as_before()
                meter.total = sum(file.cost for file in scan.unread())
                _require_room(blobs, scope, meter.total, limit)
                scan.read()
                before = scan.save().save(blobs)
            finally:
                meter.close()
            Record(sandbox_id, scope, time.time_ns(), limit, keep, before).save(blobs)
    except OSError as error:
        with suppress(OSError):
            os.close(create(unswept_path(state)))  # what it has stored so far is of no use
        place = f"{error.filename}: " if isinstance(error.filename, str) else ""
        raise SetupError(
            f"cannot take a checkpoint: {place}{cause(error)}", f"put that right, {OR_WITHOUT}"
        ) from None


def conclude(state: str, sandbox_id: str) -> int | None:
    """Records how the run left things. Returns the number of changed paths, if it recorded them."""
    with opened(state) as blobs:
        if not (record := records.load(state, sandbox_id)) or record.after:
            return None
        before = Snapshot.load(blobs, record.before)
        scan = Scan(blobs, LaterCoverage(blobs, record, before))
        scan.walk()
        costs = [file.cost for file in scan.unread()]
        if len(costs) > SLOW_FILES or sum(costs) > SLOW_BYTES:
            replace(record, after=scan.snapshot().save(blobs)).save(blobs)
        scan.read(room(blobs, record))
        after = scan.save()
        folders = before.differing(after)
        old, new = Tree(blobs, before, folders), Tree(blobs, after, folders)
        count = len(changed_paths(old, new) | (old.unlisted.keys() ^ new.unlisted.keys()))
        replace(record, after=after.save(blobs), changed=bool(count)).save(blobs)
    keep_within_limit(state, record)
    return count


def scan_again(blobs: Blobs, record: Record, *earlier: Snapshot) -> Snapshot:
    """The record's scope as it is now."""
    scan = Scan(blobs, LaterCoverage(blobs, record, *earlier))
    scan.walk()
    scan.read(room(blobs, record))
    return scan.save()


def room(blobs: Blobs, record: Record) -> int:
    """How much of what a run has written may be stored. The workload chooses the amount."""
    return min(record.limit // 4, _free(blobs) // 2)


def keep_within_limit(state: str, record: Record) -> None:
    if Blobs(state).count() > record.limit:
        from fumehood.workspace.checkpoint.space import shrink

        shrink(state, record)


def _free(blobs: Blobs) -> int:
    disk = os.statvfs(blobs.folder)
    return disk.f_bavail * disk.f_frsize - RESERVE


def _require_room(blobs: Blobs, scope: Scope, needed: int, limit: int) -> None:
    needs = f"cannot take a checkpoint: {os.fsdecode(scope.workspace)} needs {amount(needed)}"
    if needed > limit:
        raise SetupError(
            f"{needs}, and the limit is {amount(limit)}",
            f"add large folders to .gitignore, raise {LIMIT_VARIABLE}, {OR_WITHOUT}",
        )
    if needed > max(free := _free(blobs), 0):
        raise SetupError(
            f"{needs}, and the disk of {blobs.state} has {amount(max(free, 0))} to spare",
            f"free some space (`fumehood prune --older-than 7d`), {ELSEWHERE}, {OR_WITHOUT}",
        )


def amount(size: int) -> str:
    return f"{size / (1 << 30):.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):.1f} MiB"


class _Meter:
    """Reports on a scan, once it has proved slow."""

    scan: Scan

    def __init__(self, progress: Progress | None) -> None:
        self.progress, self.due = progress, time.monotonic() + SLOW_SECONDS
        self.total: int | None = None
        self.shown = False

    def tick(self) -> None:
        if self.progress and time.monotonic() >= self.due:
            self.due, self.shown = time.monotonic() + 0.1, True
            self.progress(self._words(), False)

    def close(self) -> None:
        if self.progress and self.shown:
            self.progress(self._words(), True)

    def _words(self) -> str:
        copied = f", {amount(self.scan.bytes_read)} of {amount(self.total)} saved" if self.total else ""
        return f"taking a checkpoint: {self.scan.entries:,} files{copied}"
