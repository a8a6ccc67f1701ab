"""Tells what a client sent before the sandbox's command ended from what it sent afterwards."""

import fcntl
import socket
from typing import ClassVar
from weakref import WeakSet

FIONREAD = 0x541B


class Cutoff:
    """For one connection. What was sent in time may still be queued, in our socket and behind it in the
    client's. So the connection turns late only once that queue has run dry.
    """

    passed = False  # for the whole front
    known: ClassVar["WeakSet[Cutoff]"] = WeakSet()

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.late = False  # whatever is read from now on
        self.known.add(self)
        self.update()

    @classmethod
    def begin(cls) -> None:
        cls.passed = True
        for cutoff in cls.known:
            cutoff.update()

    def update(self) -> None:
        """Call it after each read."""
        if self.passed and not self.late and self.sock.fileno() >= 0:
            self.late = not any(fcntl.ioctl(self.sock, FIONREAD, bytes(4)))
