"""A sandbox on another node."""

import contextlib
import logging
import os
import threading
from typing import TYPE_CHECKING, Any, NoReturn, Unpack

import msgspec

from fumehood.api.options import RunOptions, takes_run_options
from fumehood.api.parameters import Command, Path, as_bytes, as_policy, check_span, encode
from fumehood.errors import SetupError, UnsupportedError
from fumehood.evidence.state import cause, create, log_path, remove, state_folder
from fumehood.fleet import wire
from fumehood.model import Event, Result
from fumehood.policy import Policy
from fumehood.pool.batch import as_arguments

if TYPE_CHECKING:
    from fumehood.fleet.cluster import Node


class RemoteSandbox:
    """Has the members of `Sandbox`, less `start` and most file methods. Its log comes here when it closes."""

    id: str
    workspace: str

    def __init__(self, node: "Node") -> None:
        self.node = node.id
        """The ID of its Ray node."""
        self._node = node
        self._ticket = os.urandom(8).hex()
        self._state = state_folder()
        self._closing = threading.Lock()
        self._closed = False
        self.audit_log: str | None = None  # its path here, once the sandbox has closed
        self._warnings: list[list[str]] = []  # of each result so far, which `close` may add to
        self.id, self.workspace = self._ask("open", tuple[str, str])

    @takes_run_options
    def run(self, command: Command, **options: Unpack[RunOptions]) -> Result:
        """Runs a command to its end. `audit_log` is where the log will be once the sandbox has closed.

        If the log then turns out too large to bring, the result gains a warning.
        """
        result = self.execute(as_arguments({"command": command, **options}), last=False)
        return msgspec.structs.replace(result, audit_log=result.audit_log and log_path(self._state, self.id))

    def start(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "a fleet does not stream a command", 'start it in the background: box.run("server >log 2>&1 &")'
        )

    def read_file(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        check_span(offset, size)
        content: bytes = self._ask("read_file", bytes, encode(path, "a path"), offset, size)
        return content

    def write_file(self, path: Path, content: str | bytes, *, mode: int | None = None) -> None:
        self._ask("write_file", None, encode(path, "a path"), as_bytes(content, "a file's content"), mode)

    def upload(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "a fleet only reads and writes files", "use read_file, write_file or a command"
        )

    download = list_files = stat = exists = make_folder = rename = remove = chmod = upload

    def attest(self) -> dict[str, Any]:
        return dict(self._ask("attest", dict[str, Any]))

    def events(self) -> list[Event]:
        from fumehood.api.logs import Logs

        return Logs(self._state).events(self.id) if self.audit_log else list(self._ask("events", list[Event]))

    def update_rules(self, policy: Policy | Path) -> None:
        self._ask("update_rules", None, msgspec.msgpack.encode(as_policy(policy)))

    def close(self) -> None:
        """Ends the sandbox. Returns when every process is gone and the sealed log is here."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            log = self._ask("close", wire.SealedLog)
            if log.warning:
                warning = f"on {self._node.name}, {log.warning}"
                logging.getLogger("fumehood").warning(warning)
                for warnings in self._warnings:
                    warnings.append(warning)
            if log.content is not None:
                self.audit_log = store_log(log_path(self._state, self.id), log.content)

    def _ask(self, verb: str, kind: Any, *arguments: object) -> Any:
        return self._node.ask(verb, kind, self._ticket, *arguments)

    def execute(self, arguments: dict[str, Any], last: bool, stop: threading.Event | None = None) -> Result:
        """`run`, for arguments that are checked already. It stops waiting once `stop` is set."""
        pending = self._node.send("run", self._ticket, arguments, last)
        result: Result = self._node.receive(pending, Result, lambda: bool(stop and stop.is_set()))
        self._warnings.append(result.warnings)
        return result


def store_log(path: str, content: bytes) -> str:
    """Puts a node's log among this machine's, whole or not at all. It never replaces one."""
    partial = f"{path}.part"
    try:
        try:
            with open(create(partial, os.O_TRUNC), "wb") as file:
                file.write(content)
            with contextlib.suppress(FileExistsError):  # the node shares this state folder
                os.link(partial, path)
        finally:
            remove(partial)
    except OSError as error:
        raise SetupError(f"cannot keep the audit log at {path}: {cause(error)}", "free some space") from None
    return path
