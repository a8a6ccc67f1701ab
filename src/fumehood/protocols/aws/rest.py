"""The REST protocols: which operation a head names, and the parameters that are in it."""

import re
from typing import Any

from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.aws.head import Head, safe_name
from fumehood.protocols.aws.model import Model, Shape
from fumehood.protocols.aws.values import from_text, repeated, unknown

# What SDKs add to any request. Every other x-amz header must be a parameter of the operation.
COMMON = re.compile(
    r"x-amz-(date|content-sha256|security-token|user-agent|api-version|glacier-version|te|trailer"
    r"|decoded-content-length|sha256-tree-hash|sdk-checksum-algorithm|checksum-\w+)"
    r"|x-amzn-(trace-id|query-mode)"
)
LITERAL, LABEL, GREEDY = 2, 1, 0  # of two patterns that fit a path, AWS takes the one that is first higher


class Route:
    def __init__(self, model: Model, name: str) -> None:
        self.name, self.shape = name, model.input_of(name)
        http = model.operations[name].http
        path, _, query = http.request_uri.partition("?")
        self.method, self.pattern = http.method, path[1:].removesuffix("/").split("/")
        self.fixed = {key: value for key, _, value in (p.partition("=") for p in query.split("&") if p)}
        required = [(field, self.shape.members[field]) for field in self.shape.required]
        self.keys = {
            m.location_name or field
            for field, m in required
            if m.location == "querystring" and model.shapes[m.shape].type not in ("map", "list")
        }
        self.headers = {m.location_name.lower() for _, m in required if m.location == "header"}
        self.headers.discard("content-length")
        kinds = [GREEDY if "+}" in part else LABEL if "{" in part else LITERAL for part in self.pattern]
        self.greedy = kinds.index(GREEDY) if GREEDY in kinds else None
        self.rank = kinds, len(self.fixed) + len(self.keys) + len(self.headers)

    def labels(self, head: Head) -> dict[str, str] | None:
        """What the path gives, if the head is one of this operation's."""
        if head.method != self.method or not self.headers <= head.headers.keys():
            return None
        query, segments, at = dict(head.query), head.segments, self.greedy
        if not self.keys <= query.keys() or not self.fixed.items() <= query.items():
            return None
        if at is not None and len(segments) >= len(self.pattern):
            end = at + 1 + len(segments) - len(self.pattern)
            segments = [*segments[:at], "/".join(segments[at:end]), *segments[end:]]
        elif segments[len(self.pattern) :] == [""]:
            segments = segments[:-1]
        if len(segments) != len(self.pattern):
            return None
        labels = {}
        for part, segment in zip(self.pattern, segments, strict=True):
            if part.startswith("{") and segment:
                labels[part.strip("{+}")] = segment
            elif part != segment:
                return None
        return labels


def best_routes(routes: list[Route], head: Head) -> list[Route]:
    fitting = [route for route in routes if route.labels(head) is not None]
    return [route for route in fitting if route.rank == max(each.rank for each in fitting)]


def check_headers(headers: dict[str, str]) -> None:
    """Those that no parameter has taken. Some servers read an underscore as a hyphen."""
    for name in headers:
        if "_" in name or (name.startswith("x-amz") and not COMMON.fullmatch(name)):
            raise Unreadable(f"the header {safe_name(name)} is not one of this operation's")


def from_head(model: Model, route: Route, head: Head) -> dict[str, Any]:
    def typed(shape: Shape, texts: list[str], name: str) -> Any:
        if shape.member:
            return [from_text(model.shapes[shape.member.shape].type, text, name) for text in texts]
        if len(texts) > 1:
            raise repeated(name)
        return from_text(shape.type, texts[0], name)

    labels, headers, found = route.labels(head) or {}, dict(head.headers), {}
    query: dict[str, list[str]] = {}
    for key, value in head.query:
        query.setdefault(key, []).append(value)
    for key in route.keys:
        if query[key] == [""]:  # with no uploadId, aborting an upload would be deleting the object
            raise Unreadable(f"the parameter {key} is empty")
    for key in route.fixed:
        if len(query.pop(key)) > 1:
            raise repeated(key)
    if query.get("x-id") == [route.name]:  # several SDKs add it
        del query["x-id"]
    rest = None
    for field, member in route.shape.members.items():
        shape, name = model.shapes[member.shape], member.location_name or field
        if member.location == "uri" and name in labels:
            found[field] = typed(shape, [labels[name]], field)
        elif member.location == "querystring" and shape.value:
            rest = field, model.shapes[shape.value.shape]
        elif member.location == "querystring" and name in query:
            found[field] = typed(shape, query.pop(name), field)
        elif member.location == "header" and name.lower() in headers:
            text = headers.pop(name.lower())
            found[field] = typed(
                shape, [t.strip() for t in text.split(",")] if shape.member else [text], field
            )
        elif member.location == "headers":
            prefix = member.location_name.lower()
            if keys := [key for key in headers if prefix and key.startswith(prefix)]:
                found[field] = {key.removeprefix(prefix): headers.pop(key) for key in keys}
    if query and (not rest or "Action" in query):
        raise unknown(min(query))
    if query and rest:
        found[rest[0]] = {key: typed(rest[1], texts, key) for key, texts in query.items()}
    check_headers(headers)
    return found
