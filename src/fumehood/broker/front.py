"""The broker's end of its front, which the supervisor starts on first need, and again if it dies."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable
from typing import Any

from fumehood.broker.gateway import Gateway
from fumehood.ipc.gateway import control, messages
from fumehood.ipc.gateway.link import Link, Stream, encode

RETRY_SECONDS = 0.002  # while the front has no room for another order
MALFORMED = "send well-formed requests, for the host that the connection was made to"
REMEDIES = {
    "certificate_rejected": "make the client trust the file that SSL_CERT_FILE names, "
    "or allow the host instead",
    **{code: remedy for code, _, remedy in (messages.COMMAND_ENDED, messages.NOT_SENT)},
}


class Connection:
    """A workload's connection while the front has it."""

    def __init__(self, order: messages.Serve | messages.CheckHost) -> None:
        self.order = order
        self.closed = asyncio.Event()  # the front is done with it, or dead; the two below are then final
        self.cleared = False
        self.refused = False


class Front:
    def __init__(self, gateway: Gateway, on_request: Callable[[Stream, Any, messages.Serve], None]) -> None:
        self.gateway, self.on_request = gateway, on_request
        self.link: Link | None = None
        self.orders: socket.socket | None = None
        self.notices: list[messages.Message] = []  # that every front must have
        self.starting = asyncio.Lock()
        self.numbers = itertools.count(1)
        self.connections: dict[int, Connection] = {}
        self.handed_over_at = 0.0

    async def start(self) -> None:
        orders, theirs = (
            socket.socket(fileno=fd) for fd in (await self.gateway.supervisor.ask(control.StartFront()))[1]
        )
        link = Link(messages.FROM_FRONT, self.on_stream, lambda: self.on_lost(link))
        orders.setblocking(False)
        self.link, self.orders = link, orders
        await asyncio.get_running_loop().connect_accepted_socket(lambda: link, theirs)
        for notice in self.notices:
            self.send(notice)

    async def hand_over(
        self, order_for: Callable[[int], messages.Serve | messages.CheckHost], *socks: socket.socket
    ) -> Connection:
        """The front gets copies of the sockets."""
        order = order_for(next(self.numbers))
        async with self.starting:
            if self.link is None:
                await self.start()
            connection = self.connections[order.connection] = Connection(order)
            self.gateway.hosts[order.connection] = order.host
            try:
                while self.orders and order.connection in self.connections:
                    with contextlib.suppress(BlockingIOError):
                        socket.send_fds(self.orders, [encode(order)], [sock.fileno() for sock in socks])
                        self.handed_over_at = time.monotonic()
                        return connection
                    await asyncio.sleep(RETRY_SECONDS)
                raise ConnectionResetError
            except BaseException:
                self.forget(order.connection)
                raise

    def tell(self, notice: messages.Message) -> None:
        """The front that is running, and any that starts later."""
        self.notices.append(notice)
        self.send(notice)

    def send(self, notice: messages.Message) -> None:
        """It may overtake the orders that wait."""
        try:
            if self.orders:
                self.orders.send(encode(notice), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self.send, notice)
        except OSError:
            pass  # it has died, and its connections with it

    def on_stream(self, stream: Stream, first: Any) -> None:
        """Where a request goes is known from its connection, never from what the front says of it."""
        connection = self.connections.get(getattr(first, "connection", 0))
        if connection is None:
            return stream.close()
        order = connection.order
        if isinstance(first, messages.Closed):
            self.forget(order.connection)
        elif isinstance(first, messages.Cleared):
            connection.cleared = True
        elif isinstance(first, messages.Refused):
            connection.refused = True
            remedy = REMEDIES.get(first.code, MALFORMED)
            self.gateway.refuse(order.host, order.port, first.code[:40], first.reason[:300], remedy)
        elif isinstance(order, messages.Serve):
            return self.on_request(stream, first, order)
        stream.close()

    def forget(self, number: int) -> None:
        if connection := self.connections.pop(number, None):
            self.gateway.hosts.pop(number, None)
            connection.closed.set()

    def on_lost(self, link: Link) -> None:
        if link is self.link:
            self.close()

    def close(self) -> None:
        """The front exits when it sees this, and the supervisor makes sure."""
        link, orders, self.link, self.orders = self.link, self.orders, None, None
        for number, connection in list(self.connections.items()):
            connection.refused = not connection.cleared
            self.forget(number)
        if orders:
            orders.close()
        if transport := getattr(link, "transport", None):
            transport.abort()
