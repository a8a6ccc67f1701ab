"""`fumehood check`: one decision, with no sandbox, no record and nothing spent."""

import argparse
import json
import os
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from fumehood.authority import Authority
from fumehood.cli.output import print_json
from fumehood.errors import PolicyError
from fumehood.evidence.state import state_folder
from fumehood.model import Action, Decision
from fumehood.policy import Policy
from fumehood.policy.matching import place_of
from fumehood.policy.protocols import PROTOCOLS
from fumehood.policy.reader import shown, text
from fumehood.policy.rules import Rule, action_pattern
from fumehood.protocols import http

STATUS = {"allow": 0, "deny": 1, "ask": 3}
MAX_DEPTH = 64  # of --attributes, whose size the kernel bounds


def check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", metavar="FILE", help="a policy file; default: $FUMEHOOD_POLICY")
    add("action", metavar="ACTION", help="such as net:connect, http:GET, postgres:select or aws:s3:GetObject")
    add("resource", metavar="RESOURCE", help="HOST:PORT, SERVICE/PATH, a tool or a file")
    add("--attributes", metavar="JSON", default="{}", help='such as {"json": {"title": "x"}}')
    add("--at", metavar="TIME", help="decide as at this time, such as 2030-01-31T02:30:00Z")
    add("--json", action="store_true", help="the output is always JSON")


def check(args: argparse.Namespace) -> int:
    path = args.policy if args.policy is not None else os.environ.get("FUMEHOOD_POLICY")
    if not path:
        raise PolicyError("there is no policy to check", "add --policy FILE, or set FUMEHOOD_POLICY")
    policy = Policy.load(path)
    if "*" in args.action:
        raise PolicyError("check takes one action, not a pattern", "write one such as http:GET")
    at = None if args.at is None else read_time(args.at)
    action = Action(action_pattern(args.action), text(args.resource), *read_attributes(args.attributes))
    ways = {"net": decide_connection, "http": decide_request, "file": decide_change}
    way = ways.get(action.name.partition(":")[0], ask_rules)
    decision = no_such_service(policy, action) or way(policy, at, action)
    print_json({field: decision[field] for field in ("effect", "rule", "reason", "code", "remedy")})
    return STATUS[decision.effect]


def read_time(source: str) -> float:
    """With no offset it is UTC, as in `during`."""
    try:
        time = datetime.fromisoformat(source)
        if not 1970 <= time.year < 9999:
            raise ValueError
    except ValueError:
        raise PolicyError(f"--at: {shown(source)} is not a time", "write 2030-01-31T02:30:00Z") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def read_attributes(source: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The attributes, and the roots that a repeated key has made unreadable."""

    class Pairs(list[tuple[str, Any]]):
        pass

    unreadable = {}

    def plain(value: Any, root: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if not isinstance(value, Pairs):
            return [plain(item, root, depth + 1) for item in value] if isinstance(value, list) else value
        table = {}
        for key, item in value:
            within = root if depth else key.partition(".")[0]
            if key in table:
                unreadable[within] = "a key is repeated"
            table[key] = plain(item, within, depth + 1)
        return table

    try:
        attributes = plain(json.loads(text(source), object_pairs_hook=Pairs), "", 0)
        if not isinstance(attributes, dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        remedy = """write a JSON object: --attributes '{"json": {"title": "x"}}'"""
        raise PolicyError(f"cannot read --attributes: {error}", remedy) from None
    return attributes, unreadable


def no_such_service(policy: Policy, action: Action) -> Decision | None:
    protocol, name = action.name.partition(":")[0], action.resource.partition("/")[0]
    names = [name for name, service in policy.services.items() if service.protocol == protocol]
    if protocol not in PROTOCOLS or name in names:
        return None
    remedy = f"start the resource with a service that speaks {protocol}: " + (", ".join(names) or "add one")
    what = f"{protocol} service" if name in policy.services else "service"
    return Decision("deny", None, f"there is no {what} {shown(name)}", "no_service", remedy)


def ask_rules(policy: Policy, at: float | None, *actions: Action) -> Decision:
    authority = Authority(policy, log=lambda *_, **__: 0, on_denial=lambda _: None, state=state_folder())
    with closing(authority):
        decisions = [authority.check_fully(action, at) for action in actions]
    return min(decisions, key=lambda one: ("deny", "ask", "allow").index(one.effect))


def decide_change(policy: Policy, at: float | None, action: Action) -> Decision:
    """As `apply` does, lets through what no rule matches."""
    if {"", ".", ".."} & set(action.resource.split("/")):
        remedy = "start at the workspace, with no ./ or ..: infra/main.tf"
        raise PolicyError(f"{shown(action.resource)} is not a plain path in the workspace", remedy)
    rest = Rule(name="\U0010ffff", effect="allow", action=("file:*",))  # among equals, named last
    decision = ask_rules(replace(policy, rules=(*policy.rules, rest)), at, action)
    if decision.rule == rest.name:
        return Decision("allow", None, "no rule holds this path back", "allowed")
    return decision


def decide_connection(policy: Policy, at: float | None, action: Action) -> Decision:
    try:
        place_of(action.resource)
    except ValueError as error:
        message = f"{shown(action.resource)} is not a host and port: {error}"
        raise PolicyError(message, "write one such as example.com:443") from None
    if policy.network.mode == "unmanaged":
        return Decision("allow", None, "the network is unmanaged", "unmanaged")
    return ask_rules(policy, at, action)


def decide_request(policy: Policy, at: float | None, action: Action) -> Decision:
    """Takes the steps that the gateway takes, in its order."""
    name, _, rest = action.resource.partition("/")
    if "?" in rest:
        raise PolicyError("a resource has no query", """give it as --attributes '{"query": {"a": "1"}}'""")
    try:
        http.check_method(action.name.partition(":")[2])
        path = http.path_of(b"/" + rest.replace(" ", "%20").encode())
        base = http.normal_path(policy.services[name].endpoint.path.encode())
        if not f"{path}/".startswith(f"{base}/"):
            raise http.Unacceptable("outside_service", "the path is outside the service's URL")
    except http.Unacceptable as error:
        remedy = "no rule can allow this: send a plain request, to a path under the service's url"
        return Decision("deny", None, error.reason, error.code, remedy)
    resources = [name + reading for reading in http.readings(path)]
    return ask_rules(
        policy, at, *(Action(action.name, r, action.attributes, action.unreadable) for r in resources)
    )
