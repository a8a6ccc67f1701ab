"""How a supervisor process begins. It starts the launcher first, and loads itself meanwhile."""

import _socket
import gc
import os
import sys

from fumehood.ipc import spawn
from fumehood.supervisor.launcher import Launcher


def load(module: str) -> None:
    """A quicker import, for a process of our own that has just begun."""
    gc.disable()  # all that an import makes is there to stay
    # msgspec loads this if it is installed, and `inspect` with it, for kinds of type that we do not use.
    spared = sys.modules.setdefault("typing_extensions", None) is None  # type: ignore[arg-type]
    try:
        __import__(module)
    finally:
        if spared:
            del sys.modules["typing_extensions"]
        gc.freeze()
        gc.enable()


def main(fd: int = 3, launcher: Launcher | None = None) -> None:
    launcher = launcher or Launcher()
    from fumehood.kernel.process import close_all_but

    close_all_but(0, 1, 2, fd, launcher.sock.fileno())
    os.set_inheritable(fd, False)
    load("fumehood.supervisor.server")
    from fumehood.supervisor.server import serve

    serve(_socket.socket(fileno=fd), launcher)


def fork() -> None:
    """Quicker than a fresh interpreter, for a caller that has just begun and has one thread."""
    try:
        launcher = Launcher()
        load("fumehood.ipc.messages")  # which both sides need, while the launcher has the other core
        ours, theirs = _socket.socketpair()
        pid = os.fork()
    except OSError:
        return  # the client then starts a supervisor in its usual way, or says why it cannot
    if pid:
        theirs.close()
        launcher.sock.close()
        spawn.forked_supervisor.append((pid, ours))
        return
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        ours.close()
        main(theirs.detach(), launcher)
    except Exception:
        sys.excepthook(*sys.exc_info())  # the caller can say only that the supervisor has ended
    finally:
        os._exit(1)
