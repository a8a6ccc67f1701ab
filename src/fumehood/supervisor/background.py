"""Work that blocks or walks whole trees, and so must not run on the supervisor's loop."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from fumehood.supervisor.futures import Future
from fumehood.supervisor.reactor import Reactor

T = TypeVar("T")


def run_in_thread(reactor: Reactor, work: Callable[[], T]) -> Future[T | Exception]:
    """What `work` returns or raises, set on the loop."""
    found: list[T | Exception] = []
    outcome: Future[T | Exception] = Future()

    def attempt() -> None:
        try:
            found.append(work())
        except Exception as error:
            found.append(error)

    in_background(reactor, attempt, lambda: outcome.set(found[0]))
    return outcome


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
