"""What an MCP message asks for, in revisions 2025-11-25 and 2026-07-28, and the streams that answer. No I/O.

Size and nesting have the limits of any JSON body that is inspected.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec

from fumehood.protocols import attributes, http
from fumehood.protocols.attributes import Unreadable

MAX_NAME = 4096  # of a tool, a prompt, a URI or an ID
MAX_SUBSCRIPTIONS = 100  # in one request
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
STATELESS = b"2026-07-28"  # the first revision with no sessions
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602
HEADER_MISMATCH, UNSUPPORTED_VERSION = -32020, -32022
NEED_NO_RULE = frozenset(
    [
        "initialize",
        "server/discover",
        "ping",
        "logging/setLevel",
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "resources/unsubscribe",
    ]
)
NOTIFICATIONS = frozenset(
    f"notifications/{name}" for name in ("initialized", "cancelled", "progress", "roots/list_changed")
)
NAMED = {  # the action, and the parameter that names its resource
    "tools/call": ("mcp:call", "name"),
    "prompts/get": ("mcp:prompt", "name"),
    "resources/read": ("mcp:read", "uri"),
    "resources/subscribe": ("mcp:read", "uri"),
}
COMPLETED = {"ref/prompt": NAMED["prompts/get"], "ref/resource": NAMED["resources/read"]}
TOPICS = {"toolsListChanged", "promptsListChanged", "resourcesListChanged", "resourceSubscriptions"}
ANSWER = "answer"  # in place of a method, for the client's answer to a request of the server's
CONTROL = re.compile(r"[\x00-\x1f\x7f]")
WRAPPED = re.compile(rb"=\?base64\?(.*)\?=", re.I)
PARAMETER = b"mcp-param-"
LINE_END = re.compile(rb"\r\n|\r|\n")
EVENT_FIELD = re.compile(rb"(?:id|event|retry)(?::[ -~]*)?")


class Message(msgspec.Struct):
    """One from the client. With no action, it needs no rule."""

    method: str = ""
    id: int | str | None = None  # of a request
    action: str = ""
    names: list[str] = []
    args: dict[str, Any] = {}
    encoded: list[str] = []  # the arguments that are JSON inside a string
    version: str | None = None  # this and the next come with every request since 2026-07-28
    capabilities: dict[str, Any] = {}
    error: int = 0  # JSON-RPC's code, if the message is refused


class UnknownMethod(Unreadable):
    pass


def read(request: Any, body: bytes, complete: bool, settings: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields of a Message, and why it is refused if it is. A refusal keeps the ID, to be answered by."""
    message, unreadable = Message(), {}
    try:
        if not complete:
            raise Unreadable("the body is too large")
        if attributes.media_type(request.headers, body) != b"application/json":
            raise Unreadable("the body is not labelled application/json")
        if body.lstrip().startswith(b"["):
            raise Unreadable("it is a batch; send one message at a time")
        parse_into(attributes.read_json_body(b"application/json", body), message)
    except (Unreadable, UnicodeError) as why:
        message = Message(message.method, message.id, error=error_code(why, message))
        unreadable["message"] = str(why) if isinstance(why, Unreadable) else "it is not valid UTF-8"
    return msgspec.structs.asdict(message), unreadable


def error_code(why: Exception, so_far: Message) -> int:
    if isinstance(why, UnknownMethod):
        return METHOD_NOT_FOUND
    if isinstance(why, UnicodeError) or isinstance(why.__context__, json.JSONDecodeError):
        return PARSE_ERROR
    return INVALID_PARAMS if so_far.method else INVALID_REQUEST


def error_status(message: Message, headers: http.Headers) -> int:
    """For a message that is refused. In a session, 404 would say that the session has ended."""
    if message.id is None or message.error not in (METHOD_NOT_FOUND, INVALID_PARAMS):
        return 400
    if (http.value_of(headers, b"mcp-protocol-version") or b"") < STATELESS:
        return 200
    return 404 if message.error == METHOD_NOT_FOUND else 400


