"""Stands where the caller of a started sandbox's command would, and keeps its output for `fumehood logs`."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from fumehood.errors import SetupError
from fumehood.evidence.output import OutputWriter, remove_output
from fumehood.evidence.state import FREE_SPACE, cause
from fumehood.ipc import messages
from fumehood.supervisor.callers import Caller
from fumehood.supervisor.sandbox import RunningSandbox


class Recorder:
    """The real caller, while it is there, gets all but the output after the first piece."""

    on_drain = on_close = None
    backlog = ()  # the command never waits

    def __init__(self, sandbox: RunningSandbox, caller: Caller) -> None:
        self.lifecycle, self.journal = sandbox.lifecycle, sandbox.journal
        self.caller, self.peer = caller, caller.peer
        self.has_output = self.has_failed = False
        try:
            most = int(sandbox.limits["output"].value or 0)
            self.writer = OutputWriter(self.journal.state, sandbox.id, most)
        except OSError as error:
            raise SetupError(f"cannot keep the command's output: {cause(error)}", FREE_SPACE) from None
        self.lifecycle.sealed.then(self.close)

    def send(self, message: msgspec.Struct, fds: Sequence[int] = ()) -> None:
        if isinstance(message, messages.Output):
            self.record(message.data)
            if self.has_output:
                return
            self.has_output = True  # it may say why the command could not be started
        self.caller.send(message, fds)

    def record(self, data: bytes) -> None:
        try:
            self.writer.write(data)
        except OSError as error:
            if not self.has_failed:
                words = f"some of the command's output was not kept: {cause(error)}; remedy: {FREE_SPACE}"
                self.lifecycle.warnings.append(words)
            self.has_failed = True

    def close(self) -> None:
        with suppress(OSError):
            self.writer.close()
            if not self.journal.is_kept:
                remove_output(self.journal.state, self.lifecycle.id)
