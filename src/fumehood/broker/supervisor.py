"""The broker's way to ask the supervisor for what it cannot do itself."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from fumehood.ipc import wire
from fumehood.ipc.gateway import control
from fumehood.ipc.gateway.sockets import ready

MAX_AWAITED = 24  # with the threads, fewer than the connections that the supervisor takes
MAX_IDLE = 2
decode = msgspec.msgpack.Decoder(control.Answer).decode


class SupervisorClient:
    """A connection carries one request at a time, so threads and tasks never wait for one another."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.sending = threading.Lock()
        self.idle: list[wire.Reader] = []
        self.turns = asyncio.Semaphore(MAX_AWAITED)

    def send(self, message: control.Message, fds: Sequence[int] = ()) -> None:
        """On the socket that orders come by."""
        with self.sending:
            wire.send(self.sock, control.encode(message), fds)

    def call(self, request: control.Message, kind: Any = None) -> Any:
        """Blocks, so on the event loop it is only for what the supervisor answers at once."""
        return self.call_for_descriptors(request, kind)[0]

    def call_for_descriptors(self, request: control.Message, kind: Any = None) -> tuple[Any, list[int]]:
        return self.finish(self.begin(request), kind)

    async def ask(self, request: control.Message, kind: Any = None) -> tuple[Any, list[int]]:
        async with self.turns:
            connection = self.begin(request)
            try:
                await ready(connection.sock)
            except BaseException:
                connection.close()  # which withdraws the request
                raise
            connection.sock.setblocking(True)  # the event loop has switched that off
            return self.finish(connection, kind)

    def connect(self) -> wire.Reader:
        ours, theirs = socket.socketpair()
        with theirs:
            self.send(control.Connect(), [theirs.fileno()])
        return wire.Reader(ours)

    def begin(self, request: control.Message) -> wire.Reader:
        payload = control.encode(request)
        try:
            connection = self.idle.pop()
        except IndexError:
            connection = self.connect()
        with contextlib.suppress(ConnectionError):  # the read says so too
            wire.send(connection.sock, payload)
        return connection

    def finish(self, connection: wire.Reader, kind: Any) -> tuple[Any, list[int]]:
        try:
            payload, fds = connection.receive()
        except (EOFError, OSError):
            connection.close()
            raise OSError(0, "the supervisor did not answer") from None
        self.idle.append(connection) if len(self.idle) < MAX_IDLE else connection.close()
        return control.value_of(decode(payload), kind), fds
