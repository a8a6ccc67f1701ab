"""Work that walks whole trees, and so must not run on the supervisor's loop."""

import os
import threading
from collections.abc import Callable

from fumehood.supervisor.reactor import Reactor


def in_background(reactor: Reactor, work: Callable[[], object], then: Callable[[], object]) -> None:
    """Calls `then` on the loop when `work` has ended, however it ended."""
    woken, waker = os.pipe()

    def run() -> None:
        try:
            work()
        finally:
            os.write(waker, b".")
            os.close(waker)

    def done() -> None:
        thread.join()
        reactor.unwatch(woken)
        os.close(woken)
        then()

    thread = threading.Thread(target=run)
    thread.start()
    reactor.watch(woken, done)
