"""The caller's end of the fork servers. Each module with isolated functions has one."""

import _socket
import atexit
import contextlib
import os
import select
import signal
import sys
import threading

from fumehood.api.isolate import confine, plain
from fumehood.errors import SetupError
from fumehood.ipc import wire
from fumehood.ipc.forkserver import ForkServer
from fumehood.kernel.procfs import read_status

IMPORT_SECONDS = 60
IMPORT_REMEDY = "the module must import quickly, in a fresh interpreter with no environment variables"


class Forker(ForkServer):
    def __init__(self, source: tuple[str, str, str]) -> None:
        """`source` is the name, file and package of the module that the server imports."""
        super().__init__("api.isolate.server", site=True)
        self.source = source
        self.lock = threading.Lock()
        self.lifeline = -1  # the kernel kills the server's process group when this closes

    def request_worker(self, fds: list[int], seconds: int, memory: int) -> tuple[int, dict[int, int]]:
        """Gives the server's ID, and the limits that the worker must show."""
        with self.lock:
            if self.sock and is_readable(self.sock.fileno()):  # it sends nothing once ready, so it has ended
                self.reap()
            try:
                if not self.sock:
                    self.start()
                limits = confine.limits(read_status(self.pid), seconds, memory)
                self.send(bytes(plain.encode([list(limit) for limit in limits.items()])), fds)
            except BaseException:
                self.reap()
                raise
            return self.pid, limits

    def start(self) -> _socket.socket:
        theirs, self.lifeline = os.pipe()
        try:
            sock = super().start()
            sock.settimeout(IMPORT_SECONDS)
            path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            wire.send(sock, bytes(plain.encode([path, *self.source])), [theirs])
        finally:
            os.close(theirs)
        try:
            problem = plain.decode(wire.Reader(sock).receive()[0])
        except TimeoutError:
            problem = f"importing it took more than {IMPORT_SECONDS}s", ""
        except (EOFError, ConnectionError):
            problem = "importing it ended the interpreter", ""
        if problem:
            message = f"cannot load {self.source[0]} for isolation: {problem[0]}"
            raise SetupError(message, problem[1] or IMPORT_REMEDY)
        return sock

    def reap(self) -> None:
        """Kills the server first, as it may be stuck in an import."""
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            # The ID is certainly the server's only while that is our child and not yet reaped.
            if self.pid > 0 and os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.killpg(self.pid, signal.SIGKILL)
                super().reap()
        self.detach()

    def detach(self) -> None:
        super().detach()
        if self.lifeline >= 0:
            os.close(self.lifeline)
        self.lifeline = -1


def is_readable(fd: int, milliseconds: int = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(milliseconds))


FORKERS: dict[tuple[str, str, str], Forker] = {}


def forker_for(module: tuple[str, str, str]) -> Forker:
    return FORKERS.setdefault(module, Forker(module))


def _detach_all() -> None:
    """A forked child must not keep its parent's servers alive. It starts its own."""
    while FORKERS:
        FORKERS.popitem()[1].detach()


os.register_at_fork(after_in_child=_detach_all)
atexit.register(_detach_all)
