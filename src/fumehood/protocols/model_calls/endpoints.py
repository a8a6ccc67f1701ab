"""What a request's head says: which vendor's format its body has, and whether that can be read."""

import re
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

from fumehood.protocols import http
from fumehood.protocols.attributes import CHARSET, CONTENT_TYPE, MAX_PAIRS, Unreadable
from fumehood.protocols.model_calls.needs import Need, inert

MAX_BODY = 64 * 1024 * 1024  # before and after it is decompressed. Vendors take 20 to 50 MB of images

# Each vendor also serves the others' formats, so the path decides. Only more of a path changes its meaning.
END = r"(?![\w-]|/+\w)"
FORMATS = {
    "anthropic": re.compile(
        rf"(/messages(/count_tokens|/batches)?|/complete|/anthropic/models/[^/:]*:(stream)?rawpredict){END}"
    ),
    "openai": re.compile(rf"/(responses(/compact|/input_tokens)?|completions|embeddings){END}"),
    "gemini": re.compile(
        r":(\w{0,16}(generate|embed)(contents?|answer)|(count|compute)tokens|predict(longrunning)?)" + END
    ),
    "interactions": re.compile(rf"/interactions{END}"),
}
# The provider only stores or transcribes these bodies: uploads, recordings and telemetry.
INERT = re.compile(
    r"[\w/.-]*(/files|/uploads/[\w-]+/parts|/audio/(transcriptions|translations)"
    r"|/event_logging[\w/]*|/metrics|/analytics-events/events|:recordCodeAssistMetrics)"
)
# Google takes a call's fields from the query too, and its own parameters, such as $req, start with $.
PARAMETERS = frozenset(
    b"beta api-version alt $alt key prettyPrint $prettyPrint fields $fields $.xgafv "
    b"limit order after after_id before_id".split()
)


class Endpoint(NamedTuple):
    formats: tuple[str, ...]  # that the body is read in; none if it is not read
    is_model_call: bool  # so that each of its fields must be a known one
    needs: list[Need]


def endpoint_of(api: str, target: bytes, headers: http.Headers, has_body: bool, websocket: bool) -> Endpoint:
    """Raises Unreadable for a model call whose body is not JSON."""
    path = http.path_of(target)
    formats = formats_at(path)
    needs = unknown_parameters(target.partition(b"?")[2], bool(formats))
    if websocket:
        needs.append(Need("unknown", "websocket" + inert(path)))
    if not has_body or (not formats and INERT.fullmatch(path)):
        return Endpoint((), bool(formats), needs)
    if is_json(headers):
        return Endpoint(formats or (api,), bool(formats), needs)
    if formats:
        raise Unreadable("its Content-Type is not application/json, in UTF-8")
    return Endpoint((), False, [*needs, Need("unknown", "body" + inert(path))])


def formats_at(path: str) -> tuple[str, ...]:
    """For every way in which a server might read the path."""
    decoded = path
    for _ in range(http.MAX_DECODINGS):
        decoded = unquote(decoded)
    spellings = {one.casefold() for spelling in (path, decoded) for one in http.readings(spelling)}
    return tuple(name for name, ending in FORMATS.items() if any(map(ending.search, spellings)))


def unknown_parameters(query: bytes, is_model_call: bool) -> list[Need]:
    pairs = re.split(rb"[&;]", query, maxsplit=MAX_PAIRS)
    if len(pairs) > MAX_PAIRS:
        raise Unreadable(f"its query has more than {MAX_PAIRS} fields")
    if b";" in query:  # Google's own clients send $alt=json;enum-encoding=int
        pairs = [pair for pair in pairs if pair != b"enum-encoding=int"]
    names = dict.fromkeys(unquote_to_bytes(pair.partition(b"=")[0]) for pair in pairs if pair)
    unknown = [name for name in names if name not in PARAMETERS and (is_model_call or b"$" in name)]
    return [Need("unknown", "query/" + inert(name.decode(errors="replace"))) for name in unknown]


def is_json(headers: http.Headers) -> bool:
    """Exactly: with application/json+protobuf, Google reads fields by position."""
    types = [value.lower() for name, value in headers if http.fold(name) == b"content-type"]
    parts = CONTENT_TYPE.fullmatch(types[0]) if len(types) == 1 else None
    if not parts or parts[1] != b"application/json":
        return False
    return set(CHARSET.findall(parts[2])) <= {b"utf-8", b"utf8"}


def too_large() -> Unreadable:
    return Unreadable(f"its body is larger than {MAX_BODY >> 20} MiB")


def refusal(why: Unreadable) -> http.Unacceptable:
    remedy = (
        'correct the request; or, to let through all that its calls ask for, give the service api = "none"'
    )
    return http.Unacceptable("unreadable", f"the call cannot be read: {why}", remedy=remedy)
