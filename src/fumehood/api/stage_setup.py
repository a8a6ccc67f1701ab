"""Makes the stage of a staged run, before its launch."""

import os

from msgspec.structs import replace

from fumehood.ipc.plan import Plan
from fumehood.planner.staging import instead_of_overlay
from fumehood.policy import Policy
from fumehood.workspace.staging import creation
from fumehood.workspace.staging.copy import ForeignGroup


def prepare(plan: Plan, policy: Policy, state: str, sandbox_id: str) -> Plan:
    try:
        return _begin(plan, policy, state, sandbox_id)
    except ForeignGroup as path:  # which is found only while the files are copied
        obstacle = f"{str(path)!a} does not belong to your primary group"
    method, notes = instead_of_overlay(policy.filesystem.staging, obstacle)
    return _begin(replace(plan, staging=method, notes=plan.notes + notes), policy, state, sandbox_id)


def stored_policy(plan: Plan, policy: Policy) -> Policy:
    """What `apply` decides by."""
    inner = [mount for mount in plan.mounts if mount.target.startswith(plan.workspace + "/")]
    # No mount can lie on the missing target of a protected symlink, so `apply` has to refuse it.
    dangling = [m.target for m in inner if m.kind == "pin" and not os.path.exists(m.target)]
    protect = (*policy.filesystem.protect, *map(os.path.realpath, dangling))
    return replace(policy, filesystem=replace(policy.filesystem, protect=protect))


def _begin(plan: Plan, policy: Policy, state: str, sandbox_id: str) -> Plan:
    top = plan.workspace + "/"
    unreadable, vast = creation.begin(
        state,
        sandbox_id,
        plan.workspace,
        stored_policy(plan, policy),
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
