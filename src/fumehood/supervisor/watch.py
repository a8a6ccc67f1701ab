"""Notes the file access that a sandbox refuses. An observer: mounts and Landlock do the refusing.

A process can change a path after it was read here, so records are inferred, and nothing rests on them.
"""

from collections.abc import Callable
from contextlib import suppress

from fumehood.ipc.plan import Plan
from fumehood.kernel import notify
from fumehood.model import Denial
from fumehood.planner.attempts import attempts
from fumehood.planner.refusals import Refusals

MAX_REMEMBERED = 4096  # at most 16 MiB of paths; beyond it the oldest may be reported again


class Watcher:
    """Answers the calls that `watch_filter` pauses. The caller owns the listener.

    `state` is Fumehood's state folder, which no remedy may offer to grant. `tell_workload` gets only the
    refusals that reveal nothing of the host.
    """

    def __init__(
        self,
        listener: int,
        plan: Plan,
        init_pid: int,
        report: Callable[[Denial], None],
        *,
        state: str | None = None,
        tell_workload: Callable[[Denial], None] = lambda _: None,
    ) -> None:
        self._listener = listener
        self._refusals = Refusals(plan, state)
        self._evident = Refusals(plan, state, blind=True)
        self._tell_workload = tell_workload
        self._init_pid = init_pid
        self._report = report
        self._reported: dict[tuple[str, str], None] = {}

    def on_readable(self) -> None:
        """Answer one call, if one waits. Never waits for the workload, and never raises."""
        with suppress(OSError, ValueError):  # the listener is closed
            call = notify.receive(self._listener)
            if call is None:
                return
            # Look while the call is paused, so that its record comes before the command's end.
            # Whatever goes wrong in looking, only a record is lost.
            with suppress(Exception):
                self._observe(call)
            notify.resume(self._listener, call)

    def forget(self) -> None:
        """Start afresh, for the next command."""
        self._reported.clear()

    def _observe(self, call: notify.Call) -> None:
        if call.pid == self._init_pid:
            return
        root = f"/proc/{call.pid}/root"
        for attempt in attempts(call):
            if (denial := self._refusals.infer(attempt, root)) is None:
                continue
            # Before repeats are dropped, as the first of them may be one that the workload was not told.
            if evident := self._evident.infer(attempt, root):
                self._tell_workload(evident)
            if (key := (denial.action, denial.resource)) in self._reported:
                continue
            if not notify.is_paused(self._listener, call):
                return
            if len(self._reported) >= MAX_REMEMBERED:
                del self._reported[next(iter(self._reported))]
            self._reported[key] = None
            self._report(denial)
