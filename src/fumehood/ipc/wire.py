"""Frames on a Unix stream socket: a bounded payload and a few descriptors. All parts talk this way."""

from __future__ import annotations

import _socket
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

HEADER = struct.Struct("<IB")  # payload size, number of descriptors
MAX_PAYLOAD = 16 * 1024 * 1024  # room for the largest argv and plan
MAX_DESCRIPTORS = 24  # a Ready brings up to 20
TERMINAL = 3  # the stream of a job's terminal, beside 1 and 2
EVERY_COMMAND = 0  # to init, in place of a serial: all processes, as the sandbox is being stopped
ANCILLARY_SIZE = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)


def frame(payload: bytes, descriptors: int = 0) -> bytes:
    if len(payload) > MAX_PAYLOAD:
        raise OSError(7, f"a message of {len(payload)} bytes is too long")
    return HEADER.pack(len(payload), descriptors) + payload


def send_some(sock: _socket.socket, data: bytes | memoryview, fds: Sequence[int], flags: int = 0) -> int:
    if not fds:
        return sock.send(data, _socket.MSG_NOSIGNAL | flags)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
    return sock.sendmsg([data], [rights], _socket.MSG_NOSIGNAL | flags)


def send(sock: _socket.socket, payload: bytes, fds: Sequence[int] = ()) -> None:
    """For a blocking socket."""
    data = frame(payload, len(fds))
    sent = send_some(sock, data, fds)
    if sent < len(data):
        sock.sendall(memoryview(data)[sent:], _socket.MSG_NOSIGNAL)


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def pack(*fields: int | str) -> bytes:
    """A MessagePack array, so that the supervisor can check types on what init says."""
    parts = [struct.pack(">BH", 0xDC, len(fields))]
    for field in fields:
        if isinstance(field, str):
            text = field.encode(errors="replace")
            parts.append(struct.pack(">BI", 0xDB, len(text)) + text)
        else:
            parts.append(struct.pack(">Bq", 0xD3, field))
    return b"".join(parts)


class Reader:
    """Owns received descriptors until `pop` hands them out with their frame."""

    def __init__(self, sock: _socket.socket, limit: int = MAX_PAYLOAD) -> None:
        self.sock = sock
        self.limit = limit
        self.buffer = bytearray()
        self.fds: list[int] = []

    def fill(self, flags: int = 0) -> None:
        """Reads once. EOFError at the end of the stream."""
        data, ancillary, found, _ = self.sock.recvmsg(65536, ANCILLARY_SIZE, _socket.MSG_CMSG_CLOEXEC | flags)
        for _, _, rights in ancillary:
            self.fds += memoryview(rights).cast("i")
        if found & _socket.MSG_CTRUNC or len(self.fds) > 2 * MAX_DESCRIPTORS:
            raise OSError(24, "too many open files")
        if not data:
            raise EOFError
        self.buffer += data

    def pop(self) -> tuple[bytearray, list[int]] | None:
        if len(self.buffer) < HEADER.size:
            return None
        size, count = HEADER.unpack_from(self.buffer)
        if size > self.limit or count > len(self.fds):
            raise OSError(74, "bad frame")
        end = HEADER.size + size
        if len(self.buffer) < end:
            return None
        message = self.buffer[HEADER.size : end], self.fds[:count]
        del self.buffer[:end], self.fds[:count]
        return message

    def receive(self) -> tuple[bytearray, list[int]]:
        while (message := self.pop()) is None:
            self.fill()
        return message

    def close_descriptors(self) -> None:
        close_all(self.fds)
        self.fds.clear()

    def close(self) -> None:
        self.close_descriptors()
        self.sock.close()
