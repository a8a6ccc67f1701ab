"""A small event loop. Importing asyncio would take as long as all the rest of `fumehood run`."""

import heapq
import itertools
import os
import select
import time
from collections.abc import Callable

from fumehood.supervisor.futures import Future

Callback = Callable[[], object]
HANGUP = select.EPOLLHUP | select.EPOLLERR


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Reactor:
    def __init__(self) -> None:
        self.epoll = select.epoll()
        self.watched: dict[int, dict[int, Callback]] = {}  # by descriptor, then by event
        self.timers: list[tuple[float, int, Timer]] = []
        self.order = itertools.count()

    def watch(self, fd: int, callback: Callback, event: int = select.EPOLLIN) -> None:
        known = fd in self.watched
        callbacks = self.watched.setdefault(fd, {})
        callbacks[event] = callback
        (self.epoll.modify if known else self.epoll.register)(fd, sum(callbacks))

    def unwatch(self, fd: int, event: int | None = None) -> None:
        """Must come before the descriptor is closed."""
        callbacks = self.watched.get(fd)
        if callbacks is None:
            return
        callbacks.pop(event, None) if event else callbacks.clear()
        if callbacks:
            self.epoll.modify(fd, sum(callbacks))
        else:
            del self.watched[fd]
            self.epoll.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        order = next(self.order)
        if order % 1024 == 0:  # or the cancelled time-outs of many short commands would pile up
            self.timers = sorted(entry for entry in self.timers if entry[2].callback)
        heapq.heappush(self.timers, (time.monotonic() + seconds, order, timer))
        return timer

    def sleep(self, seconds: float) -> Future[None]:
        passed: Future[None] = Future()
        self.later(seconds, passed.done)
        return passed

    def delay(self) -> float:
        return min(max(self.timers[0][0] - time.monotonic(), 0), 3600) if self.timers else 3600

    def step(self, timeout: float) -> None:
        # Callbacks are looked up first: one of them may close a descriptor, and another reuse its number.
        ready = [(self.watched[fd], events) for fd, events in self.epoll.poll(timeout, 64)]
        for callbacks, events in ready:
            for event in tuple(callbacks):
                if events & (event | HANGUP) and event in callbacks:
                    callbacks[event]()
        while self.timers and self.timers[0][0] <= time.monotonic():
            if callback := heapq.heappop(self.timers)[2].callback:
                callback()

    def run(self) -> None:
        while True:
            self.step(self.delay())


class WatchedDescriptors:
    """Descriptors that are read until they end or until `close`, whichever is first."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.fds: set[int] = set()

    def add(self, fd: int, on_readable: Callback) -> None:
        self.fds.add(fd)
        self.reactor.watch(fd, on_readable)

    def remove(self, fd: int) -> None:
        self.fds.remove(fd)
        self.reactor.unwatch(fd)
        os.close(fd)

    def close(self) -> None:
        for fd in list(self.fds):
            self.remove(fd)
