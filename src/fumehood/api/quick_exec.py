"""Runs one command in a joined sandbox, with none of the modules that take long to load.

It stands in for `Handle` and `Process` towards the command line's relay. msgspec, the plan and the policy
are loaded only when there is something to explain.
"""

from __future__ import annotations

import _thread
import marshal
import os
import select
import signal

from fumehood.api import finding
from fumehood.api.hints.excerpt import Excerpt
from fumehood.api.hints.signs import has_signs
from fumehood.errors import SetupError
from fumehood.ipc import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

    from fumehood.api.handle import Handle
    from fumehood.ipc.plan import Plan
    from fumehood.model import Result

STREAMS = {"stdout": 1, "stderr": 2, "terminal": wire.TERMINAL}


class QuickExec:
    def __init__(self, target: str) -> None:
        self.reader, self.facts = finding.join(target, is_marshalled=True)
        self.id: str = self.facts["id"]
        self.state: str = self.facts["state"]
        self.init_pid: int = self.facts["init"]
        self.has_run = False
        self.stdin: BinaryIO | None = None
        self.request: dict[str, Any] = {}
        self.outcome: dict[str, Any] = {}  # the fields of a `Result`
        self.excerpt = Excerpt()
        self.captured = {1: bytearray(), 2: bytearray()}
        self.early: list[tuple[Any, ...]] = []  # events from before the command was under way
        self.may_have_hints = False
        self.output: tuple[int, int] | None = None  # a file that the command writes, and its size before
        self.sending = _thread.allocate_lock()

    def attach(self) -> Handle:
        from fumehood.api.attaching import attach

        return attach(self.id, self.state)

    def plan_for_output(self, fd: int) -> Plan | None:
        path = os.readlink(b"/proc/self/fd/%d" % fd) + b"/"
        writable = (target for target, kind in self.facts["mounts"].items() if kind == "write")
        is_inside = any(path.startswith(target.rstrip(b"/") + b"/") for target in writable)
        return self.attach().plan if is_inside else None

    def execute(
        self, command: list[str], options: Any, *, stdin: int | None, output: int | None, **wiring: Any
    ) -> QuickExec:
        """As `Handle.execute` with `confirm`, for options that are known to be valid."""
        cwd = os.fsencode(options["cwd"] or "")
        if cwd.partition(b"/")[0] == b"~":
            cwd = self.facts["home"] + cwd[1:]
        self.output = None if output is None else (output, os.fstat(output).st_size)
        self.request = {
            "sandbox": self.id,
            "id": f"ex_{os.urandom(8).hex()}",
            "argv": list(map(os.fsencode, command)),
            "env": {os.fsencode(name): os.fsencode(value) for name, value in options["env"].items()},
            "cwd": os.path.join(self.facts["workspace"], cwd) if cwd else self.facts["workspace"],
            "timeout": options["timeout"],
            "has_output_file": output is not None,
            **wiring,
        }
        self.send("execute", self.request, [fd for fd in (stdin, output) if fd is not None])
        while not (self.has_run or self.outcome):
            self.early += filter(None, [self.read_event(None)])
        return self

    def send(self, tag: str, fields: dict[str, Any], fds: list[int]) -> None:
        with self.sending:
            try:  # noqa: SIM105
                wire.send(self.reader.sock, marshal.dumps((tag, fields)), fds)
            except OSError:
                pass  # the next read says why

    def control(self, verb: str, number: int) -> None:
        self.send(
            "control", {"sandbox": self.id, "id": self.request["id"], "verb": verb, "number": number}, []
        )

    def send_signal(self, number: int) -> None:
        self.control("signal", int(number))

    def close_stream(self, name: str) -> None:
        self.control("close", STREAMS[name])

    def resize(self, rows: int, columns: int) -> None:
        import termios

        if self.stdin:
            termios.tcsetwinsize(self.stdin, (rows, columns))

    def next_event(self, timeout: float | None) -> tuple[Any, ...] | None:
        """As `Process.next_event`."""
        return self.early.pop(0) if self.early else self.read_event(timeout)

    def read_event(self, timeout: float | None) -> tuple[Any, ...] | None:
        if self.outcome:
            return "finished", self.outcome["exit_code"]
        if (frame := self.receive(timeout)) is None:
            return None
        match marshal.loads(frame[0]):
            case "output", stream, data:
                self.excerpt.add(1 if self.request["window"] else stream, data)
                if not self.request["capture"]:
                    return "output", stream, data
                self.captured[stream] += data
            case "done", _:
                self.has_run = True
                self.stdin = open(frame[1][0], "wb", buffering=0) if frame[1] else None  # noqa: SIM115
            case "stopped", number:
                return "stopped", number
            case "finished", outcome:
                captured = {"stdout_bytes": bytes(self.captured[1]), "stderr_bytes": bytes(self.captured[2])}
                self.outcome = outcome | captured
                self.may_have_hints = self.is_worth_a_search()
                return self.read_event(0)
            case "denied", fields:
                from fumehood.model import Denial

                return "denied", Denial(**fields)
            case "failure", *fields:
                from fumehood.ipc.messages import Failure

                raise Failure(*fields).error()
        return None

    def receive(self, timeout: float | None) -> tuple[bytearray, list[int]] | None:
        try:
            while (frame := self.reader.pop()) is None:
                if timeout is not None and not select.select([self.reader.sock], [], [], timeout)[0]:
                    return None
                self.reader.fill()
        except (EOFError, OSError):
            raise SetupError(f"sandbox {self.id} has ended", "start a new sandbox") from None
        return frame

    # Once the command has ended

    def is_worth_a_search(self) -> bool:
        request, facts, excerpt, code = self.request, self.facts, self.excerpt, self.outcome["exit_code"]
        if self.output and code:
            excerpt.add_file(1, *self.output)
        printed, inside = excerpt.of(1) + b"\n" + excerpt.of(2), {*facts["variables"], *request["env"]}
        if has_signs(request["argv"], printed, os.environ, inside):
            return True
        if not code:
            return False
        from fumehood.api.hints import failures

        return (
            bool(self.outcome["denials"])
            or failures.has_complaint(code, printed, os.environb.keys() - inside)
            or failures.may_name_withheld_path(
                request["argv"], request["cwd"], facts["home"], facts["mounts"]
            )
        )

    def is_remarkable(self) -> bool:
        """Whether there may be more to tell than the command's output and exit code."""
        outcome = self.outcome
        return (
            self.may_have_hints
            or outcome["status"] not in ("exited", "signaled")
            or outcome["signal"] == signal.SIGINT
            or any(outcome[name] for name in ("warnings", "denials", "denials_dropped", "error"))
            or any(limit["hit"] for limit in outcome["limits"].values())
        )

    def to_dict(self) -> dict[str, Any]:
        """As `Result.to_dict`."""
        return {
            name.removesuffix("_bytes"): value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in self.outcome.items()
        }

    def wait(self) -> Result:
        import contextlib

        import msgspec

        from fumehood.api.process import add_hints
        from fumehood.ipc.messages import Execute
        from fumehood.model import Result

        result = msgspec.convert(self.outcome, Result)
        if self.may_have_hints:
            with contextlib.suppress(SetupError):  # the sandbox has ended since
                add_hints(result, Execute(**self.request), self.attach().context, self.excerpt, None)
        return result
