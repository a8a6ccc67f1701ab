"""A fleet's one actor on a node. It holds a Pool there, so plans and secrets come from that machine."""

import asyncio
import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec

import fumehood
from fumehood.api.file_records import FileInfo
from fumehood.api.sandbox import Sandbox
from fumehood.api.starting import LaunchSpec
from fumehood.environment import layers
from fumehood.environment.snapshots import records
from fumehood.errors import FumehoodError, SetupError, UnsupportedError
from fumehood.evidence import keys
from fumehood.evidence.state import log_path, state_folder
from fumehood.fleet import trees, wire
from fumehood.fleet.cargo import layers_of
from fumehood.fleet.pipes import Work
from fumehood.model import Result
from fumehood.policy import Policy
from fumehood.pool import Pool

MAX_CALLS = 4096  # at once; each holds a thread, and there must be one to spare for closing


class NodeActor:
    def __init__(self) -> None:
        self.pool: Pool | None = None
        self.lent: dict[str, tuple[Sandbox, contextlib.ExitStack]] = {}
        self.pipes: dict[str, Work] = {}
        self.held = contextlib.ExitStack()
        self.threads = ThreadPoolExecutor(MAX_CALLS)

    async def ask(self, request: bytes) -> bytes:
        verb, arguments = msgspec.msgpack.decode(request)
        try:
            loop = asyncio.get_running_loop()
            return wire.pack(await loop.run_in_executor(self.threads, VERBS[verb], self, *arguments))
        except FumehoodError as error:
            return wire.pack(None, error)

    def greet(self, version: str) -> None:
        if version != fumehood.__version__:  # another release might pass over a key that it does not know
            raise UnsupportedError(
                f"it has Fumehood {fumehood.__version__}, not {version}", "install the same"
            )

    def missing(self, ids: list[str]) -> list[str]:
        from fumehood.environment import shipping

        absent = shipping.missing(state := state_folder(), ids)
        if shipping.prune(state):
            layers.collect(state)
        return absent

    def receive_layer(self, pipe: str, layer_id: str) -> None:
        from fumehood.environment import shipping

        def work(sock: socket.socket) -> None:
            with sock.makefile("rb") as source:
                shipping.receive(state_folder(), layer_id, source)

        self.pipes[pipe] = Work(work)

    def join(self, version: str, settings: bytes) -> str:
        """Starts the pool, which proves that this node can enforce the policy. Gives its public key."""
        self.greet(version)
        given, state = msgspec.msgpack.decode(settings, type=wire.PoolSettings), state_folder()
        if ids := layers_of(given.base, given.snapshot):
            self.held.callback(os.close, layers.lease(state, ids))
        snapshot = given.snapshot.id if given.snapshot else None
        if given.snapshot and not any(record.id == snapshot for record in records.listed(state)):
            records.save(state, given.snapshot)
        spec = LaunchSpec(given.policy, given.workspace, given.labels, base=given.base, snapshot=snapshot)
        self.pool = Pool.from_spec(spec, given.size)
        return keys.to_pem(keys.public_key(state))

    def leave(self) -> None:
        with self.held:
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

    def use_files(self, ticket: str, method: str, paths: list[bytes], options: dict[str, Any]) -> object:
        found = FILE_METHODS[method](self.box(ticket), *map(os.fsdecode, paths), **options)
        if isinstance(found, FileInfo):
            return wire.packed_info(found)
        return list(map(wire.packed_info, found)) if isinstance(found, list) else found

    def upload(self, pipe: str, ticket: str, target: bytes) -> None:
        self.pipes[pipe] = Work(partial(trees.write, self.box(ticket).handle, os.fsdecode(target)))

    def download(self, pipe: str, ticket: str, source: bytes) -> None:
        self.pipes[pipe] = Work(partial(trees.read, self.box(ticket).handle, os.fsdecode(source)))

    def finish(self, pipe: str) -> object:
        return work.finish() if (work := self.pipes.pop(pipe, None)) else None

    def update_rules(self, ticket: str, policy: bytes) -> None:
        self.box(ticket).update_rules(msgspec.msgpack.decode(policy, type=Policy))


FILE_METHODS: dict[str, Any] = {
    name: getattr(Sandbox, name)
    for name in ("list_files", "stat", "exists", "make_folder", "rename", "remove", "chmod")
}
VERBS: dict[str, Any] = {
    "greet": NodeActor.greet,
    "missing": NodeActor.missing,
    "receive_layer": NodeActor.receive_layer,
    "use_files": NodeActor.use_files,
    "upload": NodeActor.upload,
    "download": NodeActor.download,
    "push": lambda actor, pipe, piece: actor.pipes[pipe].push(piece),
    "pull": lambda actor, pipe: actor.pipes[pipe].pull(),
    "finish": NodeActor.finish,
    "plan": lambda actor, ticket: actor.box(ticket).handle.plan,
    "allow": lambda actor, ticket, hosts: actor.box(ticket).allow(*hosts),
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
