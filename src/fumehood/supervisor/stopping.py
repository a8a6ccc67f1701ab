"""`fumehood stop`: every process is asked to end, and those that have not in time are killed."""

import signal
import time
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.ipc import messages
from fumehood.ipc.wire import EVERY_COMMAND
from fumehood.model import format_duration
from fumehood.supervisor.callers import Caller
from fumehood.supervisor.sandbox import RunningSandbox

LOOK_SECONDS = 0.01


def stop(sandbox: RunningSandbox, request: messages.Stop, caller: Caller) -> None:
    """Answers once the log is sealed. A second request may bring the deadline forward."""
    lifecycle, isolation = sandbox.lifecycle, sandbox.isolation
    deadline = time.monotonic() + request.grace

    def answer() -> None:
        error = lifecycle.sealed.value
        caller.send(messages.Failure.of(error) if error else messages.Done())

    def look() -> None:
        if lifecycle.reason:
            return
        if not sandbox.executions and isolation.is_idle():
            lifecycle.end("closed")
        elif time.monotonic() >= deadline:
            waited = format_duration(request.grace)
            lifecycle.warnings += [f"killed what had not ended {waited} after SIGTERM"] * bool(request.grace)
            lifecycle.end("closed")
        else:
            sandbox.reactor.later(LOOK_SECONDS, look)

    lifecycle.sealed.then(answer)
    if not lifecycle.reason and not sandbox.is_stopping:
        with suppress(SetupError):  # a full log must not keep a sandbox running
            sandbox.journal.append("sandbox.stop", by=sandbox.journal.scrubbed_peer(caller.peer))
        sandbox.is_stopping = True
        isolation.signal(EVERY_COMMAND, signal.SIGTERM.value)
        for execution in sandbox.executions.values():
            if execution.request.window:  # an interactive shell ignores SIGTERM
                isolation.signal(execution.serial, signal.SIGHUP.value)
        isolation.signal(EVERY_COMMAND, signal.SIGCONT.value)
    look()
