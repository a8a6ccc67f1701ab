"""Keeps a checkpoint's time current while its sandbox runs, and records how the run ended."""

import os
from collections.abc import Callable
from contextlib import suppress

from fumehood.evidence.state import checkpoint_path
from fumehood.ipc.plan import Plan
from fumehood.supervisor.background import in_background
from fumehood.supervisor.reactor import Reactor
from fumehood.workspace.checkpoint import lifecycle

HEARTBEAT_SECONDS = 0.25


class Ending:
    """Notes that the run is alive, so that undo knows how long it lasted even if the supervisor is killed."""

    def __init__(self, reactor: Reactor, state: str, sandbox_id: str, plan: Plan) -> None:
        self.reactor, self.state, self.id, self.plan = reactor, state, sandbox_id, plan
        self.timer = reactor.later(HEARTBEAT_SECONDS, self._beat)
        self.warnings: list[str] = []

    def _beat(self) -> None:
        with suppress(OSError):
            os.utime(checkpoint_path(self.state, self.id))
        self.timer = self.reactor.later(HEARTBEAT_SECONDS, self._beat)

    def conclude(self, ran: bool, then: Callable[[int | None], object]) -> None:
        """Calls `then` on the loop with the number of changed paths, or None if that is not known."""
        count: int | None = None

        def work() -> None:
            nonlocal count
            access = self.plan.git_access(self.state)
            count = lifecycle.conclude(self.state, self.id, ran, self.warnings.append, access)

        self.timer.cancel()
        in_background(self.reactor, work, lambda: then(count))
