"""The attributes of an HTTP request that rules read: query, json, form and graphql. No I/O.

Whatever a server might read differently from this module is unreadable, and a rule that needs it denies.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote_to_bytes

from fumehood.protocols import graphql
from fumehood.protocols.http import Headers

MAX_BODY = 8 * 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 200_000  # with MAX_BODY, this keeps the attributes within one message
MAX_PAIRS = 1000  # where PHP and Express stop reading

FORM = b"application/x-www-form-urlencoded"
JSON_TYPE = re.compile(rb"application/json|text/json|[-\w.]+/[-\w.+]+\+json")
CONTENT_TYPE = re.compile(
    rb'([-\w.]+/[-\w.+]+)((?:[ \t]*;[ \t]*[-\w]+=(?:[-\w.+/]+|"[-\w.+/: ]*")|(?!))*+)[ \t;]*'
)
CHARSET = re.compile(rb'charset="?([^"; \t]*)')
LOOKS_LIKE_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*+[{\[]")  # after any byte-order mark
BAD_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")
SURROGATE = re.compile("[\ud800-\udfff]")
GRAPHQL_KEYS = ("query", "operationName")
PERSISTED_KEYS = {"id", "documentid", "doc_id", "queryid", "query_id", "operationid"}

Roots = dict[str, Any]


class Unreadable(ValueError):
    """The text says why, and quotes nothing of the request."""


def inspect(
    target: bytes, headers: Headers, body: bytes | Unreadable | None, query: bool = True
) -> tuple[Roots, dict[str, str]]:
    """The attributes, and why each missing root is unreadable. With no body, only the query is read."""
    roots: Roots = {"query": attempt(read_pairs, target.partition(b"?")[2])}
    if body is not None:
        kind = body if isinstance(body, Unreadable) else attempt(media_type, headers, body)
        if isinstance(kind, Unreadable):
            roots |= dict.fromkeys(("json", "form", "graphql"), kind)
        else:
            roots["json"] = attempt(read_json_body, kind, body)
            roots["form"] = {} if isinstance(roots["json"], dict) else attempt(read_form_body, kind, body)
            roots["graphql"] = attempt(read_graphql, roots, kind, body)
    if not query:
        del roots["query"]
    unreadable = {root: str(value) for root, value in roots.items() if isinstance(value, Unreadable)}
    return {root: value for root, value in roots.items() if root not in unreadable}, unreadable


def attempt(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except (Unreadable, graphql.BadDocument) as why:
        return Unreadable(str(why))
    except UnicodeError:
        return Unreadable("it is not valid UTF-8")


def check_readable(headers: Headers, size: int) -> None:
    """What can be told before the body is read."""
    if size > MAX_BODY:
        raise Unreadable(f"the body is larger than {MAX_BODY >> 20} MiB")
    for name, value in headers:
        if name.lower() == b"content-encoding" and value.lower() != b"identity":
            raise Unreadable("the body has a Content-Encoding")
        if name.lower() == b"content-type" and value.lower().startswith(b"application/grpc"):
            raise Unreadable("the body is a gRPC stream")


def media_type(headers: Headers, body: bytes) -> bytes:
    if not body:
        return b""
    check_readable(headers, len(body))
    # Servers that follow CGI take an underscore for a dash.
    types = [value for name, value in headers if name.lower() in (b"content-type", b"content_type")]
    if not types:
        return b""
    if len(types) > 1 or not (parts := CONTENT_TYPE.fullmatch(types[0].lower())):
        raise Unreadable("Content-Type is repeated or malformed")
    if not set(CHARSET.findall(parts[2])) <= {b"utf-8", b"utf8"}:
        raise Unreadable("the body's charset is not UTF-8")
    return parts[1]


def read_pairs(text: bytes) -> dict[str, str]:
    if b";" in text:
        raise Unreadable("some servers take ; for a separator; send it as %3B")
    if BAD_ESCAPE.search(text):
        raise Unreadable("a % is not followed by two hexadecimal digits")
    if text.count(b"&") >= MAX_PAIRS:
        raise Unreadable(f"it has more than {MAX_PAIRS} fields")
    pairs = []
    for pair in filter(None, text.replace(b"+", b" ").split(b"&")):
        name, _, value = pair.partition(b"=")
        pairs.append((unquote_to_bytes(name).decode(), unquote_to_bytes(value).decode()))
    # PHP drops leading spaces and stops at NUL; Rack and Express read [a] as a, and Rack ]a too.
    if any(name[:1].isspace() or name.startswith(("[", "]")) or "\0" in name for name, _ in pairs):
        raise Unreadable("a key starts with a space or a bracket, or holds NUL")
    fields = unique(pairs)
    if any("[" in name and name.partition("[")[0] in fields for name in fields):
        raise Unreadable("a key is repeated, with and without brackets")
    return fields


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Go and .NET, among others, match keys whatever their case."""
    if len(pairs) > 1 and len({key.upper().casefold() for key, _ in pairs}) < len(pairs):
        raise Unreadable("a key is repeated, or differs from another only by case")
    return dict(pairs)


