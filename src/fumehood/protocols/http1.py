"""Parses HTTP/1.1 requests, without I/O. What two parsers could frame differently is refused."""

import re

import msgspec

from fumehood.protocols.http import Headers

MAX_HEAD = 64 * 1024  # room for large bearer tokens; trailers have the same bound
MAX_FIELDS = 1000
MAX_CHUNK_LINE = 1024  # a size, and an extension such as a signature

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
_TEXT = rb"[\t\x20-\x7e\x80-\xff]*+"
TOKEN, TEXT = re.compile(_TOKEN), re.compile(_TEXT)
TARGET = re.compile(rb"[\x21\x22\x24-\x7e\x80-\xff]++")  # no fragment
AUTHORITY = re.compile(rb"(?:[-._0-9A-Za-z]{1,255}|\[[.:0-9A-Fa-f]{2,45}\])(?::[0-9]{1,5})?")
LENGTH = re.compile(rb"[0-9]{1,18}")
REQUEST_LINE = re.compile(rb"(?:\r\n)?(%s) (%s) HTTP/1\.([01])\r\n" % (_TOKEN, TARGET.pattern))
FIELDS = re.compile(rb"(?:%s:%s\r\n|(?!))*+\r\n" % (_TOKEN, _TEXT))
ABSOLUTE = re.compile(rb"(?i)http(s?)://([^/?]*)(.*)")
CHUNK_LINE = re.compile(
    rb'([0-9A-Fa-f]{1,15})(?:;%s(?:=(?:%s|"[ !#-\[\]-~]*+"))?|(?!))*+\r\n' % (_TOKEN, _TOKEN),
)
BARE_LF = re.compile(rb"(?<!\r)\n")

FRAMING = frozenset({b"host", b"content-length", b"transfer-encoding"})
HOP_BY_HOP = FRAMING | {
    *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"),
    *(b"te", b"upgrade", b"expect", b"http2-settings"),
}


