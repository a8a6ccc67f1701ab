"""How a supervisor process begins. It starts the launcher first, and loads itself meanwhile."""

import _socket
import gc
import os
import sys

from fumehood.ipc.spawn import forked_supervisor, supervisor_environment
from fumehood.kernel.process import close_all_but, erase_environment
from fumehood.supervisor.launcher import Launcher


def load(module: str) -> None:
    """Imported modules are never freed, so the collector skips them. For a process that has just begun."""
    gc.disable()
    try:
        __import__(module)
    finally:
        gc.freeze()
        gc.enable()


def main(fd: int = 3, launcher: Launcher | None = None, caller: tuple[int, int] | None = None) -> None:
    """`caller` is the PID and a pidfd of the caller, if that is not this process's parent."""
    launcher = launcher or Launcher()
    close_all_but(0, 1, 2, fd, (launcher.sock or launcher.start()).fileno(), *(caller[1:] if caller else ()))
    os.set_inheritable(fd, False)
    load("fumehood.supervisor.server")
    from fumehood.supervisor.server import serve

    serve(_socket.socket(fileno=fd), launcher, caller)


def fork() -> None:
    """Quicker than a fresh interpreter, for a caller that has just begun and has one thread."""
    launcher = Launcher()
    try:
        launcher.start()
        load("fumehood.ipc.messages")  # which both sides need, while the launcher has the other core
        ours, theirs = _socket.socketpair()
        pid = os.fork()
    except OSError:
        launcher.detach()
        return  # the client then starts a supervisor in its usual way, or says why it cannot
    if pid:
        theirs.close()
        launcher.detach()
        forked_supervisor.append((pid, ours))
        return
    try:
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        ours.close()
        erase_environment(supervisor_environment())
        main(theirs.detach(), launcher)
    except Exception:
        sys.excepthook(*sys.exc_info())  # the caller can say only that the supervisor has ended
    finally:
        os._exit(1)
