"""Runs a local MCP server's command in its own sandbox, for the gateway of the sandbox that uses it."""

import os
from collections.abc import Callable, Sequence
from typing import Protocol, cast

from fumehood.ipc import messages
from fumehood.ipc.plan import Plan
from fumehood.model import new_id
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.execution import Execution


class Runner(Protocol):
    """The running sandbox of a local server."""

    id: str
    plan: Plan

    def execute(self, request: messages.Execute, caller: Channel, fds: list[int]) -> Execution: ...
    def end(self, reason: str) -> None: ...


class ServerBox:
    def __init__(self, box: Runner, argv: list[bytes]) -> None:
        self.box, self.argv, self.sandbox = box, argv, box.id

    def start(
        self, env: dict[bytes, bytes], on_output: Callable[[int, bytes], None], on_exit: Callable[[str], None]
    ) -> tuple[int, Callable[[], None]]:
        box = self.box
        cwd = os.fsencode(box.plan.workspace)
        request = messages.Execute(
            sandbox=box.id, id=new_id("ex"), argv=self.argv, env=env, cwd=cwd, timeout=None, capture=False
        )
        theirs, ours = os.pipe()
        try:
            execution = box.execute(request, cast(Channel, Listener(on_output, on_exit)), [theirs])
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return ours, execution.cancel

    def close(self) -> None:
        self.box.end("closed")


class Listener:
    """Stands where a command's caller would."""

    backlog = ()
    on_drain = on_close = None

    def __init__(self, on_output: Callable[[int, bytes], None], on_exit: Callable[[str], None]) -> None:
        self.on_output, self.on_exit = on_output, on_exit

    def send(self, message: messages.Message, fds: Sequence[int] = ()) -> None:
        if isinstance(message, messages.Output):
            self.on_output(message.stream, message.data)
        elif isinstance(message, messages.Finished):
            status, code = message.result.status.replace("_", " "), message.result.exit_code
            self.on_exit(
                f"exited with code {code}" if status == "exited" else f"ended ({status}, code {code})"
            )
        else:
            self.on_exit("was lost with its sandbox")
