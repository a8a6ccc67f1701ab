"""What a sandbox's root starts from: the policy's image or Dockerfile, with its set-up done."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from fumehood.api.images import writable_folders
from fumehood.environment.base import Base
from fumehood.errors import PolicyError
from fumehood.evidence.state import state_folder
from fumehood.ipc.plan import Plan
from fumehood.model import plain

if TYPE_CHECKING:
    from fumehood.api.handle import Handle
    from fumehood.api.starting import LaunchSpec
    from fumehood.environment.steps.cache import Record


def resolve(spec: "LaunchSpec") -> Base | None:
    """None if the root is made from the host's system."""
    environment = spec.policy.environment
    environment.require_root()
    if environment.inputs and not environment.setup:
        raise PolicyError("environment.inputs: only environment.setup uses it", "add that, or remove it")
    if environment.setup or environment.dockerfile:
        return build(spec)
    if environment.image is None:
        return None
    from fumehood.environment.images import ensure

    return ensure(state_folder(), environment.image, spec.on_progress, writable_folders(spec))


def delivery(state: str, plan: Plan, base: Base) -> tuple[tuple[str, ...], "Callable[[Handle], object]"]:
    from fumehood.api.setup.outputs import Delivery

    planned = Delivery(state, plan, base)
    return tuple(planned.notes()), planned.deliver


def build(spec: "LaunchSpec") -> Base:
    from fumehood.api.setup.builder import Builder
    from fumehood.api.setup.project import Project

    state = state_folder()
    if spec.continues is not None:
        from fumehood.api import continuing

        policy, top, _ = continuing.resolve(state, spec.continues, spec.policy, spec.workspace)
        spec = replace(spec, policy=policy, workspace=top)
    policy, environment = spec.policy, spec.policy.environment
    policy.require_runnable()
    if environment.image and set(policy.network.from_image) - {"apt"}:  # a step's policy names no image
        from fumehood.environment.images import ensure
        from fumehood.planner.image_hosts import with_image_hosts

        image = ensure(state, environment.image, spec.on_progress, writable_folders(spec))
        spec = replace(spec, policy=(policy := with_image_hosts(policy, image, state)))
    project = Project(state, project_folder(spec), policy)
    builder = Builder(spec, state, project.top, make_run)
    if spec.check_plan:  # it may refuse the workspace, which must then not even be read
        builder.check_launch()
    if environment.image is None:
        from fumehood.api.setup import dockerfiles

        base = dockerfiles.build(builder, project, environment)
    else:
        base = builder.image(environment.image)
    if environment.setup:
        from fumehood.api.setup import commands

        base = commands.build(builder, project, environment, base)
    return builder.finished(base)


def make_run(*arguments: Any) -> "Record":
    from fumehood.api.setup import running

    return running.make_run(*arguments)


def project_folder(spec: "LaunchSpec") -> str:
    """The workspace. Without one it is the context of a Dockerfile named in full, or the current folder."""
    environment = spec.policy.environment
    context = environment.context or os.path.dirname(environment.dockerfile or "")
    is_named = os.path.isabs(context) and os.path.isabs(environment.dockerfile or "")
    if is_named and spec.policy.filesystem.hide:  # its relative entries start at the current folder
        is_named = os.path.relpath(os.path.realpath(context)).partition("/")[0] == ".."
    named = context if is_named else "."
    given = named if spec.workspace is None else os.fsdecode(spec.workspace)
    try:
        folder = os.path.realpath(given, strict=True)
    except (OSError, ValueError):
        folder = ""
    if not os.path.isdir(folder):
        raise PolicyError(plain(f"set-up needs the folder {given!r}, and there is none"), "correct the path")
    return folder