def parse_into(sent: dict[str, Any], message: Message) -> None:
    if sent.get("jsonrpc") != "2.0":
        raise Unreadable("it is not JSON-RPC 2.0")
    if sent.keys() - {"jsonrpc", "id"} in ({"result"}, {"error"}):
        message.method = ANSWER
        return
    if "id" in sent:
        if type(sent["id"]) not in (int, str) or len(str(sent["id"])) > MAX_NAME:
            raise Unreadable("its id is not an integer or a short string")
        message.id = sent["id"]
    if sent.keys() - {"jsonrpc", "id", "method", "params"}:
        raise Unreadable("it has a key that JSON-RPC does not")
    method, params = field(sent, "method", str), field(sent, "params", dict)
    known = (*NEED_NO_RULE, *NAMED, "subscriptions/listen", "completion/complete")
    if method not in (known if "id" in sent else NOTIFICATIONS):
        raise UnknownMethod("its method is not a known " + ("request" if "id" in sent else "notification"))
    message.method = method
    meta = field(params, "_meta", dict)
    message.version = field(meta, VERSION_KEY, str) or None
    message.capabilities = field(meta, CAPABILITIES_KEY, dict)
    if method in NAMED:
        message.action, key = NAMED[method]
        message.names, message.args = [field(params, key, str)], field(params, "arguments", dict)
        message.encoded = [name for name, value in message.args.items() if is_encoded(value)]
    elif method == "completion/complete":  # suggestions tell of what the prompt or resource holds
        ref = field(params, "ref", dict)
        if field(ref, "type", str) not in COMPLETED:
            raise Unreadable("it completes neither a prompt nor a resource")
        message.action, key = COMPLETED[ref["type"]]
        message.names = [field(ref, key, str)]
        message.args = field(field(params, "context", dict), "arguments", dict)
    elif method == "subscriptions/listen":
        topics = field(params, "notifications", dict)
        message.names = field(topics, "resourceSubscriptions", list)
        if topics.keys() - TOPICS or len(message.names) > MAX_SUBSCRIPTIONS:
            raise Unreadable(f"it subscribes to an unknown topic, or to over {MAX_SUBSCRIPTIONS} resources")
        message.action = "mcp:read" if message.names else ""
    if not all(map(is_name, message.names)):
        raise Unreadable("a name or URI is missing, too long, padded or has a control character")


def field(parent: dict[str, Any], key: str, kind: type) -> Any:
    """Empty if it is absent. Some servers would take `Arguments` for `arguments`, where no rule looked."""
    if any(other != key and other.upper().casefold() == key.casefold() for other in parent):
        raise Unreadable(f"the key {key} is spelt in another case")
    value = parent.get(key)
    if value is not None and type(value) is not kind:
        raise Unreadable(f"{key} has the wrong type")
    return kind() if value is None else value


def is_encoded(value: object) -> bool:
    """The official SDK's servers decode such a string, unless the tool takes that argument as text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", "null")):
        return False
    try:
        json.loads(value, parse_int=str)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True


def takes_text(schema: Any, name: str) -> bool:
    """Whether a tool's input schema lets this argument be a string, or null, and nothing else."""
    try:
        declared = schema["properties"][name]
        kinds = [option["type"] for option in declared.get("anyOf", [declared])]
    except (KeyError, TypeError, AttributeError):
        return False
    return "string" in kinds and all(kind in ("string", "null") for kind in kinds)


def is_name(name: object) -> bool:
    return (
        type(name) is str and 0 < len(name) <= MAX_NAME and name == name.strip() and not CONTROL.search(name)
    )


def uri_readings(uri: str) -> list[str]:
    """As rules see it. A server may drop a query or a fragment, so rules must allow it without those too."""
    decoded = uri.encode()
    for _ in range(http.MAX_DECODINGS):
        decoded = unquote_to_bytes(decoded)
    dotted = http.DOT_SEGMENT.search(decoded.replace(b":", b"/"))
    if dotted or b"\\" in decoded or b"\0" in decoded or unquote_to_bytes(decoded) != decoded:
        raise http.Unacceptable("ambiguous_path", "the URI has a dot segment, a backslash or nested escapes")
    normal = re.sub(r"%[0-9a-fA-F]{2}", lambda escape: http.normal_path(escape[0].encode()), uri)
    return list(dict.fromkeys([normal, re.split(r"[?#]", normal)[0]]))


