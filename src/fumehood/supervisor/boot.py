"""How a supervisor process begins. It starts the launcher first, and loads itself meanwhile."""

import _socket
import os
from typing import NoReturn

from fumehood.kernel.process import close_all_but
from fumehood.supervisor.launcher import Launcher


def main(fd: int = 3) -> NoReturn:
    close_all_but(0, 1, 2, fd)
    os.set_inheritable(fd, False)
    launcher = Launcher()
    from fumehood.supervisor.server import serve

    serve(_socket.socket(fileno=fd), launcher)


def fork() -> tuple[int, _socket.socket]:
    """Quicker than a fresh interpreter, for a caller that has just begun and has one thread."""
    ours, theirs = _socket.socketpair()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        ours.detach()
        main(theirs.detach())
    finally:
        os._exit(1)
