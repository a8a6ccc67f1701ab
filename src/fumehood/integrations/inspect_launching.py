"""Launches a sample's sandbox from a policy file, a Dockerfile or a compose file."""

import os
from collections.abc import Mapping

from inspect_ai.util import ComposeConfig, is_dockerfile
from msgspec.structs import replace

from fumehood.api.consenting import consent_for
from fumehood.api.environments import resolve
from fumehood.api.handle import Handle
from fumehood.api.launching import launch
from fumehood.api.parameters import as_policy
from fumehood.api.starting import LaunchSpec
from fumehood.errors import PolicyError
from fumehood.integrations import inspect_compose
from fumehood.integrations.inspect_compose import Service
from fumehood.policy import Policy
from fumehood.policy.environment import LOCAL_FORMS
from fumehood.workspace.files.host import lineage, within

ANY_IMAGE = ["**", *(f"{form}:/**" for form in LOCAL_FORMS)]


def launch_for(task: str, config: object, metadata: Mapping[str, object] | None) -> Handle:
    """`metadata` is None before any sample. A Docker config names no policy, so a variable does."""
    labels = {"task": task}
    is_docker = isinstance(config, str) and (config.endswith((".yaml", ".yml")) or is_dockerfile(config))
    if isinstance(config, str | None) and not is_docker:
        return launch(LaunchSpec(as_policy(config), labels=labels))
    policy = as_policy(os.environ.get("FUMEHOOD_POLICY") or None)
    file = os.path.abspath(config) if isinstance(config, str) else None
    service = read_service(file or config, policy, metadata)
    spec = LaunchSpec(with_root(policy, service, file), labels=labels)
    base = resolve(spec)
    assert base
    # As under Docker, a build has the network even where the container has none.
    offline = {"network": {"mode": "disabled"}} if service.is_offline else {}
    limits = {name: value for name, value in service.limits.items() if is_tighter(value, policy, name)}
    return launch(
        replace(
            spec,
            policy=spec.policy.merged({"limits": limits, **offline}),
            base=replace(
                base, env=base.env | service.variables, workdir=service.workdir or base.workdir or "/"
            ),
        )
    )


def read_service(config: object, policy: Policy, metadata: Mapping[str, object] | None) -> Service:
    if isinstance(config, ComposeConfig):
        data = config.model_dump(by_alias=True, exclude_none=True)
        return inspect_compose.Reading(None, policy, metadata).service(data)
    if not isinstance(config, str):
        raise PolicyError(
            f"a {type(config).__name__} is not a policy file, a Dockerfile or a compose file",
            'write sandbox=("fumehood", "policy.toml")',
        )
    if config.endswith((".yaml", ".yml")):
        return inspect_compose.Reading(config, policy, metadata).service(inspect_compose.load(config))
    return Service({"dockerfile": config, "context": os.path.dirname(config)}, is_offline=True)


def with_root(policy: Policy, service: Service, file: str | None) -> Policy:
    """A task's files are its author's, like its code, and need no consent unless samples can write them."""
    root = dict(service.environment)
    written = [os.path.realpath(os.path.expanduser(path)) for path in policy.filesystem.write]
    files = [path for path in (file, root.get("dockerfile")) if path]
    places = [os.path.realpath(step) for path in files for step in lineage(path)]  # a link on the way counts
    is_exposed = any(within(place, folder) for place in places for folder in written)
    if is_exposed and file and file.endswith((".yaml", ".yml")):
        # It could choose the next sample's network and limits, read its metadata, or name any context.
        raise PolicyError(
            f"samples can write {file} or its Dockerfile", "take their folders out of filesystem.write"
        )
    folder = os.path.dirname(file) if file else "."
    if not is_exposed:
        policy = policy.merged({"environment": {"allow_images": ANY_IMAGE}})
    if "image" in root:
        root["image"] = consent_for(LaunchSpec(policy), folder).image(root["image"], file or "the task")
    return policy.merged({"environment": root})


def is_tighter(value: float, policy: Policy, name: str) -> bool:
    stated = getattr(policy.limits, name)
    return stated in (None, "none") or value < stated
