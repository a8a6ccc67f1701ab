"""A workload's connection while the front has it, and ways to wait on a socket or abort it."""

import asyncio
import contextlib
import select
import socket
import struct
from collections.abc import Iterator

from fumehood.gateway.messages import Screen, Serve

WATCH_SECONDS = 0.25


class Connection:
    def __init__(self, order: Serve | Screen) -> None:
        self.order = order
        self.closed = asyncio.Event()  # the front is done with it, or dead; the two below are then final
        self.cleared = False
        self.refused = False


def reset(sock: socket.socket) -> None:
    """Closes so that the peer sees an abort, and not the end of the data."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


async def ready(sock: socket.socket) -> None:
    """Returns once there is something to read."""
    loop, event, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(fd, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(fd)


@contextlib.contextmanager
def until_abandoned(sock: socket.socket) -> Iterator[None]:
    """Cancels the current task once the client hangs up. It reads nothing, and spares a quick decision."""
    loop, task, poll = asyncio.get_running_loop(), asyncio.current_task(), select.poll()
    poll.register(sock, select.POLLRDHUP)
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        timer = loop.call_later(WATCH_SECONDS, look)
        if task and poll.poll(0):
            task.cancel()

    timer = loop.call_later(WATCH_SECONDS, look)
    try:
        yield
    finally:
        timer.cancel()
