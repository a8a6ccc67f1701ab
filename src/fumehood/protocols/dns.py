"""Just enough DNS for a stub resolver: one question in, at most one IPv4 address out."""

import struct
from typing import NamedTuple

MAX_NAME, MAX_LABEL = 255, 63  # on the wire, as RFC 1035 has them
A, INTERNET = 1, 1
NO_ERROR, FORMAT_ERROR, NO_SUCH_NAME = 0, 1, 3

_HEADER = struct.Struct(">6H")  # id, flags, then the counts of questions and of three kinds of record
_RESPONSE, _OPCODE, _AUTHORITATIVE = 0x8000, 0x7800, 0x400
_RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x100, 0x80
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789-_")


class Query(NamedTuple):
    name: str  # lower case, with no final dot; any unusual byte, a dot within a label too, is \DDD
    wants_address: bool
    wire: bytes  # the header and the question, as they came


def parse(packet: bytes) -> Query:
    """ValueError for anything but a standard query with one uncompressed question."""
    if len(packet) < _HEADER.size:
        raise ValueError("the header is cut short")
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("not a standard query with one question")
    labels, at = [], _HEADER.size
    while at < len(packet) and (size := packet[at]):
        label, at = packet[at + 1 : at + 1 + size].lower(), at + 1 + size
        if size > MAX_LABEL or at - _HEADER.size >= MAX_NAME:
            raise ValueError("the name is compressed or too long")
        labels.append("".join(chr(byte) if byte in _PLAIN else f"\\{byte:03d}" for byte in label))
    if len(packet) < at + 5:
        raise ValueError("the question is cut short")
    return Query(
        ".".join(labels), struct.unpack_from(">HH", packet, at + 1) == (A, INTERNET), packet[: at + 5]
    )


def answer(query: Query, code: int = NO_ERROR, address: bytes | None = None) -> bytes:
    """The address is given only if it was asked for. It may not be cached, as the rules can change."""
    record = b""
    if address and query.wants_address:
        record = struct.pack(">HHHIH4s", 0xC000 | _HEADER.size, A, INTERNET, 0, 4, address)
    return _reply(query.wire, code, 1, bool(record)) + query.wire[_HEADER.size :] + record


def reject(packet: bytes) -> bytes | None:
    """The reply to what `parse` refused. A response gets none, or two servers could talk for ever."""
    if len(packet) < _HEADER.size or _HEADER.unpack_from(packet)[1] & _RESPONSE:
        return None
    return _reply(packet, FORMAT_ERROR, 0, 0)


def _reply(packet: bytes, code: int, questions: int, answers: int) -> bytes:
    serial, asked, *_ = _HEADER.unpack_from(packet)
    flags = _RESPONSE | _AUTHORITATIVE | _RECURSION_AVAILABLE | asked & (_OPCODE | _RECURSION_DESIRED) | code
    return _HEADER.pack(serial, flags, questions, answers, 0, 0)
