"""A workload's connection while the front has it."""

import asyncio
import contextlib
import socket
import struct

from fumehood.gateway.messages import Screen, Serve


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
