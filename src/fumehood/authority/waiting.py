"""The two ways in which a decision waits: on an event loop, or by blocking the caller's thread."""

import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")
MAX_THREADS = 8  # for one authority's deciders and shared budgets


class Inline:
    """Never suspends, so `run_blocking` can run a coroutine that waits only through this."""

    async def for_answer(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(self, work: Callable[[], T]) -> T:
        return work()

    def start(self, work: Callable[[], None]) -> None:
        """Starts work that nobody waits for, such as a refund after its task was cancelled."""
        work()


class OnLoop(Inline):
    def __init__(self) -> None:
        self.threads: ThreadPoolExecutor | None = None
        self.asking: set[object] = set()  # the tasks that wait for a person

    async def for_answer(self, seconds: float) -> None:
        import asyncio

        self.asking.add(task := asyncio.current_task())
        try:
            await asyncio.sleep(seconds)
        finally:
            self.asking.remove(task)

    async def call(self, work: Callable[[], T]) -> T:
        import asyncio

        return await asyncio.wrap_future(self._submit(work))

    def start(self, work: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # closed
            self._submit(work)

    async def finish(self) -> None:
        """Waits for what `start` began."""
        import asyncio

        if self.threads:
            await asyncio.to_thread(self.threads.shutdown)

    def close(self) -> None:
        if self.threads:
            self.threads.shutdown(wait=False)

    def _submit(self, work: Callable[[], T]) -> "Future[T]":
        if not self.threads:
            from concurrent.futures import ThreadPoolExecutor

            self.threads = ThreadPoolExecutor(MAX_THREADS, "fumehood-authority")
        return self.threads.submit(work)


INLINE = Inline()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    work.close()
    raise RuntimeError("a blocking decision tried to suspend")
