"""What follows the death of init, in order. Each step may wait on the loop, and then calls the next."""

import errno
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from fumehood.errors import FumehoodError, SetupError
from fumehood.ipc import messages
from fumehood.model import Result, plain
from fumehood.supervisor.channel import Channel

if TYPE_CHECKING:
    from fumehood.supervisor.box import Box


class Teardown:
    def __init__(self, box: "Box") -> None:
        self.box = box
        # The last command's result waits for the seal, so that it can say if anything failed.
        self.last_results: list[tuple[Channel, Result]] = []

    def begin(self) -> None:
        box = self.box
        if box.masks:
            box.masks.end()
        for execution in list(box.executions.values()):
            try:
                box.finish(execution)
            except Exception as error:  # the rest must go all the same
                box.executions.pop(execution.serial, None)
                execution.caller.send(messages.Failure("SetupError", f"the result was lost: {error!r}", ""))
        if channel := box.init or (box.startup and box.startup.ordered):
            channel.close()
        if box.timer:
            box.timer.cancel()
        if box.status:
            box.status.close()
        for fd in list(box.held):
            box.release(fd)
        if box.project:
            box.project.finish(box.masks.suspects if box.masks else {}, not box.startup, self.drain)
        else:
            self.drain([])

    def drain(self, warnings: list[str]) -> None:
        box = self.box
        if not hasattr(box, "egress"):
            self.report(warnings)
        elif not box.polls.defer(lambda: self.drain(warnings)):
            box.egress.drain(lambda: self.report(warnings + box.egress.warnings))

    def report(self, warnings: list[str]) -> None:
        box = self.box
        box.warnings += warnings + box.polls.end()
        for execution in list(box.unreported):
            box.report(execution, warnings)
        self.remove_cgroups(tries=200)

    def remove_cgroups(self, tries: int) -> None:
        box = self.box
        if box.enforcer and not box.enforcer.remove() and tries:
            box.reactor.later(0.01, lambda: self.remove_cgroups(tries - 1))
        elif box.staged:
            from fumehood.supervisor.staging import conclude

            conclude(box.reactor, box.request.state, box.id, not box.startup, lambda n: self.seal(staged=n))
        else:
            self.seal()

    def seal(self, late: Sequence[str] = (), **facts: Any) -> None:
        box = self.box
        if checkpoint := box.checkpoint:  # last, when nothing more will change in the workspace
            box.checkpoint = None
            return checkpoint.conclude(
                not box.startup, lambda count: self.seal(checkpoint.warnings, changed=count, **facts)
            )
        box.warnings += late
        error = box.failure or SetupError(
            f"sandbox {box.id} has ended: {box.reason.replace('_', ' ')}",
            remedy="check that the limits leave room for a process, or run `fumehood doctor`",
        )
        spent = box.egress.spent() if hasattr(box, "egress") else []
        try:
            box.journal.seal(box.reason, error if box.startup else None, box.warnings, budgets=spent, **facts)
        except FumehoodError as unsealed:
            box.unsealed = SetupError(f"the audit log has no seal: {unsealed}", unsealed.remedy)
        self.answer(late, error)

    def answer(self, late: Sequence[str], error: FumehoodError) -> None:
        box = self.box
        if box.journal.is_copying():
            box.reactor.later(0.005, lambda: self.answer(late, error))
            return
        box.unsealed = self.send_last_results(late, box.unsealed or box.journal.copy_error())
        box.ended = True
        if box.startup:
            box.startup.caller.send(messages.Failure.of(error))
        while box.questions:
            box.questions.popitem()[1](errno.ESRCH, [])
        for callback in box.on_end:
            callback()

    def send_last_results(self, warnings: Sequence[str], error: FumehoodError | None) -> FumehoodError | None:
        """Returns the error if nobody was there to be told."""
        told, self.last_results = self.last_results, []
        for caller, result in told:
            more = [warning for warning in map(plain, warnings) if warning not in result.warnings]
            caller.send(messages.Finished(replace(result, warnings=result.warnings + more).with_error(error)))
        return None if told else error
