"""Moves a login's service to the server that the user has named for its key, such as a company's proxy."""

from typing import TypeVar

from msgspec.structs import replace

from fumehood.apps.agent.profile import BaseUrl
from fumehood.policy import Policy
from fumehood.policy.budgets import Budget
from fumehood.policy.patterns import resource_pattern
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

    def follow(entry: Entry) -> Entry:
        if not (entry.resource and any(one == "*" or one.startswith("http:") for one in entry.action)):
            return entry
        # A `model:` action names a tool or a URL after the service, and not a path of it.
        is_http = all(one.startswith("http:") for one in entry.action)
        patterns = []
        for pattern in entry.resource:
            rebased = _rebased(pattern, old, new)
            patterns += (
                [rebased] if is_http and pattern.startswith(f"{base.service}/") else [pattern, rebased]
            )
        return replace(entry, resource=tuple(dict.fromkeys(patterns)))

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


def _rebased(pattern: str, old: str, new: str) -> str:
    """With `new` in place of the segments that match `old`. One with `**` among them needs no change."""
    *start, rest = pattern.split("/", old.count("/"))
    written = "/".join(start) + "/"
    is_there = len(new) > len(old) and pattern.startswith(new)
    if is_there or "**" in written or not resource_pattern(written[:-1], False).matches(old[:-1]):
        return pattern
    return new + rest
