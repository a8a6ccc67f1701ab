"""A fleet's one actor on a node. It holds a Pool there, so plans and secrets come from that machine."""

import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

import fumehood
from fumehood.api.sandbox import Sandbox
from fumehood.errors import FumehoodError, SetupError, UnsupportedError
from fumehood.evidence import keys
from fumehood.evidence.state import log_path, state_folder
from fumehood.fleet import wire
from fumehood.model import Result
from fumehood.policy import Policy
from fumehood.pool import Pool

MAX_CALLS = 4096  # at once; each holds a thread, and there must be one to spare for closing


class NodeActor:
    def __init__(self) -> None:
        self.pool: Pool | None = None
        self.lent: dict[str, tuple[Sandbox, contextlib.ExitStack]] = {}
        self.threads = ThreadPoolExecutor(MAX_CALLS)

    async def ask(self, request: bytes) -> bytes:
        verb, arguments = msgspec.msgpack.decode(request)
        try:
            loop = asyncio.get_running_loop()
            return wire.pack(await loop.run_in_executor(self.threads, VERBS[verb], self, *arguments))
        except FumehoodError as error:
            return wire.pack(None, error)

    def join(self, version: str, settings: bytes) -> str:
        """Starts the pool, which proves that this node can enforce the policy. Gives its public key."""
        if version != fumehood.__version__:  # another release might pass over a key that it does not know
            raise UnsupportedError(
                f"it has Fumehood {fumehood.__version__}, not {version}", "install the same"
            )
        given = msgspec.msgpack.decode(settings, type=wire.PoolSettings)
        self.pool = Pool(given.policy, given.workspace, size=given.size, labels=given.labels)
        return keys.to_pem(keys.public_key(state_folder()))

    def leave(self) -> None:
        if self.pool:
            self.pool.close()

    def open(self, ticket: str) -> tuple[str, str]:
        assert self.pool
        stack = contextlib.ExitStack()
        box = stack.enter_context(self.pool.sandbox())
        self.lent[ticket] = box, stack
        return box.id, box.workspace

    def close(self, ticket: str) -> wire.SealedLog:
        if not (entry := self.lent.pop(ticket, None)):
            return wire.SealedLog()
        box, stack = entry
        stack.close()
        path = log_path(state_folder(), box.id)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size <= wire.MAX_LOG:
                return wire.SealedLog(file.read())
            return wire.SealedLog(
                None, f"the audit log is over {wire.MAX_LOG >> 20} MiB, so it stays at {path}"
            )
        return wire.SealedLog()

    def box(self, ticket: str) -> Sandbox:
        if not (entry := self.lent.get(ticket)):
            raise SetupError("the sandbox is closed", "start a new sandbox")
        return entry[0]

    def run(self, ticket: str, arguments: dict[str, Any], last: bool) -> Result:
        return self.box(ticket).start(**arguments, last=last).wait()

    def read_file(self, ticket: str, path: str, offset: int, size: int | None) -> bytes:
        return self.box(ticket).read_file(path, offset=offset, size=size)

    def update_rules(self, ticket: str, policy: bytes) -> None:
        self.box(ticket).update_rules(msgspec.msgpack.decode(policy, type=Policy))


VERBS: dict[str, Any] = {
    "join": NodeActor.join,
    "leave": NodeActor.leave,
    "open": NodeActor.open,
    "close": NodeActor.close,
    "run": NodeActor.run,
    "update_rules": NodeActor.update_rules,
    "read_file": NodeActor.read_file,
    "write_file": lambda actor, ticket, path, data, mode: actor.box(ticket).write_file(path, data, mode=mode),
    "attest": lambda actor, ticket: actor.box(ticket).attest(),
    "events": lambda actor, ticket: actor.box(ticket).events(),
}
