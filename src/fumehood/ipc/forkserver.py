"""A fork server's plumbing. The server loads its code once, and forks a process for each request.

Standard library only. A server starts with an empty environment, so its children inherit no variables.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os

from fumehood.ipc import wire
from fumehood.ipc.spawn import spawn_python
from fumehood.kernel.process import close_all_but

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

CONTROL = 3  # the server's descriptor for the socket to its owner


class ForkServer:
    """The owner's end. The server starts on first need, and again if it has died."""

    def __init__(self, module: str, *, site: bool) -> None:
        self.module, self.site = module, site
        self.pid = -1
        self.sock: _socket.socket | None = None

    def start(self) -> _socket.socket:
        """A subclass that must tell each new server something does so here."""
        self.pid, self.sock = spawn_python(self.module, site=self.site)
        return self.sock

    def send(self, payload: bytes, fds: Sequence[int] = ()) -> None:
        try:
            wire.send(self.sock or self.start(), payload, fds)
        except ConnectionError:
            self.reap()
            wire.send(self.start(), payload, fds)

    def fork(self, payload: bytes) -> _socket.socket:
        """Asks for a child, and gives the socket to it. That closes if the child cannot be made."""
        ours, theirs = _socket.socketpair()
        try:
            self.send(payload, [theirs.fileno()])
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours

    def reap(self) -> None:
        """For a server that has hung up or been killed."""
        pid = self.pid
        self.detach()
        try:  # noqa: SIM105
            os.waitpid(pid, 0)
        except ChildProcessError:
            pass  # the process that started it has forked this one since

    def detach(self) -> None:
        """The server exits once no process holds its socket."""
        if self.sock:
            self.sock.close()
        self.sock, self.pid = None, -1


def begin() -> wire.Reader:
    """The server's first step. The kernel reaps its children, which their owner follows by pidfd."""
    close_all_but(0, 1, 2, CONTROL)
    os.set_inheritable(CONTROL, False)
    os.set_blocking(CONTROL, True)  # the owner's default socket timeout makes both ends non-blocking
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    return wire.Reader(_socket.socket(fileno=CONTROL))


def requests(reader: wire.Reader) -> Iterator[tuple[bytearray, list[int]]]:
    """Until the owner has gone. The caller closes the descriptors."""
    while True:
        try:
            request = reader.receive()
        except (EOFError, ConnectionError):
            return
        yield request
