"""Compares a checkpoint with the workspace of a sandbox that still runs. The store is left as it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood.ipc.plan import GitAccess
from fumehood.workspace.checkpoint import capture
from fumehood.workspace.checkpoint.blobs import Blobs, opened
from fumehood.workspace.checkpoint.coverage import LaterCoverage
from fumehood.workspace.checkpoint.planning import between
from fumehood.workspace.checkpoint.record import Checkpoint
from fumehood.workspace.checkpoint.report import RunChanges
from fumehood.workspace.checkpoint.scan import Scan
from fumehood.workspace.checkpoint.snapshot import Snapshot
from fumehood.workspace.project.live import scratch_folder


class _ScratchBlobs(Blobs):
    """Reads the store's content, and keeps what is new apart, so that it pushes out no checkpoint."""

    def __init__(self, state: str, scratch: str) -> None:
        super().__init__(state)
        self.incoming = scratch

    def path(self, digest: str) -> str:
        stored, own = super().path(digest), self._new_path(digest)
        return own if os.path.exists(own) else stored

    def _new_path(self, digest: str) -> str:
        return f"{self.incoming}/{digest}"


@contextmanager
def changes_so_far(state: str, record: Checkpoint, access: GitAccess | None) -> Iterator[RunChanges]:
    with opened(state), scratch_folder(state) as scratch:
        blobs = _ScratchBlobs(state, scratch)
        before = Snapshot.load(blobs, record.before)
        scan = Scan(blobs, LaterCoverage(blobs, record, before, access=access), is_running=True)
        scan.walk()
        scan.read(capture.room(blobs, record))
        yield between(blobs, record, before, scan.snapshot())