def read_form_body(kind: bytes, body: bytes) -> dict[str, str]:
    if kind != FORM:
        raise Unreadable("the body is not a URL-encoded form")
    if LOOKS_LIKE_JSON.match(body):
        raise Unreadable("the body is labelled as a form, but looks like JSON")
    return read_pairs(body)


def read_json_body(kind: bytes, body: bytes) -> Any:
    """Many servers ignore the label, and `curl -d` calls everything a form."""
    if not body:
        return {}
    if not JSON_TYPE.fullmatch(kind):
        if not LOOKS_LIKE_JSON.match(body) or kind.startswith(b"multipart/"):
            raise Unreadable("the body is not JSON")
        if kind in (FORM, b"") and b"&" in body:  # a server that reads a form would find fields in it
            raise Unreadable("the body reads both as JSON and as a form; label it application/json")
    try:
        value = json.loads(body.decode(), object_pairs_hook=unique)
    except (Unreadable, UnicodeError):
        raise
    except (ValueError, RecursionError):
        raise Unreadable("the body is not valid JSON, or is nested too deeply") from None
    if not isinstance(value, dict):
        raise Unreadable("the body is not a JSON object")
    check_values(value)
    return value


def check_values(root: dict[str, Any]) -> None:
    level: list[Any] = [root]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        count += len(level)
        if count > MAX_VALUES:
            raise Unreadable(f"the body has more than {MAX_VALUES} keys and values")
        below: list[Any] = []
        for value in level:
            if type(value) is str:
                if not value.isascii() and SURROGATE.search(value):
                    raise Unreadable("a string holds half of a surrogate pair")
            elif type(value) is dict:
                below += value
                below += value.values()
            elif type(value) is list:
                below += value
            elif type(value) is int and not -(2**63) <= value < 2**64:
                raise Unreadable("an integer does not fit in 64 bits")
            elif type(value) is float and not math.isfinite(value):
                raise Unreadable("a number is not finite")
        if not (level := below):
            return
    raise Unreadable(f"the body is nested more than {MAX_DEPTH} deep")


def read_graphql(roots: Roots, kind: bytes, body: bytes) -> dict[str, Any]:
    in_url = roots["query"]
    if isinstance(in_url, Unreadable):
        raise in_url
    if not body:
        given = in_url
    elif any(key.lower().partition("[")[0] in {"query", "operationname", *PERSISTED_KEYS} for key in in_url):
        raise Unreadable("the URL and the body could each name the operation")
    elif kind == b"application/graphql":
        given = {"query": body.decode()}
    elif isinstance(given := roots["json"], Unreadable):
        raise given  # a batch too, since that is a list
    keys = {key.upper().casefold().partition("[")[0]: key for key in given}
    if any(keys.get(key.lower(), key) != key for key in GRAPHQL_KEYS):
        raise Unreadable("query or operationName is spelt in another way")
    if keys.keys() & PERSISTED_KEYS or ("extensions" in keys and "query" not in keys):
        raise Unreadable("it may be a persisted query, whose text only the server has")
    if "query" not in given:
        if body or "operationName" in given:
            raise Unreadable("the request has no GraphQL query")
        return {}
    if "persisted" in str(given.get(keys.get("extensions"), "")).lower():
        check_hash(given["query"], given[keys["extensions"]])
    text, name = given["query"], given.get("operationName")
    if not isinstance(text, str) or not isinstance(name, str | None):
        raise Unreadable("query or operationName is not a string")
    operation, fields, nested = graphql.summarize(text, name or None)
    return {"operation": operation, "fields": fields, "nested": nested}


def check_hash(text: object, extensions: object) -> None:
    """A server may run what the hash names, and not the text that came with it."""
    digest = hashlib.sha256(str(text).encode()).hexdigest()
    persisted = extensions.get("persistedQuery") if isinstance(extensions, dict) else None
    if persisted != {"version": 1, "sha256Hash": digest}:
        raise Unreadable("the persisted query's hash is not that of the text")
