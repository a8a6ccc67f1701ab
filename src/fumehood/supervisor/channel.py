"""The supervisor's end of a socket to another part: typed messages in, and sending that never blocks."""

import _socket
import select
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from fumehood.ipc import wire
from fumehood.supervisor.reactor import Callback, Reactor

encode = msgspec.msgpack.Encoder().encode
NO_WAIT = _socket.MSG_DONTWAIT  # a peer that made the socket may share, and so change, its blocking mode


class Channel:
    def __init__(
        self,
        reactor: Reactor,
        sock: _socket.socket,
        decoder: "msgspec.msgpack.Decoder[Any]",
        on_message: Callable[["Channel", Any, list[int]], None],
        on_close: Callback | None = None,
        limit: int = wire.MAX_PAYLOAD,
    ) -> None:
        sock.setblocking(False)
        self.reactor = reactor
        self.sock = sock
        self.fd = sock.fileno()
        self.reader = wire.Reader(sock, limit)
        self.decode = decoder.decode
        self.on_message = on_message
        self.on_close = on_close
        self.on_drain: Callback | None = None
        self.backlog: deque[tuple[bytes | memoryview, list[int]]] = deque()
        self.closed = False
        reactor.watch(self.fd, self.receive)

    def receive(self) -> bool:
        """Reads once. False if there was nothing to read."""
        try:
            self.reader.fill(NO_WAIT)
        except BlockingIOError:
            return False
        except (EOFError, OSError):
            return self.drop()
        while not self.closed:
            fds: list[int] = []
            try:
                if (frame := self.reader.pop()) is None:
                    return True
                payload, fds = frame
                message = self.decode(payload)
            except Exception:  # untyped values can also raise RecursionError or TypeError
                wire.close_all(fds)
                return self.drop()
            self.on_message(self, message, fds)
        return False

    def send(self, message: msgspec.Struct, fds: Sequence[int] = ()) -> None:
        self.send_bytes(encode(message), fds)

    def send_bytes(self, payload: bytes, fds: Sequence[int] = ()) -> None:
        """Takes the descriptors over, and closes them once they are sent."""
        if self.closed:
            return wire.close_all(fds)
        self.backlog.append((wire.frame(payload, len(fds)), list(fds)))
        if len(self.backlog) == 1 and not self.flush():
            self.reactor.watch(self.fd, self.resume, select.EPOLLOUT)

    def flush(self) -> bool:
        while self.backlog:
            data, fds = self.backlog[0]
            try:
                sent = wire.send_some(self.sock, data, fds, NO_WAIT)
            except BlockingIOError:
                return False
            except OSError:
                # Nothing more can follow a lost frame. `receive` can still read what the peer has sent.
                self.sock.shutdown(_socket.SHUT_RDWR)
                sent = len(data)
            wire.close_all(fds)
            if sent < len(data):
                self.backlog[0] = (memoryview(data)[sent:], [])
            else:
                self.backlog.popleft()
        return True

    def resume(self) -> None:
        if self.flush():
            self.reactor.unwatch(self.fd, select.EPOLLOUT)
            if self.on_drain:
                self.on_drain()

    def drop(self) -> bool:
        self.close()
        if self.on_close:
            self.on_close()
        return False

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.reactor.unwatch(self.fd)
            self.reader.close()
            for _, fds in self.backlog:
                wire.close_all(fds)
            self.backlog.clear()