def mirrored_headers(headers: http.Headers) -> dict[bytes, str]:
    """The headers that repeat a part of the body, on which a server or its proxy may act instead."""
    found: dict[bytes, str] = {}
    for name, value in headers:
        name = http.fold(name)
        if name in (b"mcp-method", b"mcp-name", b"mcp-protocol-version") or name.startswith(PARAMETER):
            if name in found:
                raise mismatch("an Mcp- header is repeated")
            try:
                wrapped = WRAPPED.fullmatch(value)
                found[name] = (base64.b64decode(wrapped[1], validate=True) if wrapped else value).decode()
            except ValueError:
                raise mismatch("an Mcp- header cannot be decoded") from None
    return found


def check_headers(headers: http.Headers, message: Message) -> None:
    found = mirrored_headers(headers)
    if found.get(b"mcp-method", message.method) != message.method:
        raise mismatch("the Mcp-Method header disagrees with the body")
    if b"mcp-name" in found and [found[b"mcp-name"]] != message.names:
        raise mismatch("the Mcp-Name header disagrees with the body")
    if message.version and found.get(b"mcp-protocol-version", message.version) != message.version:
        raise mismatch("the MCP-Protocol-Version header disagrees with the body")
    if message.action != "mcp:call":
        check_parameters(headers, {})


def check_parameters(headers: http.Headers, declared: Mapping[bytes, Any]) -> None:
    for name, text in mirrored_headers(headers).items():
        if name.startswith(PARAMETER) and text not in header_forms(declared.get(name)):
            raise mismatch("an Mcp-Param header disagrees with the arguments, or the tool declares none such")


def declared_parameters(schema: Any, value: Any) -> Iterator[tuple[bytes, Any]]:
    """Each header that a tool's input schema declares, with the argument that it stands for."""
    if isinstance(schema, dict):
        if isinstance(token := schema.get("x-mcp-header"), str):
            yield PARAMETER + http.fold(token.encode()), value
        if isinstance(properties := schema.get("properties"), dict):
            for key, inner in properties.items():
                yield from declared_parameters(inner, value.get(key) if isinstance(value, dict) else None)


def header_forms(value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return (str(value).lower(),)
    if isinstance(value, int | float) and value == int(value):
        return str(int(value)), f"{int(value)}.0"
    return (str(value),) if isinstance(value, str | float) else ()


def mismatch(reason: str) -> http.Unacceptable:
    return http.Unacceptable("header_mismatch", reason, 400, "send headers that repeat what the body says")


class Events:
    """Splits server-sent events. They are written anew, so no client finds one in them that this did not."""

    def __init__(self) -> None:
        self.line = bytearray()
        self.fields = bytearray()
        self.data = bytearray()
        self.first = True
        self.after_cr = False

    def pending(self) -> int:
        """The bytes of the unfinished event, which the caller bounds."""
        return len(self.line) + len(self.fields) + len(self.data)

    def feed(self, piece: bytes) -> Iterator[tuple[bytes, bytes | None]]:
        """Each finished event's other fields, as lines, and its data."""
        if not piece:
            return
        *ended, rest = LINE_END.split(piece.removeprefix(b"\n") if self.after_cr else piece)
        self.after_cr = piece.endswith(b"\r")
        for end in ended:
            line = bytes(self.line + end).removeprefix(b"\xef\xbb\xbf" if self.first else b"")
            self.line.clear()
            self.first = False
            name, _, value = line.partition(b":")
            if name == b"data":
                self.data += value.removeprefix(b" ") + b"\n"
            elif line:
                self.fields += (line if EVENT_FIELD.fullmatch(line) else b":") + b"\n"
            elif self.pending():
                yield bytes(self.fields), bytes(self.data[:-1]) if self.data else None
                self.fields.clear()
                self.data.clear()
        self.line += rest


def event(fields: bytes, data: bytes | None) -> bytes:
    return fields + (b"" if data is None else b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n") + b"\n"
