"""Starts a sandbox from a snapshot: with its root, its stage, and then its scratch folders."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fumehood.api.handle import Handle
from fumehood.api.launching import LaunchSpec, launch
from fumehood.api.parameters import encode
from fumehood.api.snapshots import id_of, put_back
from fumehood.environment import layers
from fumehood.environment.snapshots import coverage, records
from fumehood.errors import PolicyError
from fumehood.evidence.state import state_folder
from fumehood.ipc.plan import Plan
from fumehood.policy import Policy

if TYPE_CHECKING:
    from fumehood.environment.snapshots.stages import SavedStage


def launch_from_snapshot(spec: LaunchSpec) -> Handle:
    coverage.require_level(spec.policy.isolation)
    if spec.continues is not None:
        raise PolicyError(
            "a sandbox cannot both continue a run and start from a snapshot", "give one of them"
        )
    with ExitStack() as stack:
        origin = Origin(state_folder(), id_of(spec.snapshot), stack)
        handle = launch(origin.fitted(spec))
        try:
            put_back(handle, origin.record, at_start=True)
        except BaseException:
            handle.close(at_once=True)
            raise
        return handle


class Origin:
    """A snapshot that a launch starts from. Its layers stay for as long as `stack` does."""

    def __init__(self, state: str, id: str, stack: ExitStack) -> None:
        self.state, self.stack = state, stack
        self.record = records.load(state, id)
        stack.callback(os.close, layers.lease(state, self.record.layers))
        self.stage: SavedStage | None = None

    def fitted(self, spec: LaunchSpec) -> LaunchSpec:
        record, environment = self.record, spec.policy.environment
        if environment.has_root and not record.base:
            raise PolicyError(
                f"snapshot {record.id} has no image, but one is asked for", "leave the image out"
            )
        if record.base and environment.image not in (None, record.base.reference):
            raise PolicyError(
                f"snapshot {record.id} has the image {record.base.reference}, not {environment.image}",
                "leave the image out: the snapshot brings its own",
            )
        if record.base and environment.setup and not record.base.steps:
            raise PolicyError(
                f"snapshot {record.id} was taken with no set-up, and none can run beneath its files",
                "leave out environment.setup, and run those commands in the sandbox",
            )
        # What set-up had to say, it said to the first sandbox.
        spec = replace(spec, base=record.base and replace(record.base, notes=()), origin=self)
        return self._with_stage(spec) if record.mode == "staged" else spec

    def _with_stage(self, spec: LaunchSpec) -> LaunchSpec:
        from fumehood.api import continuing, staged
        from fumehood.environment.snapshots.packs import Packs
        from fumehood.environment.snapshots.stages import SavedStage
        from fumehood.workspace.project.live import scratch_folder

        record, mode, top = self.record, spec.policy.filesystem.mode, self.record.workspace
        given = spec.workspace and os.path.realpath(os.fsdecode(encode(spec.workspace, "the workspace")))
        if given not in (None, top):
            raise PolicyError(f"snapshot {record.id} is of {top}, not of {given}", "leave the workspace out")
        if mode not in (None, "staged"):
            raise PolicyError(
                f"snapshot {record.id} has a staged workspace, not {mode}", "leave the mode out"
            )
        with staged.reporting(f"snapshot {record.id}"):
            index = Packs(self.state, self.stack).index(record.packs[-1])
            folder = self.stack.enter_context(scratch_folder(self.state))
            self.stage = SavedStage(self.state, record.sandbox, folder, index)
        return replace(spec, policy=continuing.policy_after(self.stage, spec.policy), workspace=top)

    def check(self, plan: Plan) -> Plan:
        """Before anything is made for the plan."""
        record = self.record
        coverage.require_fit(record, plan, record.base, at_start=True)
        notes = plan.notes
        if record.tainted:
            notes += (f"Snapshot {record.id} is tainted, so this sandbox is too.",)
        if shared := coverage.describe_shared(plan):
            notes += (f"No snapshot holds {shared}: this sandbox shares the host's files as they are now.",)
        # From the start, since a process may join before the scratch folders are filled.
        return replace(plan, notes=notes, snapshot=record.id, family=record.family, is_tainted=record.tainted)

    def prepare_stage(self, plan: Plan, policy: Policy, sandbox_id: str) -> Plan:
        from fumehood.api import continuing, staged
        from fumehood.environment.snapshots.stages import Branch

        assert self.stage
        with staged.reporting(f"snapshot {self.record.id}"):
            return continuing.begin_from(self.stage, plan, policy, sandbox_id, self.record.tainted, Branch)
