"""Takes a secret out of a response that echoes it.

The filler is as long as what it hides, so lengths, ranges and frames stay valid.
"""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence

from fumehood.protocols.http import Headers, is_grpc, value_of, without, words

FILLER = b"*"
CONTROL = bytes([*range(32), 127])
STEP = 64 * 1024  # the most that one step of decompression yields, whatever the ratio
CODINGS = (b"gzip", b"x-gzip", b"deflate")
OF_THE_CODED_BYTES = (b"content-encoding", b"content-md5", b"content-digest", b"repr-digest", b"digest")
NEGOTIATION = (b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions")


class Unreadable(Exception):
    """The response could hide a secret where scrubbing cannot see it."""


def scrub(data: bytes, needles: Sequence[bytes], onto: bytes | None = None) -> bytes:
    """Fills every place where a needle is in the data, overlaps too. `onto` is a copy with earlier fills."""
    filled = None
    for needle in needles:
        at = data.find(needle)
        while at >= 0:
            filled = filled or bytearray(onto or data)
            filled[at : at + len(needle)] = FILLER * len(needle)
            at = data.find(needle, at + 1)
    return bytes(filled) if filled else onto or data


def scrub_headers(headers: Headers, needles: Sequence[bytes]) -> Headers:
    text = b"\n".join(map(b": ".join, headers))
    if scrub(text, needles) is text:
        return headers
    return [(scrub(name, needles), scrub(value, needles)) for name, value in headers]


class Scrubber:
    """For a stream. It holds back what follows the last control byte, up to one byte less than a needle.

    Whether that looks like a needle must play no part: where a server reflects the workload's text,
    the size and timing of the pieces would tell a right guess at the secret's start from a wrong one.
    """

    def __init__(self, needles: Sequence[bytes]) -> None:
        self.needles = needles
        self.reach = max(map(len, needles), default=1) - 1
        self.stops = CONTROL.translate(None, b"".join(needles))  # no needle continues past one of these
        self.context = b""  # the last bytes as they came, in which a needle may have begun
        self.held = b""  # the end of the context that has not gone out, with its fills

    def feed(self, data: bytes) -> bytes:
        raw, sent = self.context + data, len(self.context) - len(self.held)
        onto = None if self.context.endswith(self.held) else self.context[:sent] + self.held + data
        filled = scrub(raw, self.needles, onto)
        start = max(0, len(raw) - self.reach)
        start = max([start, *(raw.rfind(stop, start) + 1 for stop in self.stops)])
        cut = max(start, sent)
        self.context, self.held = raw[start:], filled[cut:]
        return filled[sent:cut]

    def flush(self) -> bytes:
        """The context stays, so the rest of a needle that continues is still filled."""
        rest, self.held = self.held, b""
        return rest


class Body:
    """Scrubs a body as it comes."""

    same_length = True

    def __init__(self, needles: Sequence[bytes]) -> None:
        self.scrubber = Scrubber(needles)

    def feed(self, data: bytes) -> Iterator[bytes]:
        yield self.scrubber.feed(data)

    def release(self) -> bytes:
        """What is held back, for when the server pauses."""
        return self.scrubber.flush()

    def finish(self) -> bytes:
        return self.release()

    def whole(self, data: bytes) -> bytes:
        """For a body that has come in one piece, and keeps its length."""
        return scrub(data, self.scrubber.needles)


class Compressed(Body):
    """Decodes gzip or deflate, of any number of members, for another body."""

    same_length = False

    def __init__(self, inner: Body) -> None:
        self.inner = inner
        self.scrubber = inner.scrubber
        self.member: zlib._Decompress | None = None
        self.start = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, self.start, full = self.start + data, b"", False
        while data or full:
            if self.member is None:
                if len(data) < 2:
                    self.start = data
                    return
                # Some servers send deflate without its zlib wrapper.
                wrapped = data[:2] == b"\x1f\x8b" or (
                    data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0
                )
                self.member = zlib.decompressobj(32 + zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)
            try:
                plain = self.member.decompress(data, STEP)
            except zlib.error:
                raise Unreadable("its compressed body is damaged") from None
            data, full = self.member.unconsumed_tail, len(plain) == STEP
            if self.member.eof:
                data, full, self.member = self.member.unused_data, False, None
            yield from self.inner.feed(plain)

    def release(self) -> bytes:
        return self.inner.release()

    def finish(self) -> bytes:
        if self.member or self.start:
            raise Unreadable("its compressed body is cut short")
        return self.inner.finish()


class Framed(Body):
    """Scrubs payloads and not their frames. The peer may be waiting, so a message's end is never held."""

    def __init__(self, needles: Sequence[bytes]) -> None:
        super().__init__(needles)
        self.unparsed = b""
        self.left = 0  # of this frame's payload
        self.last = True  # whether this frame ends a message
        self.clean = bytearray()
        self.layout: deque[bytes | int] = deque()  # what is to go out: framing, or so many clean bytes

    def frame(self, data: bytes) -> bytes | None:
        """The framing that the data starts with, once it is all there. Sets `left` and `last`."""
        raise NotImplementedError

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, at = self.unparsed + data, 0
        while at < len(data):
            if self.left:
                part = data[at : at + self.left]
                self.left -= len(part)
                self.clean += self.scrubber.feed(part)
                self.layout.append(len(part))
            elif part := self.frame(data[at : at + 127]) or b"":  # room for a whole WebSocket control frame
                self.layout.append(part)
            else:
                break
            at += len(part)
            if self.last and not self.left:
                self.clean += self.scrubber.flush()
        self.unparsed = data[at:]
        yield self.pour()
        if len(self.layout) > STEP:
            raise Unreadable("it has too many frames without data")

    def whole(self, data: bytes) -> bytes:
        return b"".join(self.feed(data)) + self.finish()

    def release(self) -> bytes:
        self.clean += self.scrubber.flush()
        return self.pour()

    def pour(self) -> bytes:
        out = bytearray()
        while self.layout:
            item = self.layout.popleft()
            if isinstance(item, bytes):
                out += item
                continue
            ready = self.clean[:item]
            out += ready
            del self.clean[:item]
            if len(ready) < item:
                self.layout.appendleft(item - len(ready))
                break
        return bytes(out)

    def finish(self) -> bytes:
        if self.left or self.unparsed or self.layout:
            raise Unreadable("it ends inside a message")
        return b""


class GrpcMessages(Framed):
    def frame(self, data: bytes) -> bytes | None:
        if data[0]:
            raise Unreadable("it has a compressed gRPC message")
        if len(data) < 5:
            return None
        self.left = int.from_bytes(data[1:5])
        return data[:5]


class WebSocketFrames(Framed):
    def frame(self, data: bytes) -> bytes | None:
        if len(data) < 2:
            return None
        control, length = data[0] & 0x08, data[1]
        if data[0] & 0x70 or length > (125 if control else 127):
            raise Unreadable("it has a compressed, masked or malformed WebSocket frame")
        size = 2 + (length if control else {126: 2, 127: 8}.get(length, 0))
        if len(data) < size:
            return None
        if control:  # it may come between the fragments of a message
            return data[:2] + scrub(data[2:size], self.scrubber.needles)
        self.left = int.from_bytes(data[2:size]) if size > 2 else length
        self.last = bool(data[0] & 0x80)
        return data[:size]


def ask_for_readable(method: str, headers: Headers) -> Headers:
    """A request's headers, offering only encodings that can be scrubbed."""
    kept, coding, whole = [], b"identity", method != "HEAD"
    for header in headers:
        name = header[0].lower()
        if name not in NEGOTIATION:
            kept.append(header)
            whole = whole and name != b"range"  # a part of a compressed body cannot be decoded
        elif name == b"grpc-accept-encoding":
            kept.append((name, b"identity"))
        elif name == b"accept-encoding" and b"gzip" in words(header[1]):
            coding = b"gzip"
    kept.append((b"Accept-Encoding", coding if whole else b"identity"))
    return kept


def reader_for(status: int, headers: Headers, empty: bool, needles: Sequence[bytes]) -> tuple[Headers, Body]:
    """A response's headers as the workload gets them, and what its body must go through."""
    body = Body(needles)
    if status == 101:
        if value_of(headers, b"sec-websocket-extensions"):
            raise Unreadable("it uses a WebSocket extension")
        return scrub_headers(headers, needles), WebSocketFrames(needles)
    if is_grpc(headers):
        body = GrpcMessages(needles)
    coded = value_of(headers, b"content-encoding")
    if coded and (codings := [coding for coding in words(coded) if coding != b"identity"]):
        if not empty and (len(codings) > 1 or codings[0] not in CODINGS):
            raise Unreadable("its Content-Encoding is not gzip or deflate")
        if not empty and status == 206:
            raise Unreadable("it is a range of a compressed body")
        headers, body = without(headers, *OF_THE_CODED_BYTES), Compressed(body)
    return scrub_headers(headers, needles), body
