"""A call described to `fumehood check` or to a Guard, as the actions that the gateway would decide."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from msgspec.structs import replace

from fumehood.authority.overrides import with_method
from fumehood.errors import PolicyError
from fumehood.model import Action, Decision
from fumehood.policy.conditions import Attributes
from fumehood.policy.patterns import Budget
from fumehood.protocols import attributes as body
from fumehood.protocols import http, mcp
from fumehood.protocols.overrides import Search

if TYPE_CHECKING:
    from fumehood.authority.authority import Authority

REMEDY = "no rule can allow this: send a plain request, to a path under the service's url"


def check_described(authority: "Authority", action: Action, at: float | None) -> Decision:
    """The strictest answer for any of its actions, with nothing spent, asked or logged."""
    try:
        decisions = [authority.check_fully(one, at) for one in actions_of(authority, action)]
    except http.Unacceptable as error:
        return Decision("deny", None, error.reason, error.code, REMEDY)
    return min(decisions, key=lambda one: ("deny", "ask", "allow").index(one.effect))


def actions_of(authority: "Authority", action: Action) -> Sequence[Action]:
    """Takes the gateway's steps, in its order. Raises Unacceptable for what no rule can allow."""
    name, _, rest = action.resource.partition("/")
    if action.name == "mcp:read":
        return [replace(action, resource=f"{name}/{uri}") for uri in mcp.uri_readings(rest)]
    if not action.name.startswith("http:"):
        return [action]
    if "?" in rest:
        raise PolicyError("a resource has no query", 'give it as the attributes {"query": {"a": "1"}}')
    roots = Attributes(action, (), Budget()).roots
    query, form = (given if isinstance(given := roots.get(root), dict) else {} for root in ("query", "form"))
    http.check_method(action.name.partition(":")[2])
    path = http.path_of(f"/{rest.replace(' ', '%20')}?{_keys(query)}".encode(errors="surrogatepass"))
    if service := authority.policy.services.get(name):
        base = http.normal_path(service.endpoint.path.encode())
        if not f"{path}/".startswith(f"{base}/"):
            raise http.Unacceptable("outside_service", "the path is outside the service's URL")
    sent = roots.get("json") or {}
    action = _as_inspected(action, query, form, sent, bool(roots.get("graphql")))
    actions = [replace(action, resource=name + reading) for reading in http.readings(path)]
    return _with_override(authority, actions, form, sent)


def _keys(fields: dict[str, Any]) -> str:
    return urlencode(dict.fromkeys(fields, ""), errors="surrogatepass")


def _as_inspected(
    action: Action, query: dict[str, Any], form: dict[str, Any], sent: Any, has_graphql: bool
) -> Action:
    """With the GraphQL that the query or the JSON holds. A form cannot be read as either kind of body."""
    found: dict[str, Any] = {}
    if form and not sent:
        sent = found["json"] = body.Unreadable("the body is not JSON")
    elif not isinstance(sent, dict):
        sent = body.Unreadable("the body is not a JSON object")
    if not has_graphql:
        roots = {"query": query, "json": sent}
        found["graphql"] = body.attempt(body.read_graphql, roots, b"application/json", b"{}" if sent else b"")
    unreadable = {root: str(why) for root, why in found.items() if isinstance(why, body.Unreadable)}
    attributes = {key: value for key, value in (action.attributes | found).items() if key not in unreadable}
    return replace(action, attributes=attributes, unreadable=unreadable | action.unreadable)


def _with_override(
    authority: "Authority", actions: list[Action], form: dict[str, Any], sent: Any
) -> list[Action]:
    named = "_method" in form or (isinstance(sent, dict) and "_method" in sent)
    if named and (authority.could_ask(actions) or any(authority.needs(one) - {"query"} for one in actions)):
        raise http.Unacceptable("method_override", "the body overrides the method")
    if actions[0].name != "http:POST":
        return actions
    if form:
        kind, text = body.FORM, urlencode(form, errors="surrogatepass")
    else:
        kind, text = b"application/json", json.dumps(sent, default=repr)
    return with_method(authority, actions, Search([(b"Content-Type", kind)]).method_in(text.encode()))
