"""Shows refusals and waiting calls while the command runs: between its lines, and never over its screen."""

import contextlib
import time

from fumehood.api.handle import Handle
from fumehood.cli.output import denial_lines
from fumehood.cli.streams.sinks import Sink
from fumehood.model import Denial

BURST = 10  # denials that are shown at once
REFILL_SECONDS = 5  # for each further one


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
            held, self.held = self.held, []
            with contextlib.suppress(OSError):
                self.sink.interject([line for denial in held for line in denial_lines(denial)])
                self.shown += held


def announce_questions(handle: Handle) -> None:
    """On standard error, for a command that does not have the user's terminal."""
    policy = handle.policy
    has_tools = any(service.kind.name == "mcp" for service in policy.services.values())  # a changed one asks
    has_ask = policy.network.unlisted == "ask" or any(rule.effect == "ask" for rule in policy.rules)
    if has_ask or has_tools or policy.deciders:
        from fumehood.cli.approvals import announce

        announce(handle.id)
