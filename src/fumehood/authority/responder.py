"""Hands one owner's questions to code in the caller's process."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fumehood.authority import pending
from fumehood.authority.pending import Answer, ForRun, WaitingCall
from fumehood.errors import FumehoodError, PolicyError

OnAskResult = bool | tuple[bool, str] | ForRun
OnAsk = Callable[[WaitingCall], OnAskResult | Awaitable[OnAskResult]]
INTERVAL = 0.025


class QuestionWatcher:
    """A thread that calls `on_request` once for each of the owner's questions."""

    def __init__(self, state: str, owner: str, on_request: Callable[[WaitingCall], None]) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(state, owner, on_request), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, state: str, owner: str, on_request: Callable[[WaitingCall], None]) -> None:
        seen: set[str] = set()
        while not self._closed.wait(INTERVAL):
            # Whatever fails here leaves a question unanswered, which is a no.
            with suppress(FumehoodError):
                ours = pending.names_of(state, owner)
                for name in ours - seen:
                    with suppress(FumehoodError, OSError, RuntimeError):
                        if request := pending.read(state, name):
                            on_request(request)
                seen = ours


class Responder(QuestionWatcher):
    """Each question gets a thread of its own, so a slow callback holds up no other."""

    def __init__(self, state: str, owner: str, on_ask: OnAsk) -> None:
        if not callable(on_ask):
            raise PolicyError(
                f"on_ask must be a function, not this {type(on_ask).__name__}",
                remedy="pass one that takes the request, and returns True or False",
            )

        def respond(request: WaitingCall) -> None:
            answer = consult(on_ask, request)
            with suppress(FumehoodError):  # a person or the deadline came first
                pending.give(state, request.id, answer)

        super().__init__(
            state,
            owner,
            lambda request: threading.Thread(target=respond, args=(request,), daemon=True).start(),
        )


async def awaited(verdict: Awaitable[OnAskResult]) -> OnAskResult:
    return await verdict


def consult(on_ask: OnAsk, request: WaitingCall) -> Answer:
    """Only True itself approves: "no", 1 and a forgotten return do not."""
    try:
        verdict: object = on_ask(request)
        if isinstance(verdict, Awaitable):
            import asyncio

            verdict = asyncio.run(awaited(verdict))
    except BaseException as error:  # its text could hold a body, which the log omits
        return from_on_ask(False, f"on_ask raised {type(error).__name__}")
    match verdict:
        case bool():
            return from_on_ask(verdict)
        case (bool() as approved, str() as reason):
            return from_on_ask(approved, reason)
        case ForRun(bool() as approved, str() as reason):
            return from_on_ask(approved, reason, request.scope is not None)
    return from_on_ask(False, f"on_ask returned {type(verdict).__name__}, not True or False")


def from_on_ask(approved: bool, reason: str = "", for_run: bool = False) -> Answer:
    return Answer(approved, "on_ask", reason[: pending.MAX_REASON], "on_ask", for_run)
