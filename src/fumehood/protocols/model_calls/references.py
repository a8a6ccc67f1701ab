"""The shapes of values that name something outside the call: a URL, or the ID of stored data."""

import re
from typing import Any

from fumehood.protocols import http
from fumehood.protocols.hosts import canonical_host
from fumehood.protocols.model_calls.needs import MAX_NAME, MAX_URL, Need, Verb, inert
from fumehood.protocols.model_calls.walk import Shape, Walk

INLINE = re.compile(r"data:(?![/\\])", re.I | re.A)
# No user name, backslash or white space before the path: parsers of URLs disagree about those.
URL = re.compile(
    r"(https?|gs|bq)://([\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?(/[ -\"$->@-~]*)?(?:[?#][ -~]*)?", re.I | re.A
)
GEMINI_FILE = re.compile(r"(?:https://generativelanguage\.googleapis\.com/v1\w*/)?files/([\w-]+)", re.A)


def url_for(verb: Verb) -> Shape:
    def shape(walk: Walk, value: Any) -> None:
        if isinstance(value, list):
            walk.each(shape, value)
        elif isinstance(value, dict):  # such as {"url": ..., "detail": "low"}
            for key, item in value.items():
                walk.enter(key, shape if key.lower().endswith(("url", "uri")) else url_or_text, item)
        elif not isinstance(value, str):
            walk.refuse("is not a URL")
        elif value and not INLINE.match(value):
            walk.add(_need_for(walk, verb, value))

    return shape


def _need_for(walk: Walk, verb: Verb, url: str) -> Need:
    parts = URL.fullmatch(url) if len(url) <= MAX_URL else None
    if len(url) <= MAX_NAME and (file := GEMINI_FILE.fullmatch(url)):
        return Need("stored", f"file/{file[1]}")
    try:
        if not parts:
            raise ValueError
        path = http.path_of((parts[3] or "/").replace(" ", "%20").replace("*", "%2A").encode())
        if (scheme := parts[1].lower()) in ("gs", "bq"):
            return Need("stored", f"{scheme}/{inert(parts[2])}{path}", url=url)
        return Need(verb, canonical_host(parts[2]) + path, url=url)
    except (ValueError, http.Unacceptable):
        walk.refuse("is not a plain http, https, gs or data URL, in ASCII, with no user name or dot segment")


fetched, mcp_server = url_for("fetch"), url_for("mcp")


def url_or_text(walk: Walk, value: Any) -> None:
    """Meant for base64, which has no colon. Some providers take a URL there too."""
    if isinstance(value, list | dict) or (isinstance(value, str) and ":" in value):
        fetched(walk, value)


def stored(kind: str) -> Shape:
    def shape(walk: Walk, value: Any) -> None:
        if isinstance(value, list):
            walk.each(shape, value)
        elif isinstance(value, dict) and value.keys() == {"id"}:
            walk.enter("id", shape, value["id"])
        elif not isinstance(value, str) or len(value) > MAX_NAME or not value.isascii():
            walk.refuse("is not an ID")
        elif ".." in value or "%" in value:  # a provider may put it in a path
            walk.refuse("is not a plain ID")
        elif value:
            walk.add(Need("stored", f"{kind}/{inert(value)}"))

    return shape


def unread_batch(walk: Walk, _: Any) -> None:
    """Its calls are in a file, where they could ask for anything, even if the sandbox uploaded it."""
    walk.add(Need("unknown", "batch/file"))
