"""One pass over a call's JSON, which gathers its needs."""

from collections.abc import Callable
from typing import Any, NoReturn

from msgspec.structs import replace

from fumehood.protocols.attributes import Unreadable
from fumehood.protocols.model_calls.needs import MAX_NAME, MAX_NEEDS, Need, inert

MAX_DEPTH = 64  # of what the provider interprets. Schemas and arguments are not entered
MAX_TEXT = 4 * 1024 * 1024  # of all the needs, which go in one message

Shape = Callable[["Walk", Any], None]  # what a value means to the provider


class Walk:
    def __init__(self, is_model_call: bool) -> None:
        self.is_model_call = is_model_call
        self.path: list[str | int] = []
        self.found: dict[tuple[Any, ...], Need] = {}  # each once for each of the body's own keys
        self.carried: list[str] = []  # as KIND/ID: the IDs that the workload gave to items of its own
        self.size = 0

    def enter(self, step: str | int, shape: Shape, value: Any) -> None:
        if value is None:
            return
        self.path.append(step)
        if len(self.path) > MAX_DEPTH:
            raise Unreadable(f"its body is nested more than {MAX_DEPTH} deep")
        shape(self, value)
        self.path.pop()

    def each(self, shape: Shape, values: list[Any]) -> None:
        for index, value in enumerate(values):
            self.enter(index, shape, value)

    @property
    def key(self) -> str:
        """The one that the current value is under."""
        return next((step for step in reversed(self.path) if isinstance(step, str)), "")

    @property
    def field(self) -> str:
        steps = (f".{inert(step)}" if isinstance(step, str) else f"[{step}]" for step in self.path)
        return "".join(steps).removeprefix(".")[:MAX_NAME]

    def add(self, need: Need) -> None:
        if (key := (need, *self.path[:1])) in self.found:
            return
        self.found[key] = replace(need, field=self.field)
        self.charge(len(need.target) + len(need.url) + sum(len(name) + 1 for name in need.domains))

    def carry(self, kind: str, id: str) -> None:
        self.carried.append(f"{kind}/{inert(id)}")
        self.charge(len(self.carried[-1]))

    def charge(self, size: int) -> None:
        self.size += size
        if len(self.found) > MAX_NEEDS or self.size > MAX_TEXT:
            raise Unreadable("it names too many tools, URLs and IDs")

    def refuse(self, problem: str) -> NoReturn:
        raise Unreadable(f"{self.field or 'its body'} {problem}")
