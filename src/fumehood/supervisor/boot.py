"""How a supervisor process begins. It starts the launcher first, and loads itself meanwhile."""

import _socket
import os

from fumehood.supervisor.launcher import Launcher

forked: list[tuple[int, _socket.socket]] = []  # a supervisor that `fork` made, until the client takes it


def main(fd: int = 3) -> None:
    launcher = Launcher()
    from fumehood.kernel.process import close_all_but

    close_all_but(0, 1, 2, fd, launcher.sock.fileno())
    os.set_inheritable(fd, False)
    from fumehood.supervisor.server import serve

    serve(_socket.socket(fileno=fd), launcher)


def fork() -> None:
    """Quicker than a fresh interpreter, for a caller that has just begun and has one thread."""
    ours, theirs = _socket.socketpair()
    if pid := os.fork():
        theirs.close()
        forked.append((pid, ours))
        return
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        ours.close()
        main(theirs.detach())
    finally:
        os._exit(1)
