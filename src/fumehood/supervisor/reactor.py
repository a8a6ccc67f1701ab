"""A small event loop. Importing asyncio would take as long as all the rest of `fumehood run`.

A gateway does need asyncio. From the first one on, this loop runs inside that one, on the same thread.
"""

import heapq
import itertools
import select
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio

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
        self.asyncio: asyncio.AbstractEventLoop | None = None
        self.alarm: asyncio.TimerHandle | None = None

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
        if self.asyncio and self.timers[0][2] is timer:
            self.set_alarm()
        return timer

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
        while not self.asyncio:
            self.step(self.delay())
        self.asyncio.add_reader(self.epoll.fileno(), self.step_inside)
        self.set_alarm()
        self.asyncio.run_forever()

    def run_briefly(self) -> None:
        """After `run` has ended."""
        if not self.asyncio:
            return self.step(min(self.delay(), 0.1))
        self.set_alarm()
        self.asyncio.call_later(0.005, self.asyncio.stop)
        self.asyncio.run_forever()

    def start_asyncio(self) -> "asyncio.AbstractEventLoop":
        if not self.asyncio:
            import asyncio

            import uvloop

            self.asyncio = uvloop.new_event_loop()
            asyncio.set_event_loop(self.asyncio)
        return self.asyncio

    def step_inside(self, alarm: bool = False) -> None:
        try:
            self.step(0)
        except Exception:  # asyncio would only log it, and go on with a sandbox in an unknown state
            sys.excepthook(*sys.exc_info())
            raise SystemExit from None
        if alarm:
            self.set_alarm()

    def set_alarm(self) -> None:
        assert self.asyncio
        if self.alarm:
            self.alarm.cancel()
        self.alarm = self.asyncio.call_later(self.delay() + 0.001, self.step_inside, True)
