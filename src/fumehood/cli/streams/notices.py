"""Shows refusals and waiting calls while the command runs: between its lines, and never over its screen."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from fumehood.cli.streams.sinks import Sink

TYPE_CHECKING = False
if TYPE_CHECKING:  # `fumehood exec` has no time to load these
    from fumehood.api.handle import Handle
    from fumehood.api.quick_exec import QuickExec
    from fumehood.model import Denial

BURST = 10  # denials that are shown at once
REFILL_SECONDS = 5  # for each further one
LOOK_SECONDS = 0.1  # between looks for a call that waits


class Notices:
    def __init__(self, sink: Sink, shown: list[Denial]) -> None:
        """Denials that this does not add to `shown` are printed when the run ends."""
        self.sink, self.shown = sink, shown
        self.held: list[Denial] = []
        self.allowance, self.counted_at = float(BURST), time.monotonic()

    def add(self, denial: Denial) -> None:
        now = time.monotonic()
        self.allowance = min(self.allowance + (now - self.counted_at) / REFILL_SECONDS, BURST)
        self.counted_at = now
        if self.allowance >= 1 and len(self.held) < BURST:
            self.allowance -= 1
            self.held.append(denial)

    def show(self) -> None:
        if self.held and self.sink.can_interject():
            from fumehood.cli.output import denial_lines

            held, self.held = self.held, []
            with contextlib.suppress(OSError):
                self.sink.interject([line for denial in held for line in denial_lines(denial)])
                self.shown += held


def announce_questions(handle: Handle | QuickExec) -> None:
    """On standard error, for a command that does not have the user's terminal."""

    def watch(state: str, owner: str) -> None:
        wait_for_question(state, owner)
        from fumehood.cli.approvals import announce

        announce(state, owner)

    threading.Thread(target=watch, args=(handle.state, handle.id), daemon=True).start()


def wait_for_question(state: str, owner: str) -> None:
    """Whatever the policy, as a running sandbox can get other rules. Nothing loads until a call waits."""
    while True:
        with contextlib.suppress(OSError):
            if any(name.endswith(owner) for name in os.listdir(f"{state}/approvals")):
                return
        time.sleep(LOOK_SECONDS)
