"""The broker's way into the audit log, which the supervisor writes."""

import _socket
import asyncio
from collections.abc import Callable
from typing import Any

from fumehood.broker.supervisor import SupervisorClient, decode
from fumehood.evidence.redaction import fingerprints
from fumehood.ipc import wire
from fumehood.ipc.gateway import control

Event = tuple[Any, dict[str, Any]]
NUMBERS = list[int | control.Failure]


class Log:
    def __init__(self, supervisor: SupervisorClient, needles: Callable[[], list[tuple[bytes, ...]]]) -> None:
        self.supervisor, self.needles = supervisor, needles
        self.redacted: list[tuple[bytes, ...]] = []  # the secrets, as the supervisor last heard of them
        self.connection: wire.Reader | None = None  # its own, so that events keep their order
        self.loop: asyncio.AbstractEventLoop | None = None  # that watches it
        self.queued: list[tuple[Event, asyncio.Future[int]]] = []
        self.sent: list[asyncio.Future[int]] = []

    def append(self, type: Any, /, **fields: Any) -> int:
        """Returns the event's number once it is in the log, or raises."""
        self.flush()
        self.send([(type, fields)])
        if isinstance(number := self.receive()[0], control.Failure):
            raise number.error()
        return number

    def append_soon(self, type: Any, fields: dict[str, Any]) -> "asyncio.Future[int]":
        """The same without blocking. Events that come while a request is under way share the next."""
        loop = asyncio.get_running_loop()
        if not (self.queued or self.sent):
            loop.call_soon(self.send_queued)
        self.queued.append(((type, fields), number := loop.create_future()))
        return number

    def flush(self) -> None:
        while self.sent or self.queued:
            self.take_answer() if self.sent else self.send_queued()

    def send_queued(self) -> None:
        if self.sent or not self.queued:
            return
        batch, self.queued = self.queued[: control.MAX_EVENTS], self.queued[control.MAX_EVENTS :]
        self.sent = [number for _, number in batch]
        try:
            sock = self.send([event for event, _ in batch])
        except Exception as error:
            return self.resolve([control.Failure.of(error)] * len(batch))
        if self.loop is not (loop := asyncio.get_running_loop()):
            self.loop = loop
            loop.add_reader(sock.fileno(), self.take_answer)
            sock.setblocking(True)  # the event loop has switched that off

    def take_answer(self) -> None:
        if self.sent:
            try:
                self.resolve(self.receive())
            except Exception as error:
                self.resolve([control.Failure.of(error)] * len(self.sent))

    def resolve(self, numbers: list[int | control.Failure]) -> None:
        sent, self.sent = self.sent, []
        for future, number in zip(sent, numbers, strict=True):
            future.set_result(number) if isinstance(number, int) else future.set_exception(number.error())
        self.send_queued()

    def send(self, events: list[Event]) -> _socket.socket:
        self.redact_secrets()
        self.connection = self.connection or self.supervisor.connect()
        wire.send(self.connection.sock, control.encode(control.Record(events)))
        return self.connection.sock

    def receive(self) -> list[int | control.Failure]:
        assert self.connection
        try:
            answer = decode(self.connection.receive()[0])
        except EOFError:
            raise ConnectionResetError from None
        numbers: list[int | control.Failure] = control.value_of(answer, NUMBERS)
        return numbers

    def redact_secrets(self) -> None:
        if (needles := self.needles()) != self.redacted:
            self.supervisor.call(control.Redact(fingerprints(form for each in needles for form in each)))
            self.redacted = needles
