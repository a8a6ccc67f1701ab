"""Finds the hosts that a cleartext HTTP/2 client names, without I/O, and leaves its frames as they are."""

from collections.abc import Iterator

import hpack

from fumehood.protocols.http1 import MAX_HEAD, BadRequest, malformed, too_large
from fumehood.protocols.opening import PREFACE

HEADERS, PUSH_PROMISE, CONTINUATION = 1, 5, 9
END_HEADERS, PADDED, PRIORITY = 0x4, 0x8, 0x20
MAX_TABLE = 64 * 1024  # the server sets the real bound, and we do not hear it


class FrameReader:
    """Of one connection, from its preface on."""

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.passing = len(PREFACE)  # bytes that are still to come and need no reading
        self.block = bytearray()  # of the headers so far
        self.held = 0  # the size of the frames that it came in
        self.newest = 0
        self.decoder = hpack.Decoder(MAX_HEAD)
        self.decoder.max_allowed_table_size = MAX_TABLE

    def feed(self, data: bytes) -> Iterator[tuple[list[bytes], bytes]]:
        """Pieces of the wire, each after the hosts that it names. Raises BadRequest."""
        buffer = self.buffer
        buffer += data
        while buffer:
            if size := min(self.passing, len(buffer)):
                self.passing -= size
                yield [], self.take(size)
                continue
            if len(head := buffer[self.held : self.held + 9]) < 9:
                return
            end, kind, flags = self.held + 9 + int.from_bytes(head[:3]), head[3], head[4]
            if kind == PUSH_PROMISE or (kind == CONTINUATION) != bool(self.held):
                raise malformed("an HTTP/2 frame is out of place")
            if kind not in (HEADERS, CONTINUATION):
                self.passing = end
                continue
            if end > MAX_HEAD:
                raise too_large()
            if end > len(buffer):
                return
            payload = buffer[self.held + 9 : end]
            self.block += fragment(payload, flags) if kind == HEADERS else payload
            self.held = end
            if flags & END_HEADERS:
                yield self.hosts(stream=int.from_bytes(buffer[5:9]) & 0x7FFFFFFF), self.take(end)

    def take(self, size: int) -> bytes:
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        return data

    def hosts(self, stream: int) -> list[bytes]:
        try:
            fields = [
                (bytes(f[0]).lower(), bytes(f[1])) for f in self.decoder.decode(bytes(self.block), True)
            ]
        except hpack.HPACKError:
            raise malformed("the HTTP/2 headers cannot be decoded, or are too large") from None
        self.block.clear()
        self.held = 0
        if any(name == b":method" and value.upper() == b"CONNECT" for name, value in fields):
            raise BadRequest(405, "connect_refused", "CONNECT is refused: connect to the host itself")
        if any(name == b":path" and value[:1] != b"/" and value != b"*" for name, value in fields):
            raise malformed("the target is not a path")
        hosts = [value for name, value in fields if name in (b":authority", b"host")]
        if stream > self.newest and not hosts:  # only trailers may name none
            raise BadRequest(400, "ambiguous_host", "a request needs an :authority")
        self.newest = max(self.newest, stream)
        return hosts


def fragment(payload: bytearray, flags: int) -> bytearray:
    padded = bool(flags & PADDED)
    start = padded + (5 if flags & PRIORITY else 0)
    end = len(payload) - (payload[0] if padded and payload else 0)
    if start > end:
        raise malformed("an HTTP/2 frame is shorter than its padding")
    return payload[start:end]
