"""One sandbox's gateway: it takes each outbound connection to a service, through, or nowhere."""

import asyncio
import importlib
import itertools
import resource
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from fumehood.authority import Authority
from fumehood.broker.connection import Connection, reset
from fumehood.broker.delivery import Delivery
from fumehood.broker.dial import Dialer
from fumehood.broker.fronts import Forker, Front
from fumehood.broker.oauth import AccessToken
from fumehood.broker.ongoing import Ongoing
from fumehood.broker.passthrough import pass_through
from fumehood.broker.ports import Ports
from fumehood.broker.services.http import HttpService
from fumehood.broker.trust import Trust
from fumehood.errors import DescriptorError, FumehoodError, PolicyError
from fumehood.ipc.gateway import messages
from fumehood.ipc.gateway.link import Stream
from fumehood.kernel.descriptors import free_descriptors
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.services import Service
from fumehood.protocols.hosts import join_host_port

MAX_CONNECTIONS = 2048  # of one sandbox, so that it cannot use up the supervisor's descriptors
SPARE_DESCRIPTORS = 48  # for what the supervisor must do for sandboxes that run
FEW_CONNECTIONS = 16


def service_class(service: Service) -> Any:
    """What answers for the services at one host and port. HttpService shows what it must have."""
    if service.protocol == "http":
        return HttpService
    if service.command:
        return importlib.import_module("fumehood.broker.services.mcp.local").LocalService
    return importlib.import_module("fumehood.broker.services." + service.protocol).SERVICE


