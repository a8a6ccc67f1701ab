"""Drops the stage of a one-shot run from a staged snapshot, if it only repeats the snapshot's changes."""

import os
from contextlib import suppress

from fumehood.environment.snapshots import records
from fumehood.errors import FumehoodError
from fumehood.workspace.applying.diff import Diff
from fumehood.workspace.staging.continuation import own_paths
from fumehood.workspace.staging.stage import Stage


def discard_if_unchanged(state: str, sandbox_id: str, snapshot: str) -> None:
    """In any doubt the stage stays: if the snapshot has gone, it may be the only copy of those changes."""
    with suppress(FumehoodError, OSError), Stage.open(state, sandbox_id) as stage:
        if not stage.lineage or records.load(state, snapshot).mode != "staged":
            return
        if {os.fsencode(change.path) for change in stage.changes()} != stage.lineage.inherited.keys():
            return
        found = Diff(stage)
        if not own_paths(stage, found.listing, found.hashes):
            stage.discard()
