"""Starts a second sandbox from a snapshot of the first, which lasts only for that launch."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fumehood.api.handle import Handle
from fumehood.api.launching import launch
from fumehood.api.snapshots import refuse_shared
from fumehood.api.starting import LaunchSpec
from fumehood.environment.snapshots import records
from fumehood.environment.snapshots.coverage import require_level
from fumehood.errors import FumehoodError
from fumehood.ipc import messages


def fork(handle: Handle, *, share: bool = False, **options: Any) -> Handle:
    """`options` are fields of the `LaunchSpec`. It inherits the labels, the variables and `on_ask`."""
    require_level(handle.plan.isolation)
    if not share:
        refuse_shared(handle, "a fork and this sandbox would both write to")
    taken: messages.SnapshotTaken = handle.link.ask(messages.TakeSnapshot(handle.id, False, True))[0]
    try:
        policy = replace(taken.policy, network=replace(taken.policy.network, publish=()))
        own: LaunchSpec = handle.spec or LaunchSpec(policy)
        spec = replace(
            own,
            policy=policy,
            workspace=taken.workspace,
            events=None,
            continues=None,
            base=None,
            origin=None,
            snapshot=taken.id,
            name=None,
            is_detachable=options.get("name") is not None,
        )
        return launch(replace(spec, **options))
    finally:
        with suppress(OSError, FumehoodError):  # the fork has a lease on the layers
            records.remove(handle.state, taken.id)
