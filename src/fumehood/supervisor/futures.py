"""Just enough to write a sandbox's launch and teardown as coroutines, without the import time of asyncio."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    """A value that comes later. The first `set` counts, and runs whatever waits before it returns."""

    value: T

    def __init__(self) -> None:
        self.is_set = False
        self.callbacks: list[Callable[[], object]] = []

    def set(self, value: T) -> None:
        if not self.is_set:
            self.is_set, self.value = True, value
            while self.callbacks:
                self.callbacks.pop(0)()

    def done(self: "Future[None]") -> None:
        self.set(None)

    def then(self, callback: Callable[[], object]) -> None:
        if self.is_set:
            callback()
        else:
            self.callbacks.append(callback)

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.is_set:
            yield self
        return self.value


def run(coroutine: Coroutine[Any, None, None]) -> None:
    """Runs it until it waits for a future, and on from there once that is set."""
    try:
        awaited: Future[Any] = coroutine.send(None)
    except StopIteration:
        return
    awaited.then(lambda: run(coroutine))
