"""The supervisor's hold on one sandbox's broker."""

import _socket
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from fumehood.errors import SetupError
from fumehood.ipc import wire
from fumehood.ipc.gateway import control
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.gateway.requests import Requests
from fumehood.supervisor.reactor import Reactor, Timer

CLOSE_SECONDS = 9  # beyond a drain, for cancelling statements and keeping a rotated token
FROM_BROKER: "msgspec.msgpack.Decoder[Any]" = msgspec.msgpack.Decoder(control.Answer | control.Connect)
MAX_CLOSED = 1024 * 1024  # so that the log's seal fits on a line, even with every byte escaped
NOTHING_LEFT = control.Closed([], [])


class Broker:
    def __init__(
        self,
        reactor: Reactor,
        sock: _socket.socket,
        requests: Requests,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.reactor, self.requests, self.on_failure = reactor, requests, on_failure
        self.channel = Channel(reactor, sock, FROM_BROKER, self.on_message, self.on_hangup)
        self.numbers = itertools.count(1)
        self.awaited: dict[int, tuple[Any, Callable[[Any], object]]] = {}  # each answer's type, and its user
        self.is_busy = True
        self.is_asked_if_busy = False
        self.closed: control.Closed | None = None
        self.on_closed: list[Callable[[], object]] = []
        self.deadline: Timer | None = None

    def tell(self, order: control.Message, fds: Sequence[int] = ()) -> None:
        """Takes the descriptors over."""
        self.channel.send_bytes(control.encode((0, order)), fds)

    def ask(
        self, order: control.Message, kind: Any, then: Callable[[Any], object], fds: Sequence[int] = ()
    ) -> None:
        """`then` gets the answer, or an exception."""
        if self.channel.closed:
            wire.close_all(fds)
            then(ended())
        else:
            self.awaited[number := next(self.numbers)] = kind, then
            self.channel.send_bytes(control.encode((number, order)), fds)

    def on_message(self, _: Channel, message: control.Answer | control.Connect, fds: list[int]) -> None:
        try:
            if isinstance(message, control.Connect):
                return self.requests.connect(_socket.socket(fileno=fds.pop()))
            kind, then = self.awaited.pop(message.number)
            try:
                value = control.value_of(message, kind)
            except Exception as error:
                value = error
            then(value)
        except Exception as error:
            self.on_failure(error)
        finally:
            wire.close_all(fds)

    def was_busy(self) -> bool:
        """The answer to the previous call's question, and so True at first. It asks again."""

        def note(answer: bool | Exception) -> None:
            self.is_busy, self.is_asked_if_busy = answer is True, False

        if self.is_asked_if_busy:
            return True
        busy, self.is_asked_if_busy = self.is_busy, True
        self.ask(control.IsBusy(), bool, note)
        return busy

    def close(self, drain_seconds: float, then: Callable[[], object] | None = None) -> None:
        """`then` is called once the broker has logged all that it will, or has been given up on."""
        self.on_closed += filter(None, [then])
        if self.closed:
            return self.finish(self.closed)
        if self.deadline:
            self.deadline.cancel()
        self.deadline = self.reactor.later(drain_seconds + CLOSE_SECONDS, lambda: self.finish(NOTHING_LEFT))
        self.ask(control.Close(drain_seconds), control.Closed, self.finish)

    def on_hangup(self) -> None:
        if not self.deadline:  # its taint and budgets are lost, so another cannot take its place
            self.on_failure(SetupError("the gateway's broker has ended", "start a new sandbox"))
        self.finish(NOTHING_LEFT)

    def finish(self, closed: control.Closed | Exception) -> None:
        if isinstance(closed, Exception) or len(control.encode(closed)) > MAX_CLOSED:
            closed = NOTHING_LEFT
        self.closed = self.closed or closed
        if self.deadline:
            self.deadline.cancel()
        self.channel.close()
        self.requests.close()
        while self.awaited:
            self.awaited.popitem()[1][1](ended())
        while self.on_closed:
            self.on_closed.pop()()


def ended() -> SetupError:
    return SetupError("the sandbox's gateway has ended", remedy="start a new sandbox")
