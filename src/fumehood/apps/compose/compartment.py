"""One run of one compartment: a fresh sandbox, its command, and the thread that reads its output."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Mapping

from fumehood.api.parameters import Path
from fumehood.api.process import Process, Stream
from fumehood.api.sandbox import Sandbox
from fumehood.apps.compose.file import Compartment, variable
from fumehood.ipc import messages
from fumehood.ipc.plan import Plan
from fumehood.model import Result
from fumehood.policy import Policy

MAX_LINE = 16 * 1024  # of output; a longer one is shown in pieces


class CompartmentSandbox(Sandbox):
    _shows_tracked = False
    plan: Plan
    process: Process | None = None

    def _plan(self, policy: Policy, workspace: str | None, events: Path | None) -> messages.Proceed:
        proceed = super()._plan(policy, workspace, events)
        if proceed.plan:
            self.plan = proceed.plan
        return proceed

    def begin(
        self,
        compartment: Compartment,
        folder: str,
        pipes: Mapping[str, int],
        show: Callable[[Stream, bytes], None],
    ) -> "asyncio.Future[Result]":
        """Starts the command, with a pipe for each channel. When it ends, so does all that it started."""
        env = {variable(name): f"/dev/fd/{number}" for number, name in enumerate(pipes, 3)}
        env["COMPOSE_DIR"] = folder
        process = self.process = self._execute(
            compartment.command, None, b"", env, None, pipes=[*pipes.values()], capture=False, last=True
        )
        ended: concurrent.futures.Future[Result] = concurrent.futures.Future()
        ended.set_running_or_notify_cancel()

        def follow() -> None:
            try:
                show_lines(process, show)
                ended.set_result(process.wait())
            except Exception as error:
                ended.set_exception(error)

        threading.Thread(target=follow, daemon=True).start()  # it may be stuck on a reader that never reads
        return asyncio.wrap_future(ended)


def show_lines(process: Process, show: Callable[[Stream, bytes], None]) -> None:
    rest: dict[Stream, bytes] = {"stdout": b"", "stderr": b""}
    for stream, data in process.stream():
        *lines, rest[stream] = (rest[stream] + data).split(b"\n")
        if len(rest[stream]) > MAX_LINE:
            lines.append(rest[stream])
            rest[stream] = b""
        for line in lines:
            show(stream, line)
    for stream, line in rest.items():
        if line:
            show(stream, line)
