"""An HTTP call that is described, and not sent, as the actions that the gateway would decide."""

from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy.conditions import Attributes
from fumehood.policy.patterns import WorkLimit
from fumehood.protocols import attributes as body
from fumehood.protocols import http


def actions_for(action: Action, base_path: str) -> list[Action]:
    name, _, rest = action.resource.partition("/")
    if "?" in rest:
        raise PolicyError("a resource has no query", """give it as --attributes '{"query": {"a": "1"}}'""")
    roots = Attributes(action, (), WorkLimit()).roots
    http.check_method(action.name.partition(":")[2])
    query = urlencode(dict.fromkeys(roots["query"], "")) if isinstance(roots.get("query"), dict) else ""
    path = http.path_of(f"/{rest.replace(' ', '%20')}?{query}".encode())
    if not f"{path}/".startswith(f"{http.normal_path(base_path.encode())}/"):
        raise http.Unacceptable("outside_service", "the path is outside the service's URL")
    action = with_graphql(action, roots)
    return [replace(action, resource=name + reading) for reading in http.readings(path)]


def with_graphql(action: Action, roots: dict[str, Any]) -> Action:
    """With what the gateway would read from `json.query`."""
    if "graphql" in roots or not isinstance(given := roots.get("json"), dict) or "query" not in given:
        return action
    found = body.attempt(body.read_graphql, {"query": {}, "json": given}, b"application/json", b"{}")
    if isinstance(found, body.Unreadable):
        return replace(action, unreadable=action.unreadable | {"graphql": str(found)})
    return replace(action, attributes=action.attributes | {"graphql": found})