class Gateway:
    accepted_by_all = 0

    def __init__(
        self,
        policy: Policy,
        authority: Authority,
        environ: Mapping[str, str],
        forker: Forker,
        inside: Callable[[int], Awaitable[socket.socket]],
    ) -> None:
        self.policy = policy
        self.authority = authority
        self.forker = forker
        self.inside = inside  # makes a TCP socket of this family in the sandbox's network namespace
        self.dialer = Dialer(policy, environ)
        self.trust = Trust(policy, environ)
        self.protocols = sorted({service.protocol for service in policy.services.values()})
        if any(service.command for service in policy.services.values()):
            self.protocols.append("mcp_stdio")
        self.server_boxes: Mapping[str, Any] = {}  # where each local MCP server runs
        self.credentials = {
            name: service_class(service).credential(name, service, environ, self.dialer)
            for name, service in policy.services.items()
        }
        self.services: dict[tuple[str, int], Any] = {}  # by host and port, once loaded
        self.places: dict[str, tuple[str, int]] = {}  # by name
        self.ports = Ports(self)
        self.delivery = Delivery(self)
        self.notices: list[messages.Message] = []  # that every front must have
        self.front: Front | None = None
        self.starting = asyncio.Lock()
        self.numbers = itertools.count(1)
        self.connections: dict[int, Connection] = {}
        self.accepted = 0
        self.connected_at = 0.0
        self.tasks: set[asyncio.Task[Any]] = set()
        self.ongoing = Ongoing(authority, self.spawn)
        self.held = 0  # bytes of the requests that wait for a decision
        self.stand_ins: list[bytes] = []
        self.command_ended = self.closed = False

    async def prepare(self) -> tuple[dict[str, bytes], dict[str, str]]:
        """Before the sandbox is built: the files and variables for it. Raises if a secret is missing."""
        await self.forker.start(self.protocols)
        self.spawn(self.ongoing.keep_hours())
        await self.load()
        env = dict(self.trust.env)
        for credential in self.credentials.values():
            env |= credential.exposed
        files, self.trust.files = self.trust.files, {}  # 400 KB, of no use once init has them
        return files, env

    async def load(self) -> None:
        """Reads the secrets, and then sets up the services: a secret may say where its service is."""
        # Plain HTTP comes last, so that a host which it shares with a dialect is the dialect's to answer.
        for name, service in sorted(self.policy.services.items(), key=lambda x: x[1].protocol == "http"):
            kind, credential = service_class(service), self.credentials[name]
            if isinstance(credential.source, AccessToken):
                credential.source.state = self.authority.state
            await credential.load()
            self.stand_ins.append(credential.stand_in.encode())
            endpoint = kind.endpoint_for(name, service, credential)
            place = self.places[name] = endpoint.host, endpoint.port
            if place not in self.services:
                for (host, _), other in self.services.items():
                    if kind is HttpService and host == endpoint.host and getattr(other, "whole_host", False):
                        kind = type(other)
                self.services[place] = kind(self, endpoint)
            elif not isinstance(self.services[place], kind):
                message = f"services.{name}: a service of another protocol is at {join_host_port(*place)}"
                raise PolicyError(message, "give each its own host or port")
            self.services[place].add(name, service, credential)
        for name, box in self.server_boxes.items():
            await self.services[self.places[name]].start(box)

    def service_at(self, host: str, port: int) -> Any:
        """The one that is named for this place, or else one that claims many hosts, or None."""
        if found := self.services.get((host, port)):
            return found
        for name, service in self.policy.services.items():
            if not service.url and service.claims(host, port):
                return self.services[self.places[name]]
        return None

    def host_of(self, connection: int) -> str:
        """Empty once the connection is over."""
        known = self.connections.get(connection)
        return known.order.host if known else ""

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """A task that ends with the sandbox."""
        task = asyncio.get_event_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        if self.closed:
            task.cancel()
        return task

    def recheck(self) -> None:
        """Ends what new rules deny."""
        self.ongoing.recheck()

    def refuse_new(self) -> None:
        """What has connected by now is taken first. The front tells which requests came too late."""
        self.ports.flush()
        self.command_ended = True
        self.tell_fronts(messages.CommandEnded())

    def tell_fronts(self, notice: messages.Message) -> None:
        """The one that is running, and any that starts later."""
        self.notices.append(notice)
        if self.front:
            self.front.tell(notice)

    def accept(self, sock: socket.socket, host: str, port: int) -> None:
        """Takes over a connection from the workload. The host is in canonical form."""
        if self.command_ended:
            self.refuse(host, port, *messages.COMMAND_ENDED)
            return reset(sock)
        sock.setblocking(False)
        # A connection takes up to four descriptors. When those run short, the greediest go without.
        short = 4 * Gateway.accepted_by_all > 0.75 * resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if free_descriptors() < SPARE_DESCRIPTORS:
            error = DescriptorError.refusing("another connection")
            self.refuse(host, port, "too_many_connections", error.message, error.remedy)
            return reset(sock)
        if self.accepted >= (FEW_CONNECTIONS if short else MAX_CONNECTIONS):
            reason = f"the sandbox has {self.accepted} connections open"
            self.refuse(host, port, "too_many_connections", reason, "close some, or reuse them")
            return reset(sock)

        def done(_: object) -> None:
            self.accepted -= 1
            Gateway.accepted_by_all -= 1
            sock.close()

        self.connected_at = time.monotonic()
        self.accepted += 1
        Gateway.accepted_by_all += 1
        task = self.spawn(self.route(sock, host, port))
        task.add_done_callback(done)
        self.delivery.track(task, join_host_port(host, port))

    def refuse(self, host: str, port: int, code: str, reason: str, remedy: str) -> None:
        self.authority.refuse(Action("net:connect", join_host_port(host, port)), code, reason, remedy)

    async def route(self, sock: socket.socket, host: str, port: int) -> None:
        try:
            if service := self.service_at(host, port):
                certificate = self.trust.certificate(host) if service.endpoint.tls else None
                connection = await self.hand_over(
                    lambda number: messages.Serve(number, service.front, host, port, certificate), sock
                )
                sock.close()  # the front's copy is the only one, so the connection goes if the front does
                await connection.closed.wait()
            else:
                await pass_through(self, sock, host, port)
        except Exception as error:
            reason = error.message if isinstance(error, FumehoodError) else f"the gateway failed: {error!r}"
            self.refuse(host, port, "gateway_error", reason, "try again, or run `fumehood doctor`")
            reset(sock)

    async def hand_over(
        self, order_for: Callable[[int], messages.Serve | messages.Screen], *socks: socket.socket
    ) -> Connection:
        """Gives the front copies of the sockets, and starts it if none is running."""
        async with self.starting:
            if self.front is None:
                front = Front(self.on_stream, self.on_front_lost)
                await front.start(self.forker, self.protocols)
                self.front = front
                for notice in self.notices:
                    front.tell(notice)
        front, order = self.front, order_for(next(self.numbers))
        connection = self.connections[order.connection] = Connection(order)
        self.connected_at = time.monotonic()
        try:
            await front.order(order, *socks)
        except BaseException:
            self.connections.pop(order.connection, None)
            raise
        return connection

    def on_stream(self, stream: Stream, first: Any) -> None:
        """Where a request goes is known from its connection, never from what the front says of it."""
        connection = self.connections.get(getattr(first, "connection", 0))
        if connection is None:
            return stream.close()
        order = connection.order
        if isinstance(first, messages.Closed):
            self.connections.pop(order.connection).closed.set()
        elif isinstance(first, messages.Cleared):
            connection.cleared = True
        elif isinstance(first, messages.Refused):
            connection.refused = True
            remedy = "send well-formed requests, for the host that the connection was made to"
            if first.code == "certificate_rejected":
                remedy = "make the client trust the file that SSL_CERT_FILE names, or allow the host instead"
            for code, _, words in (messages.COMMAND_ENDED, messages.NOT_SENT):
                remedy = words if first.code == code else remedy
            self.refuse(order.host, order.port, first.code[:40], first.reason[:300], remedy)
        elif isinstance(order, messages.Serve):
            task = self.spawn(self.service_at(order.host, order.port).answer(stream, first))
            peer = join_host_port(order.host, order.port)
            stream.is_session = not isinstance(first, messages.Request) or bool(first.upgrade)
            stream.on_close = task.cancel
            stream.on_abandon = lambda: self.spawn(self.delivery.abandoned(stream, task, peer))
            return task.add_done_callback(lambda _: stream.close())
        stream.close()

    def on_front_lost(self, front: Front) -> None:
        if front is self.front:
            self.front = None
            while self.connections:
                connection = self.connections.popitem()[1]
                connection.refused = not connection.cleared
                connection.closed.set()

    def access_tokens(self) -> list[AccessToken]:
        return [each.source for each in self.credentials.values() if isinstance(each.source, AccessToken)]

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for task in self.tasks:
            task.cancel()
        for token in self.access_tokens():
            token.close()
        self.ports.close()
        for service in self.services.values():
            service.close()
        if self.front:
            self.front.kill()
