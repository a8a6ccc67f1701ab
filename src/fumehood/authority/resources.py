"""What an authority needs from outside itself: shared budgets, a way to a person, and a resolver."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from fumehood.policy import Policy

if TYPE_CHECKING:
    from decimal import Decimal

    from fumehood.authority.amounts import Charge, Receipt
    from fumehood.authority.pending import Answer


class SharedBudgets(Protocol):
    """As `ledger.Ledger`."""

    def look(self, charges: Sequence["Charge"]) -> None: ...
    def reserve(self, charges: Sequence["Charge"]) -> "tuple[dict[str, Decimal], Receipt]": ...
    def refund(self, receipt: "Receipt") -> None: ...


class OpenQuestion(Protocol):
    """As `approvals.Question`."""

    id: str

    def poll(self) -> "Answer | None": ...
    def close(self) -> "Answer | None": ...


class Resources:
    """From this process's own files and resolver. A broker has neither, and overrides each method."""

    def __init__(self, state: str | None, owner: str, environ: Mapping[str, str] | None) -> None:
        self.state, self.owner = state, owner
        self.environ = os.environ if environ is None else environ

    def ledger(self) -> SharedBudgets:
        from fumehood.authority.ledger import Ledger
        from fumehood.evidence.state import state_folder

        return Ledger(self.state or state_folder())

    def publish(self, policy: Policy, id: str, line: bytes) -> OpenQuestion:
        from fumehood.authority.approvals import Question
        from fumehood.evidence.state import state_folder

        return Question(self.state or state_folder(), self.owner, policy.approvals, id, line, self.environ)

    def resolve(self, host: str, deadline: float) -> list[str]:
        """In a thread, because the resolver takes no time-out."""
        import socket
        import threading

        found: list[str] = []

        def look_up() -> None:
            with suppress(OSError):
                found.extend(
                    str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                )

        thread = threading.Thread(target=look_up, daemon=True)
        thread.start()
        thread.join(max(deadline - time.monotonic(), 0))
        return list(found)
