"""The result of a sandbox's last command, which waits for the seal so that it can say if anything failed."""

from collections.abc import Sequence

from msgspec.structs import replace

from fumehood.errors import FumehoodError
from fumehood.model import Result, plain
from fumehood.supervisor import messages
from fumehood.supervisor.channel import Channel


class LastResults:
    def __init__(self) -> None:
        self.waiting: list[tuple[Channel, Result]] = []

    def send(self, warnings: Sequence[str], error: FumehoodError | None) -> FumehoodError | None:
        """Returns the error if nobody was there to be told."""
        told, self.waiting = self.waiting, []
        for caller, result in told:
            more = [warning for warning in map(plain, warnings) if warning not in result.warnings]
            caller.send(messages.Finished(replace(result, warnings=result.warnings + more).with_error(error)))
        return None if told else error
