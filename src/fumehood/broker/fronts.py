"""The supervisor's hold on fronts: it starts one, checks its confinement, and hands it connections."""

import asyncio
import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any

from fumehood.broker.connection import ready
from fumehood.errors import SetupError
from fumehood.ipc import wire
from fumehood.ipc.gateway import messages
from fumehood.ipc.gateway.link import Link, Stream, encode
from fumehood.ipc.spawn import spawn_python
from fumehood.kernel import namespaces, procfs
from fumehood.kernel.pidfd import pidfd_send_signal

START_SECONDS = 30


class Forker:
    """The fork server that all of a supervisor's fronts come from."""

    def __init__(self) -> None:
        self.sock: socket.socket | None = None
        self.pid = -1
        self.loaded: set[str] = set()
        self.loading = ""  # its answer is still to be read, even if whoever asked was cancelled
        self.lock = asyncio.Lock()

    async def start(self, protocols: Sequence[str] = ()) -> socket.socket:
        """Returns once the fronts that it forks can speak these protocols."""
        async with self.lock:
            for _ in range(2):  # one that is killed as it loads is replaced, and one that crashes is not
                with contextlib.suppress(ConnectionError):
                    return await self.load(["http", *protocols])
                self.forget()
        remedy = "see whether the host is out of memory, or install Fumehood again"
        raise SetupError("the gateway's front cannot start: its process has ended", remedy)

    async def load(self, protocols: list[str]) -> socket.socket:
        if self.sock and has_hung_up(self.sock):
            self.forget()
        if self.sock is None:
            self.pid, raw = spawn_python("front.server", site=True)
            self.sock = socket.socket(fileno=raw.detach())
            self.loaded, self.loading = set(), ""
        if self.loading:
            await self.outcome(self.sock)
        for protocol in protocols:
            if protocol not in self.loaded:
                wire.send(self.sock, protocol.encode())
                self.loading = protocol
                if problem := await self.outcome(self.sock):
                    message = f"the gateway's front cannot start for {protocol}: {problem}"
                    raise SetupError(message, remedy="install Fumehood again")
        return self.sock

    async def outcome(self, sock: socket.socket) -> str:
        await ready(sock)
        if not (line := sock.recv(1024)):
            raise ConnectionResetError
        protocol, self.loading = self.loading, ""
        if line == b"\n":
            self.loaded.add(protocol)
        return line.decode(errors="replace").strip()

    def forget(self) -> None:
        """Once it has hung up."""
        if self.sock:
            self.sock.close()
            self.sock = None
            os.waitpid(self.pid, 0)


def has_hung_up(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, 0)
    return bool(poll.poll(0))


class Front:
    def __init__(self, on_stream: Callable[[Stream, Any], None], on_lost: Callable[["Front"], None]) -> None:
        self.on_stream = on_stream
        self.link = Link(messages.FROM_FRONT, self.first_stream, self.kill)
        self.on_lost = on_lost
        self.confined = asyncio.Event()
        self.sending = asyncio.Lock()
        self.pid = self.pidfd = -1
        self.dead = False
        self.orders, self.their_orders = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.orders.setblocking(False)

    async def start(self, forker: Forker, protocols: Sequence[str] = ()) -> None:
        ours, theirs = socket.socketpair()
        try:
            async with asyncio.timeout(START_SECONDS):
                with theirs, self.their_orders:
                    server = await forker.start(protocols)
                    wire.send(server, b"", [self.their_orders.fileno(), theirs.fileno()])
                await asyncio.get_running_loop().connect_accepted_socket(lambda: self.link, ours)
                await ready(self.orders)
                pid, fds, _, _ = socket.recv_fds(self.orders, 32, 1, socket.MSG_CMSG_CLOEXEC)
                self.pid, self.pidfd = int(pid), fds[0]
                await self.confined.wait()
            if faults := "it has ended" if self.dead else "; ".join(front_mismatches(self.pid)):
                raise SetupError(f"the gateway's front is not confined: {faults}", "run `fumehood doctor`")
        except BaseException:
            self.dead = False
            self.kill()
            ours.close()
            raise

    def first_stream(self, stream: Stream, _: object) -> None:
        self.link.on_stream = self.on_stream
        self.confined.set()

    async def order(self, order: messages.Message, *socks: socket.socket) -> None:
        """The front gets copies of the sockets."""
        async with self.sending:
            while True:
                try:
                    socket.send_fds(self.orders, [encode(order)], [sock.fileno() for sock in socks])
                    return
                except BlockingIOError:
                    await asyncio.sleep(0.002)

    def tell(self, order: messages.Message) -> None:
        """An order with no sockets, which may overtake those that wait."""
        try:
            self.orders.send(encode(order), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            asyncio.get_event_loop().call_later(0.002, self.tell, order)
        except OSError:
            pass  # it has died, and its connections with it

    def kill(self) -> None:
        if self.dead:
            return
        self.dead = True
        self.confined.set()
        if self.pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(self.pidfd, signal.SIGKILL)
            ended = select.poll()
            ended.register(self.pidfd, select.POLLIN)
            ended.poll(100)  # a millisecond or two, and then it has not outlived its sandbox
            os.close(self.pidfd)
            self.pidfd = -1
        self.on_lost(self)
        if transport := getattr(self.link, "transport", None):
            transport.abort()
        asyncio.get_event_loop().call_soon(self.orders.close)  # after whoever waits on it has been cancelled


def front_mismatches(pid: int) -> list[str]:
    state = procfs.read_process(pid)
    filters = int(procfs.read_status("self")["Seccomp_filters"]) + 2
    shared = [
        n for n in namespaces.FLAGS if os.readlink(f"/proc/{pid}/ns/{n}") == os.readlink(f"/proc/self/ns/{n}")
    ]
    required = {
        "it has capabilities": not any(int(bits, 16) for bits in state["capabilities"].values()),
        "no_new_privs is off": state["no_new_privs"],
        "seccomp is not in force": state["seccomp"] == {"mode": 2, "filters": filters},
        "it has files": [mount["type"] for mount in state["mounts"]] == ["tmpfs"],
        f"it shares namespaces: {shared}": not shared,
    }
    return [complaint for complaint, holds in required.items() if not holds]
