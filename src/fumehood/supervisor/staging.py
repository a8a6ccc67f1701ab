"""The two ends of a stage's life. Both walk whole trees, so neither runs on the supervisor's loop."""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.ipc.plan import Plan
from fumehood.planner.staging import instead_of_overlay
from fumehood.policy import Policy
from fumehood.supervisor.background import in_background
from fumehood.supervisor.reactor import Reactor
from fumehood.workspace import stage
from fumehood.workspace.copy import ForeignGroup


def prepare(plan: Plan, policy: Policy, state: str, sandbox_id: str) -> Plan:
    """Makes the stage, in the caller's process."""
    try:
        return _begin(plan, policy, state, sandbox_id)
    except ForeignGroup as path:  # only the walk can tell
        obstacle = f"{str(path)!a} does not belong to your primary group"
    method, notes = instead_of_overlay(policy.filesystem.staging, obstacle)
    return _begin(replace(plan, staging=method, notes=plan.notes + notes), policy, state, sandbox_id)


def _begin(plan: Plan, policy: Policy, state: str, sandbox_id: str) -> Plan:
    top = plan.workspace + "/"
    inner = [mount for mount in plan.mounts if mount.target.startswith(top)]
    # No mount can lie on the missing target of a protected symlink, so `apply` has to refuse it.
    dangling = [m.target for m in inner if m.kind == "pin" and not os.path.exists(m.target)]
    protect = (*policy.filesystem.protect, *map(os.path.realpath, dangling))
    unreadable, vast = stage.begin(
        state,
        sandbox_id,
        plan.workspace,
        replace(policy, filesystem=replace(policy.filesystem, protect=protect)),
        overlay=plan.staging == "overlay",
        hidden={m.target.removeprefix(top): m.is_dir for m in plan.hidden() if m.target.startswith(top)},
        git_controls=[os.fsdecode(path).removeprefix(top) for path in plan.git_controls],
    )
    notes = [
        f"{name!a} is too large to copy, so renaming it or a folder in it fails with EXDEV. "
        'To copy it all the same, set filesystem.staging = "copy".'
        for name in vast
    ]
    if unreadable:
        first = f"{min(unreadable)!a}" + (", ..." if unreadable[1:] else "")
        notes.append(
            f"The copy lacks {len(unreadable)} of the workspace's paths that cannot be read: {first}"
        )
    return replace(plan, state=state, notes=(*plan.notes, *notes))


def conclude(
    reactor: Reactor, state: str, sandbox_id: str, ran: bool, then: Callable[[int | None], object]
) -> None:
    """Calls `then` on the loop with the number of changes, or None if they are kept but uncounted."""
    count: int | None = None

    def work() -> None:
        nonlocal count
        with suppress(FumehoodError):
            if not ran:
                stage.remove_stage(state, sandbox_id)
            count = stage.settle(state, sandbox_id) if ran else 0

    in_background(reactor, work, lambda: then(count))
