"""MCP over standard input and output, where a line is a message.

The front finds where a message's ids are, so the broker can swap them without parsing it.
"""

import json
import re
from typing import Any

import msgspec

from fumehood.protocols import http
from fumehood.protocols.mcp import VERSION_KEY

MAX_ID = 256
SPACE = re.compile(r"[ \t\r\n]*")
# JSON has the first two only between values and the rest only in strings. Some readers end a line at each.
BREAKS = {b"\n": b" ", b"\r": b" "} | {c.encode(): b"\\u%04x" % ord(c) for c in "\x85\u2028\u2029"}
scan = json.JSONDecoder().raw_decode

Span = tuple[int, int]


class Outline(msgspec.Struct, frozen=True):
    method: str = ""  # none in an answer to the server's own request
    stateless: bool = False  # it states its revision, as every request does from 2026-07-28
    id: Span | None = None
    token: Span | None = None  # for progress
    cancels: Span | None = None


def read(request: Any, body: bytes, complete: bool, settings: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Asked only once `mcp.read` has accepted the body, so its limits of size and nesting hold."""
    try:
        return msgspec.structs.asdict(outline(body)), {}
    except ValueError as why:
        return {}, {"message": str(why)}


def outline(body: bytes) -> Outline:
    """Raises ValueError unless the body is one JSON object."""
    text = body.decode("latin-1")  # so that positions count bytes
    try:
        if not isinstance(json.loads(body.decode()), dict):
            raise ValueError("it is not one JSON object")
        top = members(text, (past_space(text, 0), 0))
        params = members(text, top.get("params"))
        meta = members(text, params.get("_meta"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    method = scan(text, top["method"][0])[0] if "method" in top else ""
    if not isinstance(method, str) or ("method" in top and not method):
        raise ValueError("its method is not a name")
    cancels = params.get("requestId") if method == "notifications/cancelled" else None
    return Outline(
        ascii(method[:100])[1:-1], VERSION_KEY in meta, top.get("id"), meta.get("progressToken"), cancels
    )


def past_space(text: str, at: int) -> int:
    found = SPACE.match(text, at)
    return found.end() if found else at


def members(text: str, value: Span | None) -> dict[str, Span]:
    """Where the values of an object are, in text that is known to be JSON."""
    found: dict[str, Span] = {}
    if value is None or text[value[0]] != "{":
        return found
    at = value[0]
    while text[at] != "}" and text[at := past_space(text, at + 1)] != "}":
        key, at = scan(text, at)
        start = past_space(text, past_space(text, at) + 1)
        if key in found:
            raise ValueError("it has a key twice")
        found[key] = start, scan(text, start)[1]
        at = past_space(text, found[key][1])
    return found


def id_at(body: bytes, span: Span) -> bytes:
    """An id as the client wrote it."""
    found = body[span[0] : span[1]]
    if len(found) > MAX_ID or not re.fullmatch(rb'-?\d+|"(?:[^"\\\x00-\x1f]|\\[ -~])*"', found):
        raise http.malformed(f"an id is not a whole number or a string of up to {MAX_ID} bytes")
    return found


def renumbered(body: bytes, number: int, *spans: Span | None) -> bytes:
    for start, end in sorted(filter(None, spans), reverse=True):
        body = b"%b%d%b" % (body[:start], number, body[end:])
    return body


def as_line(message: bytes) -> bytes:
    for mark, harmless in BREAKS.items():
        message = message.replace(mark, harmless)
    return message + b"\n"
