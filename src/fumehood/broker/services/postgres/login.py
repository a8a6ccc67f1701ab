"""Logs in to a PostgreSQL server: TLS, the password, and what the server says before it is ready."""

import asyncio
import hashlib
import ssl
from collections.abc import Mapping

from fumehood.broker.services.postgres.scram import KeyCache, Scram, end_point
from fumehood.broker.services.postgres.url import Url
from fumehood.broker.transport import Transport
from fumehood.errors import FumehoodError
from fumehood.protocols.postgres.wire import CANCEL, HEAD, SSL, VERSION, message

OK, CLEARTEXT, MD5, SASL, SASL_CONTINUE, SASL_FINAL = 0, 3, 5, 10, 11, 12
MAX_LOGIN = 256 * 1024  # all that a server says before it is ready; usually under 1 KiB
CHECK_SERVER = "check the host and port in the secret, and that PostgreSQL answers there"


class LoginError(FumehoodError):
    """Its text holds no password. `code` is for the log, and `sqlstate` for the client."""

    def __init__(self, message: str, remedy: str, code: str = "upstream_failed", sqlstate: str = "08001"):
        super().__init__(message, remedy)
        self.code = code
        self.sqlstate = sqlstate


class Upstream(asyncio.Protocol):
    """A connection that is logged in and idle. Call `serve`, then write to `transport`, or abort that."""

    def __init__(self, transport: Transport, url: Url) -> None:
        self.transport = transport
        self.url = url
        self.status: dict[str, str] = {}  # from ParameterStatus
        self.key = b""  # the body of BackendKeyData
        self.unread = bytearray()
        self.received = 0
        self.changed = asyncio.Event()

    def serve(self, protocol: asyncio.Protocol) -> None:
        """The protocol gets all that follows the first ReadyForQuery, perhaps starting within this call."""
        lost = self.transport.closed
        if not lost:
            self.transport.serve(protocol)
        if self.unread:
            protocol.data_received(bytes(self.unread))
        if lost:
            protocol.connection_lost(None)

    def data_received(self, data: bytes) -> None:
        self.unread += data
        self.received += len(data)
        self.changed.set()
        if self.received > MAX_LOGIN:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.changed.set()

    async def take(self, size: int) -> bytes:
        while len(self.unread) < size:
            if self.transport.closed:
                raise ValueError("it closed the connection")
            self.changed.clear()
            await self.changed.wait()
        data = bytes(self.unread[:size])
        del self.unread[:size]
        return data

    async def receive(self) -> tuple[bytes, bytes]:
        """The next message that is not a notice. An error is raised."""
        while True:
            kind, size = HEAD.unpack(await self.take(HEAD.size))
            if not 4 <= size <= MAX_LOGIN:
                raise ValueError("it does not speak PostgreSQL's protocol")
            body = await self.take(size - 4)
            if kind == b"E":
                raise self.refusal(body)
            if kind != b"N":
                return kind, body

    def refusal(self, body: bytes) -> LoginError:
        fields = {field[:1]: field[1:].decode(errors="replace") for field in body.split(b"\0")}
        text, state = fields.get(b"M", ""), fields.get(b"C", "")
        if self.url.password:
            text = text.replace(self.url.password, "...")
        text = "".join(filter(str.isprintable, text[:300]))
        state = state if len(state) == 5 and state.isascii() and state.isalnum() else "08004"
        remedy = "try the secret's URL with psql, outside the sandbox"
        return LoginError(f"the server refused the gateway's login: {text}", remedy, "upstream_login", state)

    def answer(self, body: bytes) -> None:
        self.transport.write(message(b"p", body))

    async def request(self, *expected: int) -> tuple[int, bytes]:
        kind, body = await self.receive()
        if kind != b"R" or len(body) < 4 or (method := int.from_bytes(body[:4])) not in expected:
            raise ValueError("it did not follow a login by SCRAM-SHA-256, MD5 or password")
        return method, body[4:]

    async def log_in(self, parameters: Mapping[str, str], keys: KeyCache) -> None:
        """The transport is verified TLS or loopback, so even a cleartext password may go over it."""
        fields = [text for pair in parameters.items() for text in pair]
        if any("\0" in text for text in fields) or "" in parameters:
            raise LoginError("a start-up parameter is malformed", "remove it", "malformed", "08P01")
        self.transport.serve(self)
        self.transport.write(sized(VERSION.to_bytes(4) + "\0".join([*fields, "\0"]).encode()))
        await self.authenticate(keys)
        while (said := await self.receive())[0] != b"Z":
            kind, body = said
            if kind == b"S" and body.count(0) == 2:
                name, value, _ = body.decode(errors="replace").split("\0")
                self.status[name] = value
            elif kind == b"K":
                self.key = body
            else:
                raise ValueError("it does not speak PostgreSQL's protocol")
        self.transport.pause_reading()

    async def authenticate(self, keys: KeyCache) -> None:
        url, tls, scram = self.url, self.transport.tls, None
        method, data = await self.request(OK, CLEARTEXT, MD5, SASL)
        if method == SASL:
            certificate = tls.getpeercert(True) if tls and url.channel_binding != "disable" else None
            scram = Scram(data.split(b"\0"), end_point(certificate) if certificate else None)
        if url.channel_binding == "require" and not (scram and scram.bound):
            remedy = "give the role a SCRAM password, or remove channel_binding from the secret"
            raise LoginError("the secret requires channel binding, and the server offers none", remedy)
        if method == OK:
            return
        if not url.password:
            problem = "the server wants a password, and the secret has none"
            raise LoginError(problem, "put it in the URL: ~/.pgpass is not read", "upstream_login", "28P01")
        if scram:
            self.answer(scram.mechanism + b"\0" + len(scram.first).to_bytes(4) + scram.first)
            self.answer(await scram.prove((await self.request(SASL_CONTINUE))[1], url.password, keys))
            scram.verify((await self.request(SASL_FINAL))[1])
        elif method == MD5:
            stored = hashlib.md5((url.password + url.user).encode()).hexdigest()
            self.answer(b"md5" + hashlib.md5(stored.encode() + data).hexdigest().encode() + b"\0")
        else:
            self.answer(url.password.encode() + b"\0")
        await self.request(OK)

    async def cancel(self, key: bytes) -> None:
        """In place of a login. The server closes the connection once it has acted."""
        self.transport.serve(self)
        self.transport.write(sized(CANCEL.to_bytes(4) + key))
        while not self.transport.closed:
            self.changed.clear()
            await self.changed.wait()


def sized(body: bytes) -> bytes:
    return (len(body) + 4).to_bytes(4) + body


async def start_tls(transport: Transport, context: ssl.SSLContext, host: str) -> None:
    await transport.loop.sock_sendall(transport.sock, sized(SSL.to_bytes(4)))
    # One byte only: whatever was sent behind it goes to the handshake, and is never taken for the server's.
    if await transport.loop.sock_recv(transport.sock, 1) != b"S":
        remedy = "turn on ssl in the server, or reach it by a tunnel on localhost, with sslmode=disable"
        raise LoginError("the server does not offer TLS, which the gateway requires of it", remedy)
    await transport.start_tls(context, host)
