"""The fork server for fronts, and the life of one front.

The server starts with an empty environment and is told only the names of protocols, so no front inherits
a secret. It loads every module that a front will need, because a front has no files.
"""

import asyncio
import encodings.idna  # noqa: F401
import gc
import importlib.util
import os
import resource
import signal
import socket
import sys
from typing import NoReturn

import uvloop

from fumehood.front import confine, screen
from fumehood.front.client import Client
from fumehood.front.cutoff import Cutoff
from fumehood.ipc import wire
from fumehood.ipc.gateway import messages
from fumehood.ipc.gateway.link import Link
from fumehood.kernel import seccomp
from fumehood.kernel.libc import prctl
from fumehood.kernel.pidfd import pidfd_open
from fumehood.kernel.process import Title, close_all_but

CONTROL = 3
PR_SET_CHILD_SUBREAPER = 36
# A protocol with a wire of its own has a module here. Its `serve(link, order, sock)` owns the socket, and
# returns when the connection is over.
SERVERS = "fumehood.front."


def main() -> None:
    close_all_but(0, 1, 2, CONTROL)
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # a front's parent exits at once
    title = Title()
    title.set(b"fumehood-forker")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    reader = wire.Reader(socket.socket(fileno=CONTROL))
    try:
        while True:
            protocol, fds = reader.receive()
            if protocol:
                reader.sock.send(load(protocol.decode()))
            elif os.fork() == 0:
                become_front(fds[0], fds[1], title)
            wire.close_all(fds)
    except (EOFError, ConnectionError):
        os._exit(0)


def load(protocol: str) -> bytes:
    """A line for the supervisor: empty, or what went wrong."""
    try:
        importlib.import_module("fumehood.protocols." + protocol)
        if importlib.util.find_spec(SERVERS + protocol):
            importlib.import_module(SERVERS + protocol)
    except Exception as error:
        return repr(error)[:200].encode() + b"\n"
    gc.freeze()
    return b"\n"


def become_front(orders_fd: int, link_fd: int, title: Title) -> NoReturn:
    try:
        os.dup2(0, 2)  # the caller's standard error is a file, and a way out
        close_all_but(0, 1, 2, orders_fd, link_fd)
        orders, link = socket.socket(fileno=orders_fd), socket.socket(fileno=link_fd)
        confine.enter_namespaces()
        if child := os.fork():
            # Said by the parent, which reads nothing of the workload's.
            socket.send_fds(orders, [b"%d" % child], [pidfd_open(child)])
        else:
            title.set(b"fumehood-front")
            confine.confine()
            uvloop.new_event_loop().run_until_complete(serve(orders, link))
    finally:
        os._exit(0)


async def serve(orders: socket.socket, link_socket: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    lost = asyncio.Event()
    link = Link(messages.TO_FRONT, None, lost.set)
    await loop.connect_accepted_socket(lambda: link, link_socket)
    seccomp.install(confine.FINAL_FILTER)
    tasks: set[asyncio.Task[None]] = set()

    def take_order() -> None:
        try:
            data, fds, _, _ = socket.recv_fds(orders, 1 << 16, 2)
        except BlockingIOError:
            return
        if not data:
            os._exit(0)
        order = messages.ORDERS.decode(data)
        if isinstance(order, messages.CommandEnded):
            return Cutoff.begin()
        if isinstance(order, messages.SandboxEnded):
            Client.all_gone = True
            return
        socks = [socket.socket(fileno=fd) for fd in fds]
        for sock in socks:
            sock.setblocking(False)
        task = loop.create_task(carry_out(link, order, socks))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    link.report(messages.Closed(0))  # confined
    loop.add_reader(orders, take_order)
    await lost.wait()


async def carry_out(link: Link, order: messages.Serve | messages.Screen, socks: list[socket.socket]) -> None:
    try:
        if isinstance(order, messages.Serve):
            await sys.modules[SERVERS + order.protocol].serve(link, order, *socks)
        else:
            await screen.screen(link, order, *socks)
    except Exception as error:
        link.report(messages.Refused(order.connection, "front_error", f"the front failed: {error!r}"[:200]))
    finally:
        for sock in socks:
            sock.close()
        link.report(messages.Closed(order.connection))
