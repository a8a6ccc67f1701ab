"""Moves a login's service to the server that the user has named for its key, such as a company's proxy."""

from typing import TypeVar

from msgspec.structs import replace

from fumehood.apps.agent.profile import BaseUrl
from fumehood.policy import Policy
from fumehood.policy.budgets import Budget
from fumehood.policy.protocols.http import HttpSettings
from fumehood.policy.rule_types import Rule
from fumehood.policy.services import parse_url
from fumehood.protocols.hosts import is_ip

Entry = TypeVar("Entry", Rule, Budget)


def moved(policy: Policy, base: BaseUrl, url: str) -> Policy:
    """The rules and budgets that name its paths follow it."""
    usual, to = parse_url(base.replaces), parse_url(url)
    if base.variable:
        policy = replace(policy, env=replace(policy.env, set=policy.env.set | {base.variable: url}))
    if to == usual:
        return policy
    old, new = f"{base.service}{usual.path}/", f"{base.service}{to.path}/"

    def path(resource: str) -> str:
        is_there = len(new) > len(old) and resource.startswith(new)
        return new + resource.removeprefix(old) if resource.startswith(old) and not is_there else resource

    def follow(entry: Entry) -> Entry:
        # A `model:` action names a tool or a URL after the service, and not a path of it.
        has_paths = any(pattern.startswith("http:") for pattern in entry.action)
        if not (entry.resource and (has_paths or "*" in entry.action)):
            return entry
        paths = tuple(map(path, entry.resource))
        is_http = all(pattern.startswith("http:") for pattern in entry.action)
        return replace(entry, resource=paths if is_http else tuple(dict.fromkeys(entry.resource + paths)))

    service = replace(policy.services[base.service], url=url)
    if isinstance(
        usual_one := policy.services[base.service], HttpSettings
    ):  # the vendor's host implied its API
        service = replace(usual_one, url=url, api=usual_one.api or usual_one.model_api)
    private = () if to.host == "localhost" or is_ip(to.host) else (to.host,)
    return replace(
        policy,
        services=policy.services | {base.service: service},
        network=replace(policy.network, private=policy.network.private + private),
        rules=tuple(map(follow, policy.rules)),
        budgets=tuple(map(follow, policy.budgets)),
    )
