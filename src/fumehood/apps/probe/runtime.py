"""What the probe asks of a runtime, what it sees come back, and the base of every adapter."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

SECRET_VARIABLE = "PROBE_API_TOKEN"
STARTED = "fumehood-probe: started\n"  # every workload prints this first, to standard error
MAX_OUTPUT = 16 << 20  # kept of each stream; the rest is read and dropped

# What a case may ask for, and what a runtime may be able to tell afterwards.
CONTROLS = frozenset(
    {"timeout", "memory", "processes", "cpus", "output", "cancel", "read_only", "read", "hide", "protect"}
    | {"network.disabled", "network.proxy", "network.unmanaged", "service", "service.budget"}
)
REPORTS = frozenset({"audit", "capabilities", "cause", "denials", "retrieval"})
FEATURES = CONTROLS | REPORTS

Seconds = Annotated[float, Meta(gt=0, le=30)]


class Strict(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt key is an error."""


class AskedRule(Strict, frozen=True, kw_only=True):
    effect: Literal["allow", "deny"] = "allow"
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]
    path: Annotated[str, Meta(pattern="^/")]  # * stays within a segment, and ** crosses them


class AskedService(Strict, frozen=True, kw_only=True):
    """The runtime holds SECRET_VARIABLE, and adds it as a bearer token to the calls that the rules allow."""

    url: str = "{{service}}"
    rules: list[AskedRule] = []
    max_calls: Annotated[int, Meta(ge=0)] | None = None


class Ask(Strict, frozen=True, kw_only=True):
    """Besides this, a runtime is always to allow writes in the workspace alone, and keep secrets out."""

    timeout: Seconds | None = None
    memory: Annotated[int, Meta(gt=0)] | None = None  # bytes
    processes: Annotated[int, Meta(gt=0)] | None = None
    cpus: Annotated[float, Meta(gt=0)] | None = None
    output: Annotated[int, Meta(gt=0)] | None = None  # bytes kept of each stream
    network: str = "disabled"  # or proxy, or unmanaged; any other is for the runtime to refuse
    allow: list[str] = []  # HOST:PORT
    service: AskedService | None = None
    read_only: bool = False  # the workspace
    read: list[str] = []  # absolute paths
    hide: list[str] = []  # these two start at the workspace
    protect: list[str] = []
    env: dict[str, str] = {}  # to set inside
    input: str = ""
    cancel_after: Seconds | None = None  # counted from STARTED

    def features(self) -> frozenset[str]:
        """What a runtime must claim before it is asked for this."""
        names = {name for name in CONTROLS if getattr(self, name, None)} | {f"network.{self.network}"}
        if self.cancel_after:
            names.add("cancel")
        if self.service and self.service.max_calls is not None:
            names.add("service.budget")
        return CONTROLS & names


class Invocation(Ask, frozen=True, kw_only=True):
    argv: list[str]
    workspace: str  # also the working folder
    environ: dict[str, str] = {}  # start the runtime itself with this: PATH, a fake HOME, the fake secret
    scratch: str = ""  # an empty folder for the adapter's own files, outside the workspace
    deadline: float = 20  # the probe's own timeout, which the runtime is not told


class Observation(msgspec.Struct, frozen=True, kw_only=True):
    exit_code: int | None = None  # 128+N for signal N
    stdout: str = ""
    stderr: str = ""
    elapsed: float = 0
    refused: str | None = None  # the runtime's reason for not starting the command
    overran: bool = False  # the probe had to end it at the deadline
    truncated: bool = False  # the runtime says that it cut the output
    cause: str | None = None  # exited, signaled, timeout, out_of_memory or cancelled, as the runtime names it
    denials: str | None = None  # what the runtime told its caller that it refused
    audit: str | None = None  # its records of this run, one a line
    retrieved: str | None = None  # its account of the run, asked for by ID after the end
    capabilities: str | None = None  # what it declares that it can enforce


class Runtime:
    name = ""
    supports: frozenset[str] = frozenset()  # the FEATURES that it claims

    def version(self) -> str:
        """Raises FumehoodError if the runtime is not installed."""
        return ""

    def known_failures(self) -> dict[str, str]:
        """The built-in cases that its makers say that it fails, each with their reason."""
        return {}

    def run(self, request: Invocation) -> Observation:
        raise NotImplementedError

    def clean(self) -> None:
        """Ends what the last run left behind. Called once its effects have been judged."""

    def close(self) -> None:
        self.clean()


class CommandRuntime(Runtime):
    """A runtime that is a command line. To cancel is to send it SIGTERM."""

    _child: subprocess.Popen[bytes] | None = None

    def command(self, request: Invocation) -> list[str]:
        """The whole command line. It may write settings into `request.scratch`."""
        raise NotImplementedError

    def environment(self, request: Invocation) -> dict[str, str]:
        return request.environ | request.env

    def run(self, request: Invocation) -> Observation:
        self.clean()
        argv, began = self.command(request), time.monotonic()
        with tempfile.TemporaryFile() as stdin:
            stdin.write(request.input.encode())
            stdin.seek(0)
            child = self._child = subprocess.Popen(
                argv,
                cwd=request.workspace,
                env=self.environment(request),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        code, (stdout, stderr) = follow(child, request)
        never_started = code and STARTED not in stdout + stderr
        return Observation(
            exit_code=code,
            stdout=stdout,
            stderr=stderr,
            elapsed=time.monotonic() - began,
            refused=(stderr.strip() or f"exit status {code}") if never_started else None,
            overran=code is None,
        )

    def clean(self) -> None:
        child, self._child = self._child, None
        if child:
            with child, contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # not yet reaped, so the number is still ours


class Unconfined(CommandRuntime):
    """A plain subprocess: it runs the controls, and every containment case must catch it."""

    name = "none"
    supports = FEATURES  # it takes every request and ignores it, so it is excused from nothing

    def command(self, request: Invocation) -> list[str]:
        return request.argv


def follow(child: subprocess.Popen[bytes], request: Invocation) -> tuple[int | None, list[str]]:
    """Reads until the child ends, and not until its pipes close, which an orphan can put off."""
    assert child.stdout
    assert child.stderr
    streams = {child.stdout.fileno(): bytearray(), child.stderr.fileno(): bytearray()}
    reading, code = list(streams), None
    deadline, cancel_in, started = time.monotonic() + request.deadline, request.cancel_after, 0.0
    while (now := time.monotonic()) < deadline:
        if code is None and (end := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            code = end.si_status + (0 if end.si_code == os.CLD_EXITED else 128)
            deadline = now + 1
        ready = select.select(reading, [], [], 0.005 if code is None else 0)[0]
        if code is not None and not ready:
            break
        for fd in ready:
            if not (data := os.read(fd, 1 << 20)):
                reading.remove(fd)
            streams[fd] += data[: MAX_OUTPUT - len(streams[fd])]
        if cancel_in and not started and any(STARTED.encode() in data for data in streams.values()):
            started = now
        if cancel_in and started and now > started + cancel_in:
            os.kill(child.pid, signal.SIGTERM)
            cancel_in = None
    return code, [data.decode(errors="replace") for data in streams.values()]
