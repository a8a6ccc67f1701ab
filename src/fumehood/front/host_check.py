"""Checks a connection that passes through: TLS and HTTP must name the host that was allowed.

One address often serves many names, so without this a grant of one would reach them all.
"""

import asyncio
import contextlib
import socket

from fumehood.front.cutoff import Cutoff
from fumehood.ipc.gateway.link import Link
from fumehood.ipc.gateway.messages import COMMAND_ENDED, CheckHost, Cleared, Refused
from fumehood.ipc.gateway.sockets import ready
from fumehood.protocols.h2c import FrameReader
from fumehood.protocols.hosts import canonical_host, grant_host, is_ip, split_host_port
from fumehood.protocols.http1 import BadRequest, End, Head, RequestParser
from fumehood.protocols.opening import Kind, classify
from fumehood.protocols.tls import BadHello, HelloParser

READ_SIZE = 128 * 1024
PATIENCE_SECONDS = 0.1  # for the rest of a first line, before its start goes on without it


async def check_host(link: Link, order: CheckHost, client: socket.socket, onward: socket.socket) -> None:
    """Without Cleared, the broker resets both sides."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    # The broker writes nothing here. It hangs up when the connection is over, and our copy must go too.
    loop.add_reader(onward.fileno(), task.cancel)
    try:
        await HostCheck(order.host, client, onward).run()
        link.report(Cleared(order.connection))
    except BadRequest as error:
        link.report(Refused(order.connection, error.code, error.reason))
    except BadHello as error:
        link.report(Refused(order.connection, "malformed_tls", str(error)))
    except OSError:
        pass
    finally:
        loop.remove_reader(onward.fileno())


class HostCheck:
    def __init__(self, host: str, client: socket.socket, onward: socket.socket) -> None:
        self.loop = asyncio.get_running_loop()
        self.host, self.client, self.onward = host, client, onward
        self.ahead = 0  # bytes that went on before it was known what they begin
        self.known = b""  # the last name that passed
        self.cutoff = Cutoff(client)
        self.late = False  # the last read was sent after the command ended

    async def run(self) -> None:
        """Returns when the rest needs no reading."""
        data: bytes | None = b""
        while data is not None:
            kind, data = await self.opening(data)
            if kind == "http1":
                data = await self.http1(data)
            else:
                return await {"tls": self.tls, "http2": self.http2, "other": self.send}[kind](data)

    async def receive(self) -> bytes:
        while True:
            await ready(self.client)
            with contextlib.suppress(BlockingIOError):
                data, self.late = self.client.recv(READ_SIZE), self.cutoff.late
                self.cutoff.update()
                return data

    async def send(self, data: bytes) -> None:
        skipped = min(self.ahead, len(data))
        self.ahead -= skipped
        if skipped < len(data):
            await self.loop.sock_sendall(self.onward, data[skipped:])

    async def opening(self, data: bytes) -> tuple[Kind, bytes]:
        """A few letters may be a whole message that waits for its answer, or the start of a request.

        So they go on after a moment, and are still read as the start of whatever follows.
        """
        patient = True
        while (kind := classify(data)) is None:
            if data and not (patient and await self.more_comes()):
                patient = False
                await self.send(data)
                self.ahead = len(data)
            if not (more := await self.receive()):
                return "other", data
            data += more
        return kind, data

    async def more_comes(self) -> bool:
        readable = asyncio.Event()
        self.loop.add_reader(self.client.fileno(), readable.set)
        try:
            return await asyncio.wait_for(readable.wait(), PATIENCE_SECONDS)
        except TimeoutError:
            return False
        finally:
            self.loop.remove_reader(self.client.fileno())

    async def tls(self, data: bytes) -> None:
        hello = HelloParser()
        while not hello.feed(data):
            if not (data := await self.receive()):
                raise ConnectionAbortedError
        if hello.server_name is not None:
            self.check(hello.server_name, "sni_mismatch", "the TLS server name")
        elif self.host != "localhost" and not is_ip(self.host):
            raise BadRequest(
                421, "sni_mismatch", f"the TLS handshake names no server, and must name {self.host}"
            )
        await self.send(bytes(hello.wire))

    async def http1(self, data: bytes) -> bytes | None:
        """Returns what follows a request to upgrade. The server may decline, so that is checked afresh."""
        parser = RequestParser()
        while data:
            events = parser.feed(data)
            for event in events:
                if type(event) is Head:  # the parser holds an absolute target to the same name
                    self.check_request(event.authority.encode(), "the request's Host")
            await self.send(b"".join(event.raw for event in events))
            if parser.upgrading and events and type(events[-1]) is End:
                return parser.rest()
            data = await self.receive()
        return None

    async def http2(self, data: bytes) -> None:
        frames = FrameReader()
        while data:
            pieces = []
            for hosts, raw in frames.feed(data):
                for host in hosts:
                    self.check_request(host, "the request's :authority")
                pieces.append(raw)
            await self.send(b"".join(pieces))
            data = await self.receive()

    def check_request(self, name: bytes, what: str) -> None:
        self.check(name, "host_mismatch", what)
        if self.late:
            raise BadRequest(403, *COMMAND_ENDED[:2])

    def check(self, name: bytes, code: str, what: str) -> None:
        if name and name == self.known:
            return
        try:
            named = canonical_host(split_host_port(name.decode("ascii"))[0])
        except ValueError:
            named = "malformed"
        else:
            if grant_host(named) == self.host:
                self.known = name
                return
        raise BadRequest(421, code, f"{what} is {named}, but the connection was allowed for {self.host}")
