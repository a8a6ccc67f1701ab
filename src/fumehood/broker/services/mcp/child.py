"""One process of a local MCP server: lines in and out, each brought to the exchange that waits for it."""

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec import Raw

from fumehood.broker.exchange import Exchange, Outgoing, UpstreamError
from fumehood.broker.secrets import needles_of
from fumehood.broker.supervisor import SupervisorClient
from fumehood.errors import FumehoodError, SetupError
from fumehood.ipc.gateway import control
from fumehood.ipc.gateway.messages import Headers, Response
from fumehood.protocols import mcp_stdio, scrub

MAX_LINE = 16 * 1024 * 1024  # room for an image in a result
MAX_QUEUED = 32 * 1024 * 1024  # for a server, or for its clients, that do not read
MAX_PENDING = 256
MAX_BACKLOG = 64 * 1024  # of the server's messages for a session that has no stream open
STDERR_TAIL = 600  # bytes of standard error that explain an exit
SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"
# The errors that have a status of their own from 2026-07-28.
STATUS = {-32601: 404} | dict.fromkeys((-32700, -32600, -32602, -32020, -32021, -32022), 400)
decode = msgspec.json.Decoder(dict[str, Raw]).decode
encode = msgspec.json.encode


class ServerSandbox:
    """The server's own sandbox, in which the supervisor runs its command."""

    def __init__(self, supervisor: SupervisorClient, service: str, sandbox: str) -> None:
        self.supervisor, self.service, self.sandbox = supervisor, service, sandbox
        self.children: dict[int, ServerProcess] = {}

    def start(self, child: "ServerProcess", secret: bytes) -> tuple[int, int]:
        """Gives the process's number, and its standard input."""
        number, (stdin,) = self.supervisor.call_for_descriptors(
            control.StartServer(self.service, secret), int
        )
        self.children[number] = child
        return number, stdin

    def stop(self, number: int) -> None:
        del self.children[number]
        self.supervisor.call(control.StopServer(number))

    def on_event(self, event: control.ServerOutput | control.ServerExit) -> None:
        if child := self.children.get(event.process):
            if isinstance(event, control.ServerOutput):
                child.on_output(event.stream, event.data)
            else:
                child.stop(event.how, crashed=True)


