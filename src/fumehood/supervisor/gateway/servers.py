"""Runs local MCP servers in their own sandboxes, for a broker. What they print is opaque here."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

from fumehood.errors import SetupError
from fumehood.ipc import messages
from fumehood.ipc.gateway import control
from fumehood.ipc.plan import Plan
from fumehood.model import new_id
from fumehood.policy import Policy
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.execution import Execution
from fumehood.supervisor.lifecycle import Lifecycle

MAX_PROCESSES = 256


class Runner(Protocol):
    """The running sandbox of a local server."""

    id: str
    plan: Plan
    lifecycle: Lifecycle

    def execute(self, request: messages.Execute, caller: Channel, fds: list[int]) -> Execution: ...


class ServerSandbox(NamedTuple):
    runner: Runner
    argv: list[bytes]


class LocalServers:
    channel: Channel  # to the broker, once there is one

    def __init__(self, policy: Policy, sandboxes: dict[str, ServerSandbox]) -> None:
        self.policy, self.sandboxes = policy, sandboxes
        self.numbers = itertools.count(1)
        self.running: dict[int, tuple[Execution, Listener]] = {}

    def attach(self, channel: Channel) -> None:
        self.channel, channel.on_drain = channel, self.resume

    def start(self, service: str, secret: bytes) -> tuple[int, int]:
        """Gives the process's number, and its standard input."""
        if len(self.running) >= MAX_PROCESSES:
            raise SetupError(f"{MAX_PROCESSES} local servers are running already", "close some sessions")
        (runner, argv), local = self.sandboxes[service], self.policy.services[service].local_server
        env = {local.secret_env.encode(): secret} if local and local.secret_env and secret else {}
        cwd, number = os.fsencode(runner.plan.start), next(self.numbers)
        request = messages.Execute(
            sandbox=runner.id, id=new_id("ex"), argv=argv, env=env, cwd=cwd, timeout=None, capture=False
        )
        listener = Listener(self.channel, number, lambda: self.running.pop(number, None))
        theirs, ours = os.pipe()
        try:
            self.running[number] = runner.execute(request, cast(Channel, listener), [theirs]), listener
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
            env.clear()
        return number, ours

    def stop(self, number: int) -> None:
        if number in self.running:
            self.running[number][0].cancel()

    def resume(self) -> None:
        for _, listener in list(self.running.values()):
            if listener.on_drain:
                listener.on_drain()

    def close(self) -> None:
        while self.sandboxes:
            self.sandboxes.popitem()[1].runner.lifecycle.end("closed")


class Listener:
    """Stands where a command's caller would."""

    on_drain: Callable[[], object] | None = None
    on_close = None

    def __init__(self, channel: Channel, number: int, on_exit: Callable[[], object]) -> None:
        self.channel, self.number, self.on_exit = channel, number, on_exit
        self.backlog = channel.backlog  # so the server waits while the broker is behind

    def send(self, message: messages.Message, fds: Sequence[int] = ()) -> None:
        if isinstance(message, messages.Output):
            return self.tell(control.ServerOutput(self.number, message.stream, message.data))
        how = "was lost with its sandbox"
        if isinstance(message, messages.Finished):
            status, code = message.result.status.replace("_", " "), message.result.exit_code
            how = f"exited with code {code}" if status == "exited" else f"ended ({status}, code {code})"
        self.on_exit()
        self.tell(control.ServerExit(self.number, how))

    def tell(self, order: control.Message) -> None:
        self.channel.send_bytes(control.encode((0, order)))
