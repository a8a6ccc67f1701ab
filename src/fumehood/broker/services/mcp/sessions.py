"""A stdio server behind streamable HTTP. It takes the place of a pool of connections.

A stdio server has one client and speaks one revision. So each session (2025-11-25) gets a process of its
own, and requests that need none (2026-07-28) share another. All of them run in the server's sandbox.
"""

import asyncio
import os
import time
from collections import deque

from fumehood.broker.exchange import Exchange, Outgoing, UpstreamError
from fumehood.broker.secrets import Credential
from fumehood.broker.services.mcp.child import MAX_LINE, ServerProcess, ServerSandbox, StdioExchange, error
from fumehood.errors import SetupError
from fumehood.ipc.gateway.messages import Headers
from fumehood.protocols import http, mcp_stdio
from fumehood.protocols.mcp_stdio import Outline

MAX_SESSIONS = 8
MAX_CRASHES, CRASH_SECONDS = 3, 60  # after so many in this time, no new process is started
START_SECONDS = 50
PING = b'{"jsonrpc":"2.0","id":0,"method":"ping"}'
SHARED, SPARE = b"shared", b"spare"


class Sessions:
    only_http2 = False

    def __init__(self, name: str, place: ServerSandbox, credential: Credential) -> None:
        self.name, self.place, self.credential = name, place, credential
        self.sessions: dict[bytes, ServerProcess] = {}
        self.others: dict[bytes, ServerProcess] = {}
        self.crashes: deque[float] = deque(maxlen=MAX_CRASHES)
        self.secret = b""

    async def start(self) -> None:
        """Returns once the server has answered, and keeps that process for the first session."""
        await self.refresh()
        child = self.others[SPARE] = self.spawn()
        reply = StdioExchange(Outgoing("POST", b"", b"", [], len(PING), PING))
        child.call(reply, PING, mcp_stdio.outline(PING).id or (0, 0), None)
        try:
            async with asyncio.timeout(START_SECONDS):
                while await reply.read():
                    pass
        except TimeoutError:
            child.stop(f"did not answer a ping in {START_SECONDS} seconds")
        if child.failure:
            raise child.failure

    async def refresh(self) -> None:
        if self.credential.source:
            self.secret = await self.credential.source.get()

    def spawn(self) -> ServerProcess:
        if len(self.crashes) == MAX_CRASHES and time.monotonic() - self.crashes[0] < CRASH_SECONDS:
            raise SetupError(
                f"the local server of services.{self.name} has failed {MAX_CRASHES} times in a minute",
                "wait a minute; the earlier refusals in the log give the cause",
            )
        return ServerProcess(self.name, self.place, self.secret)

    def forget_ended(self) -> None:
        for children in (self.sessions, self.others):
            for key in [key for key, child in children.items() if child.failure]:
                if children.pop(key).crashed:
                    self.crashes.append(time.monotonic())

    def reuse(self, request: Outgoing, repeatable: bool) -> None:
        return None

    async def open(self, request: Outgoing) -> Exchange:
        # Any other request is one that the gateway wrote itself.
        found = request.outline or mcp_stdio.outline(request.body or b"")
        await self.refresh()
        upload = BufferedExchange(request, self, found)
        upload.own = request.outline is None
        if request.body is not None:
            self.handle(upload, request.body, found)
        return upload

    def handle(self, reply: StdioExchange, body: bytes, found: Outline) -> None:
        self.forget_ended()
        verb, session = reply.request.method, http.value_of(reply.request.headers, b"mcp-session-id")
        id = mcp_stdio.id_at(body, found.id) if found.id and found.method else b"null"
        reply.method = found.method
        if verb != "POST" and not session:
            reply.headers.append((b"Allow", b"POST"))
            return reply.whole(405)
        if found.method == "initialize" and found.id:
            child = self.open_session(reply)
        elif session:
            if session not in self.sessions:
                return reply.whole(404, error(id, -32600, "the session has ended: initialize again"))
            child = self.sessions[session]
        elif found.stateless:
            child = self.others[SHARED] = self.others.get(SHARED) or self.spawn()
            child.shared = True
        elif found.id:
            return reply.whole(400, error(id, -32600, "there is no session: initialize first"))
        else:
            return reply.whole(202)  # a notification that is about no session
        if verb == "GET":
            return child.listen(reply)
        if verb == "DELETE":
            child.stop("was told that the session is over")
            return reply.whole(200)
        if found.method and found.id:
            return child.call(reply, body, found.id, found.token)
        if found.method != "notifications/cancelled":
            child.send(body)
        elif found.cancels and not child.shared:  # there the id could be another client's
            wanted = mcp_stdio.id_at(body, found.cancels)
            for number in [number for number, call in child.pending.items() if call.id == wanted]:
                child.cancel(number)
        reply.whole(202)

    def open_session(self, reply: StdioExchange) -> ServerProcess:
        if len(self.sessions) >= MAX_SESSIONS:  # a client that is killed never says that it has gone
            idle = [key for key, child in self.sessions.items() if not child.pending]
            if not idle:
                raise UpstreamError(f"the local server has {MAX_SESSIONS} busy sessions")
            oldest = min(idle, key=lambda key: (has_listener(self.sessions[key]), self.sessions[key].used))
            self.sessions.pop(oldest).stop("made room for a newer session")
        session = os.urandom(16).hex().encode()
        child = self.sessions[session] = self.others.pop(SPARE) if SPARE in self.others else self.spawn()
        reply.headers.append((b"Mcp-Session-Id", session))
        return child

    def close(self) -> None:
        for child in (*self.sessions.values(), *self.others.values()):
            child.stop("ended with the sandbox")


def has_listener(child: ServerProcess) -> bool:
    return bool(child.listener and not child.listener.ended)


class BufferedExchange(StdioExchange):
    """Gathers a body that is streamed, since a line goes to the server whole or not at all."""

    def __init__(self, request: Outgoing, sessions: Sessions, found: Outline) -> None:
        super().__init__(request)
        self.sessions, self.found, self.body = sessions, found, bytearray()

    async def write(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > MAX_LINE:
            raise http.malformed(f"the message is over {MAX_LINE >> 20} MiB")

    def finish(self, trailers: Headers) -> None:
        body, self.body = bytes(self.body), bytearray()
        self.sessions.handle(self, body, self.found)
