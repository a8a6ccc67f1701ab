"""Moves bytes between two sockets unread, inside the kernel. An end stays an end, and an abort an abort."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import socket
from collections.abc import Awaitable, Callable, Iterator

from fumehood.ipc.gateway.sockets import STALLED_SECONDS, Progress, acknowledged, reset, unacknowledged

PIPE_SIZE = 1 << 20
MAX_PIPES = 8  # the kernel counts them against all of the user's programs; without one, a flow copies
COPY_SIZE = 64 * 1024
ROUNDS = 4  # of one flow, before the others get a turn

Checked = tuple[socket.socket, Callable[[], Awaitable[bool]]]


class RelayPoller:
    """What the relays of an event loop share, so that an idle one holds nothing but its sockets.

    It has an edge-triggered epoll of its own: uvloop stops watching a socket that was reset, though
    there may be more to read.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.epoll = select.epoll()
        self.relays: dict[int, tuple[Relay, socket.socket]] = {}
        self.spare: list[tuple[int, int]] = []
        self.pipes = 0
        loop.add_reader(self.epoll.fileno(), self.dispatch)

    def dispatch(self) -> None:
        for fd, events in self.epoll.poll(0, 256):
            relay, sock = self.relays[fd]
            relay.on_ready(sock, events)

    def borrow(self) -> tuple[int, int] | None:
        if not self.spare and self.pipes < MAX_PIPES:
            with contextlib.suppress(OSError):
                self.spare.append(os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
                self.pipes += 1
                fcntl.fcntl(self.spare[0][0], fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        return self.spare.pop() if self.spare else None

    def discard(self, pipe: tuple[int, int]) -> None:
        self.pipes -= 1
        for fd in pipe:
            os.close(fd)

    def close(self) -> None:
        self.loop.remove_reader(self.epoll.fileno())
        self.epoll.close()
        while self.spare:
            self.discard(self.spare.pop())


POLLERS: dict[asyncio.AbstractEventLoop, RelayPoller] = {}


@contextlib.contextmanager
def watching(sock: socket.socket, relay: "Relay") -> Iterator[RelayPoller]:
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    poller = POLLERS[loop] = POLLERS.get(loop) or RelayPoller(loop)
    poller.epoll.register(fd, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
    poller.relays[fd] = relay, sock
    try:
        yield poller
    finally:
        poller.epoll.unregister(fd)
        del poller.relays[fd]
        if not poller.relays:
            POLLERS.pop(loop).close()


class Flow:
    """One direction. It reads no more until what it has read is written."""

    def __init__(self, relay: "Relay", poller: RelayPoller, source: socket.socket, sink: socket.socket):
        self.relay, self.poller, self.source, self.sink = relay, poller, source, sink
        self.using = source  # whose fault an error is
        self.pipe: tuple[int, int] | None = None
        self.held = 0  # bytes in the pipe
        self.over = False
        self.queued = False

    @property
    def stalled(self) -> bool:
        return self.using is self.sink

    def pump(self) -> None:
        if self.over or self.queued:
            return
        try:
            for _ in range(ROUNDS):
                if not (self.drop() if self.sink is self.relay.inner else self.splice() or self.copy()):
                    return self.end()
            self.queued = True
            self.poller.loop.call_soon(self.resume)
        except BlockingIOError:
            pass
        except OSError as error:
            self.relay.broken.setdefault(self.using, error.errno)
            self.stop()
        finally:
            if self.pipe and not self.held:
                self.poller.spare.append(self.pipe)
                self.pipe = None

    def resume(self) -> None:
        self.queued = False
        self.pump()

    def splice(self) -> bool:
        self.pipe = self.pipe or self.poller.borrow()
        if not self.pipe:
            return False
        if not self.held:
            self.using = self.source
            try:
                self.held = os.splice(self.source.fileno(), self.pipe[1], PIPE_SIZE)
            except BlockingIOError:
                return False  # splice stops at TCP's urgent mark too, which only a read gets past
            if not self.held:
                return False
        self.using = self.sink
        self.held -= os.splice(self.pipe[0], self.sink.fileno(), self.held)
        return True

    def copy(self) -> bool:
        """Takes from the source only what the sink accepted, so there is nothing to keep."""
        self.using = self.source
        if data := self.source.recv(COPY_SIZE, socket.MSG_PEEK):
            self.using = self.sink
            self.source.recv(self.sink.send(data))
        return bool(data)

    def drop(self) -> bool:
        self.using = self.source
        return bool(self.source.recv(COPY_SIZE))

    def end(self) -> None:
        """A socket that was reset reads as ended too. EPIPE means that its peer had finished first."""
        direct = self.source in (self.relay.client, self.relay.server)
        if direct and self.relay.broken.get(self.source, errno.EPIPE) == errno.EPIPE:
            with contextlib.suppress(OSError):  # the sink's own error is still to be read
                self.sink.shutdown(socket.SHUT_WR)
        self.stop()

    def stop(self) -> None:
        self.over = True
        self.relay.changed.set()
        if self.pipe and self.held:
            self.poller.discard(self.pipe)
            self.pipe = None


class Relay:
    """Owns two connected, non-blocking TCP sockets."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.flows: list[Flow] = []
        self.broken: dict[socket.socket, int | None] = {}  # with the first errno of each
        self.changed = asyncio.Event()
        self.inner: socket.socket | None = None  # once no process is left behind it
        self.outer: socket.socket | None = None
        self.gave_up_on: list[socket.socket] = []  # they did not take what was sent before an abort

    def orphan(self, inner: socket.socket) -> None:
        """No process is left behind this socket. Data would make its kernel drop what it has yet to send."""
        self.inner, self.outer = inner, self.server if inner is self.client else self.client
        for flow in self.flows:
            flow.pump()

    def handed_over(self) -> bool:
        """Whether an orphan's data and its end are all with the host's kernel, which needs us no more."""
        return not self.broken and any(flow.over and flow.source is self.inner for flow in self.flows)

    def delivered(self) -> bool:
        return bool(self.outer and self.handed_over() and unacknowledged(self.outer) <= 1)

    def on_ready(self, sock: socket.socket, events: int) -> None:
        if events & select.EPOLLERR:
            self.broken.setdefault(sock, sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
            self.changed.set()
        for flow in self.flows:
            if (sock is flow.source and events != select.EPOLLOUT) or (sock is flow.sink and flow.stalled):
                flow.pump()

    async def run(self, checked: Checked | None = None) -> None:
        """Until both directions have ended. Anything else resets both sockets: cancellation too, unless
        all has been handed over.

        With `checked`, the client's bytes come from its socket, until that ends. Then its function
        says whether the client may be read directly.
        """
        ended = False
        try:
            for sock in (self.client, self.server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with watching(self.client, self) as poller, watching(self.server, self):
                try:
                    ended = await self.carry(poller, checked)
                finally:
                    ended = ended or self.handed_over()
                    for flow in self.flows:
                        flow.stop()
                    self.flows.clear()
        finally:
            for sock in (self.client, self.server):
                if ended:
                    sock.close()
                else:
                    reset(sock)

    async def carry(self, poller: RelayPoller, checked: Checked | None) -> bool:
        self.flows.append(Flow(self, poller, self.server, self.client))
        direct = True
        if checked:
            source, cleared = checked
            with source, watching(source, self):
                await self.until_over(flow := self.start(poller, source))
                if self.broken:
                    await self.flush_before_reset(flow)
                direct = flow.over and self.server not in self.broken
                self.flows.pop().stop()
            if direct and not await cleared():
                await self.flush_before_reset(flow)
                return False
        if direct:
            self.start(poller, self.client)
            await self.until_over(*self.flows)
        for flow in self.flows if self.broken else ():
            await self.flush_before_reset(flow)
        return not self.broken

    def start(self, poller: RelayPoller, source: socket.socket) -> Flow:
        self.flows.append(flow := Flow(self, poller, source, self.server))
        flow.pump()
        return flow

    async def until_over(self, *flows: Flow) -> None:
        while not self.broken and not all(flow.over for flow in flows):
            self.changed.clear()
            await self.changed.wait()

    async def flush_before_reset(self, flow: Flow) -> None:
        """A reset discards what is unsent, such as the error page of a server that then hung up."""
        progress, sink = Progress(), flow.sink
        while sink not in self.broken and sink is not self.inner and sink not in self.gave_up_on:
            if flow.over and not unacknowledged(sink):
                return
            if progress.stalled_for(acknowledged(sink)) > STALLED_SECONDS:
                self.gave_up_on.append(sink)
            await asyncio.sleep(0.01)
