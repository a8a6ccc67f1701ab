"""The caller's hold on fork servers: one for each module, started on first need and again if it has died."""

import atexit
import contextlib
import os
import select
import signal
import socket
import sys
import threading

from fumehood.api.isolate import confine, plain
from fumehood.errors import SetupError
from fumehood.ipc import wire
from fumehood.ipc.spawn import spawn_python
from fumehood.kernel.procfs import read_status

IMPORT_SECONDS = 60
IMPORT_REMEDY = "the module must import quickly, in a fresh interpreter with no environment variables"


class Forker:
    def __init__(self, module: tuple[str, str, str]) -> None:
        self.module = module
        self.lock = threading.Lock()
        self.sock: socket.socket | None = None
        self.pid = self.lifeline = -1

    def fork(self, fds: list[int], seconds: int, memory: int) -> tuple[int, dict[int, int]]:
        """Asks for a worker. Gives the server's id, and the limits that the worker must show."""
        with self.lock:
            if self.sock and is_readable(self.sock.fileno()):  # it says nothing more, so it has ended
                self.stop()
            try:
                sock = self.sock or self.start()
                limits = confine.limits(read_status(self.pid), seconds, memory)
                wire.send(sock, bytes(plain.encode([list(limit) for limit in limits.items()])), fds)
            except BaseException:
                self.stop()
                raise
            return self.pid, limits

    def start(self) -> socket.socket:
        theirs, self.lifeline = os.pipe()
        try:
            self.pid, raw = spawn_python("api.isolate.server", site=True)
            self.sock = socket.socket(fileno=raw.detach())
            self.sock.settimeout(IMPORT_SECONDS)
            path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            wire.send(self.sock, bytes(plain.encode([path, *self.module])), [theirs])
        finally:
            os.close(theirs)
        try:
            problem = plain.decode(wire.Reader(self.sock).receive()[0])
        except TimeoutError:
            problem = f"importing it took more than {IMPORT_SECONDS}s", ""
        except (EOFError, ConnectionError):
            problem = "importing it ended the interpreter", ""
        if problem:
            message = f"cannot load {self.module[0]} for isolation: {problem[0]}"
            raise SetupError(message, problem[1] or IMPORT_REMEDY)
        return self.sock

    def stop(self) -> None:
        pid = self.pid
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            # Only while it is our child and not yet reaped is the id surely its own.
            if pid > 0 and os.waitpid(pid, os.WNOHANG)[0] == 0:
                os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self.let_go()

    def let_go(self) -> None:
        if self.sock:
            self.sock.close()
        if self.lifeline >= 0:
            os.close(self.lifeline)
        self.sock, self.pid, self.lifeline = None, -1, -1


def is_readable(fd: int, milliseconds: int = 0) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(milliseconds))


FORKERS: dict[tuple[str, str, str], Forker] = {}


def forker_for(module: tuple[str, str, str]) -> Forker:
    return FORKERS.setdefault(module, Forker(module))


def _let_go_of_all() -> None:
    """A forked child must not keep its parent's servers alive. It starts its own."""
    while FORKERS:
        FORKERS.popitem()[1].let_go()


os.register_at_fork(after_in_child=_let_go_of_all)
atexit.register(_let_go_of_all)