class StdioExchange(Exchange):
    """A response: plain JSON if the answer is the first message for it, and otherwise a stream of events."""

    def __init__(self, request: Outgoing) -> None:
        super().__init__(request)
        self.headers: Headers = []
        self.method = ""
        self.own = False  # the gateway asked, and no client reads the response
        self.id = self.token = b""  # as the client wrote them
        self.on_close: Callable[[], object] = lambda: None

    def whole(self, status: int, body: bytes = b"") -> None:
        kind = [(b"Content-Type", b"application/json")] if body else []
        self.response = Response(status, b"", self.headers + kind, len(body), None)
        self.deliver(body)
        self.end()

    def event(self, message: bytes | None) -> None:
        if not self.response:
            kind = [(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-cache")]
            self.response = Response(200, b"", self.headers + kind, None, None)
        self.deliver(b"event: message\ndata: %b\n" % mcp_stdio.as_line(message) if message else b":\n\n")

    def answer(self, message: bytes, status: int = 200) -> None:
        if not self.response:
            return self.whole(status, message)
        self.event(message)
        self.end()

    def close(self) -> None:
        self.on_close()


class ServerProcess:
    def __init__(self, name: str, place: ServerSandbox, secret: bytes) -> None:
        self.name, self.place, self.sandbox = name, place, place.sandbox
        self.shared = False  # among clients that have no session
        self.numbers = itertools.count(1)
        self.pending: dict[int, StdioExchange] = {}
        self.listener: StdioExchange | None = None  # a session's GET
        self.backlog: deque[bytes] = deque()
        self.used = time.monotonic()
        self.failure: FumehoodError | None = None
        self.crashed = False
        self.incoming, self.outgoing = bytearray(), bytearray()
        # It keeps the secret that it started with, however often the source has changed since.
        self.needles = needles_of([secret])
        self.scrubber, self.stderr_tail = scrub.Scrubber(self.needles), b""
        self.loop = asyncio.get_running_loop()
        self.process, self.stdin = place.start(self, secret)
        os.set_blocking(self.stdin, False)

    def send(self, message: bytes) -> None:
        if self.failure:
            raise SetupError(self.failure.message, self.failure.remedy)
        if len(self.outgoing) + len(message) > MAX_QUEUED:
            raise UpstreamError("the local server is not reading its input")
        self.used = time.monotonic()
        self.outgoing += mcp_stdio.as_line(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self.outgoing[: os.write(self.stdin, self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:  # most likely it is exiting, and that will say more
            self.outgoing.clear()
            self.loop.call_later(1, self.stop, "closed its input", True)
        if self.outgoing:
            self.loop.add_writer(self.stdin, self.flush)
        else:
            self.loop.remove_writer(self.stdin)

    def call(
        self, reply: StdioExchange, body: bytes, id: mcp_stdio.Span, token: mcp_stdio.Span | None
    ) -> None:
        """The server sees only our numbers, so two clients may well use the same id."""
        if len(self.pending) >= MAX_PENDING:
            raise UpstreamError(f"the local server has {MAX_PENDING} calls under way")
        reply.id, reply.token = mcp_stdio.id_at(body, id), mcp_stdio.id_at(body, token) if token else b""
        number = next(self.numbers)
        self.send(mcp_stdio.renumbered(body, number, id, token))
        self.pending[number] = reply
        reply.on_close = lambda: self.cancel(number)

    def cancel(self, number: int) -> None:
        """No stream can be resumed, so a call whose client has left is cancelled too."""
        if reply := self.pending.pop(number, None):
            notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}
            if len(self.outgoing) < MAX_QUEUED - 100:
                self.send(encode(notice))
            reply.answer(error(reply.id, -32800, "the request was cancelled"))

    def listen(self, reply: StdioExchange) -> None:
        if self.listener:
            self.listener.end()
        self.listener = reply
        reply.on_close = reply.end
        reply.event(None)
        while self.backlog:
            reply.event(self.backlog.popleft())

    def on_output(self, stream: int, data: bytes) -> None:
        if stream == 2:  # scrubbed before it is cut, or half a secret could stay
            self.stderr_tail = (self.stderr_tail + self.scrubber.feed(data))[-STDERR_TAIL:]
            return
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self.incoming = bytes(self.incoming + end), bytearray()
            try:
                if not self.failure:
                    self.receive(decode(scrub.scrub(line, self.needles)))
            except (msgspec.DecodeError, ValueError, RecursionError):
                continue  # many servers print a banner
        self.incoming += rest
        if len(self.incoming) > MAX_LINE:
            self.incoming.clear()
            self.stop(f"wrote a line of more than {MAX_LINE >> 20} MiB", crashed=True)

    def receive(self, message: dict[str, Raw]) -> None:
        if "method" in message:
            return self.pass_on(message)
        if reply := self.pending.pop(number_in(message, "id"), None):
            if SUBSCRIPTION in fields(result := fields(message, "result"), "_meta"):
                message["result"] = for_subscriber(result, reply)
            status = STATUS.get(number_in(fields(message, "error"), "code"), 200) if self.shared else 200
            reply.answer(encode(message | {"id": Raw(reply.id)}), status)
            if reply.method == "initialize" and "error" in message:
                self.stop("refused to initialize")

    def pass_on(self, message: dict[str, Raw]) -> None:
        """A notification, or the server's own request."""
        params, clients = fields(message, "params"), [each for each in self.pending.values() if not each.own]
        if "progressToken" in params:
            if not (reply := self.pending.get(number_in(params, "progressToken"))) or not reply.token:
                return
            message["params"] = Raw(encode(params | {"progressToken": Raw(reply.token)}))
        elif SUBSCRIPTION in (meta := fields(params, "_meta")):
            if not (reply := self.pending.get(number_in(meta, SUBSCRIPTION))):
                return
            message["params"] = for_subscriber(params, reply)
        elif self.shared:
            if "requestId" in params and (ended := self.pending.pop(number_in(params, "requestId"), None)):
                return ended.answer(error(ended.id, -32800, "the server ended the request"))
            calls = [each for each in clients if each.method != "subscriptions/listen"]
            if len(calls) != 1 or "id" in message:
                return  # nothing says whose it is
            reply = calls[0]
        else:
            listener = self.listener if self.listener and not self.listener.ended else None
            reply = clients[-1] if clients else listener
        if reply is None:
            self.backlog.append(encode(message))
            while sum(map(len, self.backlog)) > MAX_BACKLOG:
                self.backlog.popleft()
        elif reply.buffered and sum(each.buffered for each in {reply, *self.pending.values()}) > MAX_QUEUED:
            reply.fail(UpstreamError("the client is too far behind the local server"))
        elif not reply.error:
            reply.event(encode(message))

    def stop(self, why: str, crashed: bool = False) -> None:
        if self.failure:
            return
        words = (self.stderr_tail + self.scrubber.flush()).decode(errors="replace")
        said = " ".join("".join(c if c.isprintable() else " " for c in words).split())
        self.crashed = crashed
        self.failure = SetupError(
            f"the local server of services.{self.name} {why}",
            f"check its command, and what its sandbox ({self.sandbox}) lets it see"
            + (f"; its last words: {said}" if said else ""),
        )
        self.loop.remove_writer(self.stdin)
        os.close(self.stdin)
        self.place.stop(self.process)
        while self.pending:
            reply = self.pending.popitem()[1]
            if reply.response:
                reply.answer(error(reply.id, -32603, self.failure.message))
            else:
                reply.fail(self.failure)
        if self.listener:
            self.listener.end()


def fields(parent: dict[str, Raw], key: str) -> dict[str, Raw]:
    value = parent.get(key)
    return decode(value) if value and memoryview(value)[0] == ord("{") else {}


def number_in(parent: dict[str, Raw], key: str) -> int:
    try:
        return int(bytes(parent[key]).strip(b'"'))
    except (KeyError, ValueError):
        return 0


def for_subscriber(part: dict[str, Raw], reply: StdioExchange) -> Raw:
    return Raw(encode({**part, "_meta": fields(part, "_meta") | {SUBSCRIPTION: Raw(reply.id)}}))


def error(id: bytes, code: int, message: str) -> bytes:
    return encode({"jsonrpc": "2.0", "id": Raw(id), "error": {"code": code, "message": message}})
