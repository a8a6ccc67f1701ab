"""Lists a staged run's changes when it has ended. That walks a whole tree, so it runs in a thread."""

from collections.abc import Callable
from contextlib import suppress

from fumehood.errors import FumehoodError
from fumehood.supervisor.background import in_background
from fumehood.supervisor.reactor import Reactor
from fumehood.workspace.staging import stage


def conclude(
    reactor: Reactor, state: str, sandbox_id: str, ran: bool, then: Callable[[int | None], object]
) -> None:
    """Calls `then` on the loop with the number of changes, or None if they are kept but uncounted."""
    count: int | None = None

    def work() -> None:
        nonlocal count
        with suppress(FumehoodError):
            if not ran:
                stage.remove_stage(state, sandbox_id)
            count = stage.record_changes(state, sandbox_id) if ran else 0

    in_background(reactor, work, lambda: then(count))
