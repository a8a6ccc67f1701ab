"""Netlink messages as bytes, and the few routing requests that a sandbox's one interface needs."""

from __future__ import annotations

import _socket
import os
import struct

ROUTE, NETFILTER = 0, 12
REQUEST, CREATE, APPEND = 0x1, 0x400, 0x800
_ERROR, _NESTED = 2, 0x8000
_HEADER = struct.Struct("IHHII")  # size, type, flags, sequence number, port

_NEWLINK, _NEWADDR, _NEWROUTE = 16, 20, 24
_LOOPBACK = 1  # the index of lo, in every namespace
_IFF_UP, _IFA_LOCAL, _IFA_F_NODAD = 1, 2, 2
_RTA_OIF, _RTA_PREFSRC = 4, 7
_TABLE_LOCAL, _PROTO_STATIC, _SCOPE_HOST, _RTN_LOCAL = 255, 4, 254, 2


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body


def connect(protocol: int) -> _socket.socket:
    return _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol)


def request(sock: _socket.socket, messages: bytes) -> None:
    """Raises the first error. The kernel does the work within `send`, and answers only what failed."""
    sock.send(messages)
    code = 0
    while True:
        try:
            answer = sock.recv(64, _socket.MSG_DONTWAIT)  # the rest repeats the request
        except BlockingIOError:
            break
        if _HEADER.unpack_from(answer)[1] == _ERROR:
            code = code or -struct.unpack_from("i", answer, _HEADER.size)[0]
    if code:
        raise OSError(code, f"netlink: {os.strerror(code)}")


def set_loopback_up() -> bytes:
    return message(_NEWLINK, 0, struct.pack("BxHiII", 0, 0, _LOOPBACK, _IFF_UP, _IFF_UP))


def add_address(family: int, address: str, prefix: int) -> bytes:
    head = struct.pack("BBBBI", family, prefix, _IFA_F_NODAD, 0, _LOOPBACK)
    return message(_NEWADDR, CREATE, head, attribute(_IFA_LOCAL, _socket.inet_pton(family, address)))


def route_all_to_loopback(family: int, source: str) -> bytes:
    """`ip route add local default dev lo src SOURCE`."""
    head = struct.pack("8BI", family, 0, 0, 0, _TABLE_LOCAL, _PROTO_STATIC, _SCOPE_HOST, _RTN_LOCAL, 0)
    device = attribute(_RTA_OIF, struct.pack("I", _LOOPBACK))
    return message(
        _NEWROUTE, CREATE, head, device, attribute(_RTA_PREFSRC, _socket.inet_pton(family, source))
    )
