"""Frees a thread that the kernel keeps waiting while it drops a descriptor from a stranger.

The last close of a TCP socket with SO_LINGER waits for as long as the socket's maker likes, and a
descriptor in a message is closed by whoever reads or discards that. A signal ends the wait.
"""

import signal
import threading

from fumehood.supervisor.reactor import Reactor

SOONEST, LATEST = 0.002, 0.1  # seconds between looks: often, while the thread is found busy


class Interrupter:
    """Signals a thread for as long as it is inside a `with` of this."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # so that the thread cannot end before it is signalled
        self.inside: int | None = None

    def __enter__(self) -> None:
        self.inside = threading.get_ident()

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.inside = None

    def watch(self, reactor: Reactor, thread: threading.Thread) -> None:
        """On the main thread, which runs `reactor`. It lasts as long as `thread`."""

        def look(pause: float) -> None:
            with self.lock:
                if self.inside:
                    signal.pthread_kill(self.inside, signal.SIGURG)
                pause = SOONEST if self.inside else min(2 * pause, LATEST)
            if thread.is_alive():
                reactor.later(pause, lambda: look(pause))

        signal.signal(signal.SIGURG, lambda *_: None)
        look(LATEST)
