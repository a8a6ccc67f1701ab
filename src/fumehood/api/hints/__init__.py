"""Says which of the things that Fumehood withheld a command seems to have needed.

This runs in the caller, after a failure or a sign of a different result. The evidence is the command's
arguments and output, which the workload chooses. So hints are warnings, for the user alone: they reach no
log, status file or model.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from fumehood.api.hints.signs import has_signs
from fumehood.ipc.messages import Execute
from fumehood.ipc.plan import Plan
from fumehood.model import Result
from fumehood.policy import Policy

MAX_END = 16 << 10  # bytes that are read of each end of each stream


class Excerpt:
    """The start and the end of a command's output, which is where a failure is told."""

    def __init__(self) -> None:
        self._heads, self._tails = {1: b"", 2: b""}, {1: b"", 2: b""}

    def add(self, stream: int, data: bytes) -> None:
        if room := MAX_END - len(self._heads[stream]):
            self._heads[stream] += data[:room]
        # One byte more than is read, which shows that there is a gap.
        self._tails[stream] = (self._tails[stream] + data[max(room, len(data) - MAX_END - 1) :])[
            -MAX_END - 1 :
        ]

    def add_file(self, stream: int, fd: int, start: int) -> None:
        """Output that went straight to a file, which had `start` bytes before."""
        with suppress(OSError), open(f"/proc/self/fd/{fd}", "rb") as file:
            self.add(stream, os.pread(file.fileno(), MAX_END, start))
            rest = max(os.fstat(fd).st_size - MAX_END - 1, start + MAX_END)
            self.add(stream, os.pread(file.fileno(), MAX_END + 1, rest))

    def of(self, stream: int) -> bytes:
        """Whole lines, as part of a path may be another path."""
        head, tail = self._heads[stream], self._tails[stream]
        if len(tail) <= MAX_END:
            return head + tail
        return head[: head.rfind(b"\n") + 1] + tail.partition(b"\n")[2]


class Hints:
    """For one sandbox. If `blind`, they say nothing of the host, and so suit a client that is not trusted."""

    def __init__(
        self, plan: Plan, policy: Policy, state: str, environ: Mapping[str, str], *, blind: bool = False
    ) -> None:
        self.plan, self.policy, self.state, self.environ, self.blind = plan, policy, state, environ, blind
        self.told: set[str] = set()  # a command that succeeds is not told of a difference again

    def add_to(self, result: Result, request: Execute, output: Excerpt) -> None:
        if result.status not in ("exited", "signaled"):
            return
        if result.exit_code or has_signs(
            request.argv, output.of(1) + output.of(2), self.environ, self.plan.env
        ):
            with suppress(Exception):  # whatever goes wrong in looking, only a hint is lost
                from fumehood.api.hints.search import search

                result.warnings.extend(search(self, result, request, output))