class BadRequest(ValueError):
    """The reason quotes nothing of the request, so it is safe to log."""

    def __init__(self, status: int, code: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.code = code
        self.reason = reason


class Head(msgspec.Struct):
    method: str
    target: bytes  # path and query
    authority: str
    headers: Headers  # without Host, framing and hop-by-hop headers
    length: int | None  # None if the body comes in chunks
    upgrade: str | None  # the protocol that the client asks to switch to, in lower case
    raw: bytes
    http10: bool
    keep_alive: bool
    expects_continue: bool


class Body(msgspec.Struct):
    data: bytes  # empty if the bytes were only framing
    raw: bytes


class End(msgspec.Struct):
    """Every request has one, with or without a body."""

    trailers: Headers
    raw: bytes


Event = Head | Body | End
HEAD, SIZED, CHUNK_SIZE, CHUNK, CHUNK_END, TRAILERS = range(6)


def malformed(reason: str) -> BadRequest:
    return BadRequest(400, "malformed_request", reason)


def ambiguous(reason: str) -> BadRequest:
    return BadRequest(400, "ambiguous_framing", reason)


def too_large() -> BadRequest:
    return BadRequest(431, "head_too_large", f"the headers exceed {MAX_HEAD} bytes or {MAX_FIELDS} fields")


class RequestParser:
    """Of one connection. It is of no more use after it has raised BadRequest."""

    __slots__ = ("buffer", "left", "searched", "state", "upgrading")

    def __init__(self) -> None:
        self.buffer = bytearray()  # what no event has consumed yet
        self.state = HEAD
        self.left = 0
        self.searched = 0  # so that a head which comes byte by byte is scanned once
        self.upgrading = False

    def feed(self, data: bytes) -> list[Event]:
        """Stops after a request to upgrade. Then take `rest()`, or feed again to go on with HTTP."""
        self.buffer += data
        events = []
        while event := self.next_event():
            events.append(event)
            if self.upgrading and type(event) is End:
                break
        return events

    def rest(self) -> bytes:
        return self.take(len(self.buffer))

    def next_event(self) -> Event | None:
        """For a caller that adds to `buffer` itself, and takes events at its own pace."""
        state, buffer = self.state, self.buffer
        if state == SIZED and not self.left:
            self.state = HEAD
            return End([], b"")
        if not buffer:
            return None
        if state == HEAD:
            if not (buffer[0] == 13 or TOKEN.match(buffer, 0, 1)):
                raise malformed("this is not an HTTP request")
            if (raw := self.through(b"\r\n\r\n", MAX_HEAD)) is None:
                return None
            head = parse_head(raw)
            self.upgrading = head.upgrade is not None
            self.state, self.left = (CHUNK_SIZE, 0) if head.length is None else (SIZED, head.length)
            return head
        if state in (SIZED, CHUNK):
            data = self.take(self.left)
            self.left -= len(data)
            if state == CHUNK and not self.left:
                self.state = CHUNK_END
            return Body(data, data)
        if state == TRAILERS:
            raw = self.take(2) if buffer.startswith(b"\r\n") else self.through(b"\r\n\r\n", MAX_HEAD)
            if raw is None:
                return None
            self.state = HEAD
            return End(check_trailers(parse_fields(raw, 0)), raw)
        return self.chunk_framing()

    def chunk_framing(self) -> Body | None:
        if self.state == CHUNK_END:
            if not b"\r\n".startswith(self.buffer[:2]):
                raise ambiguous("a chunk is longer than its size says")
            if len(self.buffer) < 2:
                return None
            self.state = CHUNK_SIZE
            return Body(b"", self.take(2))
        if (raw := self.through(b"\r\n", MAX_CHUNK_LINE)) is None:
            return None
        if not (line := CHUNK_LINE.fullmatch(raw)):
            raise ambiguous("a chunk's size is malformed")
        self.left = int(line[1], 16)
        self.state = CHUNK if self.left else TRAILERS
        return Body(b"", raw)

    def through(self, mark: bytes, most: int) -> bytes | None:
        """Takes all up to and with the mark, if it has come."""
        found = self.buffer.find(mark, max(self.searched - 3, 0), most)
        end = min(len(self.buffer), most) if found < 0 else found + len(mark)
        if found < 0 or self.buffer.count(b"\n", 0, end) != self.buffer.count(b"\r\n", 0, end):
            if BARE_LF.search(self.buffer, self.searched, end):
                raise ambiguous("a line ends with LF alone")
            if end == most:
                raise too_large() if most == MAX_HEAD else ambiguous("a chunk's size is malformed")
            self.searched = end
            return None
        return self.take(end)

    def take(self, size: int) -> bytes:
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        self.searched = 0
        return data


def parse_fields(raw: bytes, start: int) -> Headers:
    if not FIELDS.fullmatch(raw, start):
        raise malformed("a header is folded, has a space before its colon, or holds a control character")
    lines = raw[start:].split(b"\r\n")[:-2]
    if len(lines) > MAX_FIELDS:
        raise too_large()
    fields = []
    for line in lines:
        name, _, value = line.partition(b":")
        fields.append((name, value.strip(b" \t")))
    return fields


def check_trailers(fields: Headers) -> Headers:
    if any(name.lower() in HOP_BY_HOP for name, _ in fields):
        raise ambiguous("a trailer is a framing or connection header")
    return fields


def parse_head(raw: bytes) -> Head:
    if not (line := REQUEST_LINE.match(raw)):
        raise malformed("the request line is not that of HTTP/1.1 or HTTP/1.0")
    method, target, http10 = line[1].decode(), line[2], line[3] == b"0"
    headers = []
    hop: dict[bytes, list[bytes]] = {}
    for field in parse_fields(raw, line.end()):
        if (name := field[0].lower()) in HOP_BY_HOP:
            hop.setdefault(name, []).append(field[1])
        else:
            headers.append(field)
    authority = one_authority(method, hop.get(b"host", []))
    if target[0] != 47 and (method, target) != ("OPTIONS", b"*"):
        target = origin_form(target, authority)
    upgrade, keep_alive = None, not http10
    if b"connection" in hop:
        options = {option.strip(b" \t") for option in b",".join(hop[b"connection"]).lower().split(b",")}
        if options & FRAMING:
            raise ambiguous("Connection names a framing header")
        if not options <= HOP_BY_HOP:
            headers = [field for field in headers if field[0].lower() not in options]
        keep_alive = b"close" not in options and (not http10 or b"keep-alive" in options)
        if b"upgrade" in options and b"upgrade" in hop and not http10:
            upgrade = b",".join(hop[b"upgrade"]).lower().decode("latin-1")
    expects = b"expect" in hop and not http10
    if expects and b",".join(hop[b"expect"]).lower() != b"100-continue":
        raise BadRequest(417, "malformed_request", "the only known expectation is 100-continue")
    length = body_length(hop.get(b"content-length"), hop.get(b"transfer-encoding"), http10)
    return Head(method, target, authority, headers, length, upgrade, raw, http10, keep_alive, expects)


def one_authority(method: str, hosts: list[bytes]) -> str:
    if method.upper() == "CONNECT":
        raise BadRequest(405, "connect_refused", "CONNECT is refused: connect to the host itself")
    if len(hosts) != 1 or not AUTHORITY.fullmatch(hosts[0]):
        raise BadRequest(400, "ambiguous_host", "a request needs exactly one well-formed Host")
    return hosts[0].decode()


def origin_form(target: bytes, authority: str) -> bytes:
    if not (url := ABSOLUTE.fullmatch(target)):
        raise malformed("the target is neither a path nor an HTTP URL")
    default = b":443" if url[1] else b":80"
    if url[2].lower().removesuffix(default) != authority.encode().lower().removesuffix(default):
        raise BadRequest(400, "ambiguous_host", "the target and Host name different hosts")
    return url[3] if url[3].startswith(b"/") else b"/" + url[3]


def body_length(lengths: list[bytes] | None, codings: list[bytes] | None, http10: bool) -> int | None:
    if codings:
        if lengths:
            raise ambiguous("the request has both Content-Length and Transfer-Encoding")
        if http10 or b",".join(codings).lower() != b"chunked":
            raise ambiguous("the only transfer coding allowed is chunked, once, in HTTP/1.1")
        return None
    if not lengths:
        return 0
    if len(lengths) > 1 or not LENGTH.fullmatch(lengths[0]):
        raise ambiguous("Content-Length is repeated or malformed")
    return int(lengths[0])
