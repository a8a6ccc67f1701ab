"""The Python way in: `run` for one command, `Sandbox` for many."""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec

from fumehood.api import client
from fumehood.api.hints import Hints
from fumehood.api.parameters import (
    MAX_READ,
    Command,
    Duration,
    Path,
    as_argv,
    as_bytes,
    as_environment,
    as_labels,
    as_policy,
    check_span,
    encode,
)
from fumehood.api.process import Process, feed
from fumehood.errors import (
    DescriptorError,
    FileError,
    FumehoodError,
    MissingFileError,
    PolicyError,
    SetupError,
)
from fumehood.evidence.state import state_folder
from fumehood.ipc import messages
from fumehood.ipc.plan import Plan
from fumehood.kernel.procfs import read_text
from fumehood.model import Event, Result, new_id
from fumehood.planner.planner import make_plan
from fumehood.policy import Policy
from fumehood.policy.services import Service
from fumehood.policy.units import parse_duration
from fumehood.workspace.applying.recovery import recover_workspace
from fumehood.workspace.project.orphans import finish_orphans
from fumehood.workspace.project.waiting import still_waiting

if TYPE_CHECKING:
    from fumehood.authority.responder import OnAsk

MAX_UNSIZED = 1 << 20  # read by default of a file that claims to be empty, as those in /proc do


class Sandbox:
    """A confined place to run commands. Its files and background processes last until it is closed."""

    _environ: Mapping[str, str] = os.environ
    _show_progress: Callable[[str, bool], object] | None = None  # of a slow checkpoint
    _is_abandoned = False  # so that nothing is waited for
    _any_has_run = False  # in this process: after that, the command line calls no failure a refusal
    _shows_tracked = True  # the rest of the repository, when the workspace is a subfolder
    _has_blind_hints = False

    def __init__(
        self,
        policy: Policy | Path | None = None,
        workspace: Path | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        events: Path | None = None,
        on_ask: "OnAsk | None" = None,
    ) -> None:
        self._link = client.link()
        try:
            self._launch(policy, workspace, labels, events, on_ask)
        except SetupError as error:
            if not self._link.has_ended(error):
                raise
            self._link = client.link()  # it was killed just before, and nothing has run
            self._launch(policy, workspace, labels, events, on_ask)

    def _launch(
        self,
        policy: Policy | Path | None,
        workspace: Path | None,
        labels: Mapping[str, str] | None,
        events: Path | None,
        on_ask: "OnAsk | None",
    ) -> None:
        self.id = new_id("sb")
        self._servers: dict[str, ServerSandbox] = {}
        self._has_checkpoint = False
        self._closing = threading.RLock()  # a signal handler may close too
        policy = as_policy(policy)
        folder = None if workspace is None else os.fsdecode(encode(workspace, "the workspace"))
        self._state_folder = state_folder()
        request = start_request(self.id, self._state_folder, policy, folder, labels or {}, self._environ)
        self._stop_answering: Callable[[], object] = lambda: None
        if on_ask is not None:
            from fumehood.authority.responder import Responder

            self._stop_answering = weakref.finalize(
                self, Responder(self._state_folder, self.id, on_ask).close
            )
        mirror = [open_events(events, policy, folder, self._state_folder)] if events is not None else []
        self._closer = weakref.finalize(self, close_quietly, self._link, self.id)
        try:
            with self._link.borrow() as connection:
                connection.send(request, mirror)
                proceed = self._plan(policy, folder, events)
                connection.send(proceed)
                self._kernel_state = connection.receive()[0].state.copy()
        except BaseException:
            self._stop_answering()
            self._closer()
            self._close_servers()
            self._conclude_checkpoint(ran=False)
            raise
        finally:
            for fd in mirror:
                os.close(fd)
        assert proceed.plan
        self.workspace = proceed.plan.path_for(self.id, proceed.plan.workspace)
        """Where commands start, as a path inside."""
        self._home = os.fsencode(proceed.plan.path_for(self.id, os.fsdecode(proceed.plan.env[b"HOME"])))
        self._notes = proceed.plan.notes
        self._hints = Hints(
            proceed.plan, policy, self._state_folder, self._environ, blind=self._has_blind_hints
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        self._is_abandoned = error is not None
        self.close()

    def close(self) -> None:
        """Returns when every process is gone and the log is sealed."""
        self._stop_answering()
        if self._link.owner != os.getpid():
            return
        with self._closing:  # a second thread waits for the first
            if not self._closer.alive:
                return
            try:
                self._link.ask(messages.Close(self.id, self._is_abandoned))
                self._closer.detach()
            except DescriptorError:
                raise  # a later close asks again
            except SetupError as error:
                self._closer.detach()
                if not self._link.has_ended(error):
                    raise
                self._conclude_checkpoint(ran=True)
            finally:
                self._close_servers()

    def run(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Result:
        """Runs a command to its end. A str goes to a shell; a list is argv."""
        return wait_or_cancel(self._execute(command, timeout, input, env, cwd))

    def start(
        self,
        command: Command,
        *,
        timeout: Duration | None = None,
        input: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        capture: bool = True,
        merge_stderr: bool = False,
        last: bool = False,
    ) -> Process:
        """Starts a command and returns at once.

        `stdin` opens `Process.stdin`. `terminal` is the rows and columns of a private terminal to run on.
        Without `capture`, output is only streamed: all of it, at the reader's pace. With `last`, the
        sandbox ends when this command does.
        """
        if input is not None and (stdin or terminal):
            raise PolicyError("input cannot go with stdin or terminal", remedy="write to Process.stdin")
        options: dict[str, Any] = {
            "window": terminal,
            "capture": capture,
            "merge_stderr": merge_stderr,
            "last": last,
        }
        if not stdin or terminal:
            return self._execute(command, timeout, input, env, cwd, confirm=True, **options)
        with client.opening("another command"):
            theirs, ours = os.pipe()
        writer = open(ours, "wb", buffering=0)  # noqa: SIM115
        try:
            process = self._execute(command, timeout, None, env, cwd, theirs, confirm=True, **options)
        except BaseException:
            writer.close()
            raise
        finally:
            os.close(theirs)
        process.stdin = writer
        return process

    def read_file(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        """Reads a file as a command would see it: from `offset` to its end, or at most `size` bytes.

        A relative path starts at the workspace, and `~/` at the sandbox's home.
        """
        check_span(offset, size)
        fd = self._open(path, writing=False)
        try:
            return read_span(fd, offset, size)
        except OSError as error:
            raise file_error(path, error.errno or errno.EIO) from None
        finally:
            os.close(fd)

    def write_file(self, path: Path, content: str | bytes) -> None:
        """Writes a file with a command's rights, and makes the folders on the way to it."""
        data = as_bytes(content, "a file's content")
        fd = self._open(path, writing=True)
        try:
            with open(fd, "wb") as file:
                file.write(data)
        except OSError as error:
            raise file_error(path, error.errno or errno.EIO) from None

    def attest(self) -> dict[str, Any]:
        """The state that was read back from the kernel before the first command."""
        return msgspec.msgpack.decode(self._kernel_state, type=dict[str, Any])

    def update_rules(self, policy: Policy | Path) -> None:
        """Replaces the rules and the allow-list in one step, and closes what they no longer allow.

        If the new policy is wrong, the old rules stay.
        """
        self._link.ask(messages.UpdateRules(self.id, as_policy(policy)))

    def events(self) -> list[Event]:
        """The audit log so far."""
        from fumehood.api.store import Store

        return list(Store(self._state_folder).events(self.id))

    def _plan(self, policy: Policy, workspace: str | None, events: Path | None) -> messages.Proceed:
        """Plans here, where the caller's PATH, environment and working folder are."""
        state = self._state_folder
        try:
            notes = finish_orphans(state)
            if workspace is not None:
                notes += recover_workspace(state, workspace)
            mirror = os.fspath(events) if events else None
            plan = make_plan(
                policy, workspace, state, mirror, self._environ, shows_tracked=self._shows_tracked
            )
            notes += still_waiting(state, plan.workspace) if plan.project.roots else ()
            plan = msgspec.structs.replace(plan, notes=(*notes, *plan.notes)) if notes else plan
            for shadow in plan.project.shadows:
                if shadow.added and not os.path.exists(shadow.path):  # git's `info`, for a mount to lie on
                    os.mkdir(shadow.path)
            if policy.filesystem.home:
                os.makedirs(os.path.join(state, "homes", policy.filesystem.home), 0o700, exist_ok=True)
            for name, service in policy.services.items():
                if service.command:
                    self._servers[name] = ServerSandbox(self, plan, name, service)
            if plan.staging:
                from fumehood.api.staging import prepare

                plan = prepare(plan, policy, state, self.id)
            if policy.wants_checkpoint:
                from fumehood.workspace.checkpoint import lifecycle

                self._has_checkpoint = lifecycle.prepare(plan, policy, state, self.id, Sandbox._show_progress)
            servers = {name: (server.id, server.argv) for name, server in self._servers.items()}
            return messages.Proceed(self.id, plan, None, umask(), servers, self._has_checkpoint)
        except FumehoodError as error:
            refusal = error
        except OSError as error:
            refusal = SetupError(f"cannot plan the sandbox: {error}", "check that path and its permissions")
            if error.errno in (errno.EMFILE, errno.ENFILE):
                refusal = DescriptorError.refusing("another sandbox")
        return messages.Proceed(self.id, None, messages.Failure.of(refusal), 0)

    def _conclude_checkpoint(self, ran: bool) -> None:
        """For a supervisor that was killed, or that never heard of the checkpoint as the launch failed."""
        if self._has_checkpoint:
            from fumehood.workspace.checkpoint.lifecycle import conclude

            conclude(self._state_folder, self.id, ran)

    def _close_servers(self) -> None:
        """The supervisor has ended them with this sandbox. This waits for their logs."""
        while self._servers:
            self._servers.popitem()[1].close()

    def _inside(self, path: Path) -> bytes:
        name = encode(path, "a path")
        if name.partition(b"/")[0] == b"~":
            name = self._home + name[1:]
        return os.path.join(os.fsencode(self.workspace), name)

    def _open(self, path: Path, writing: bool) -> int:
        answer, fds = self._link.ask(messages.OpenFile(self.id, self._inside(path), writing))
        if answer.errno:
            raise file_error(path, answer.errno)
        return fds[0]

    def _execute(
        self,
        command: Command,
        timeout: Duration | None,
        input: str | bytes | None,
        env: Mapping[str, str] | None,
        cwd: Path | None,
        stdin: int | None = None,
        pipes: Sequence[int] = (),
        output: int | None = None,
        **options: Any,
    ) -> Process:
        """`pipes` become descriptors 3 and up. They travel behind the input, so there must be one."""
        request = messages.Execute(
            sandbox=self.id,
            id=new_id("ex"),
            argv=as_argv(command),
            env=as_environment(env) if env else {},
            cwd=self._inside(cwd) if cwd else self.workspace.encode(),
            timeout=None if timeout is None else parse_duration(timeout),
            has_output_file=output is not None,
            **options,
        )
        if input is None:
            process = Process(self, self._link, request, stdin, pipes, self._hints, output)
        else:
            with client.opening("another command"):
                pipe = feed(input)
            try:
                process = Process(self, self._link, request, pipe, pipes, self._hints, output)
            finally:
                os.close(pipe)
        Sandbox._any_has_run = True
        return process


class ServerSandbox(Sandbox):
    """Where a local MCP server runs. The supervisor starts the server in it, with the secret."""

    def __init__(self, parent: Sandbox, plan: Plan, name: str, service: Service) -> None:
        from fumehood.planner.servers import environment_beside, plan_server

        self._environ = environment_beside(plan)
        try:
            policy, command = plan_server(name, service, parent._state_folder, self._environ)
            self.argv = as_argv(command)
            super().__init__(policy, labels={"parent": parent.id, "service": name})
        except FumehoodError as error:
            raise type(error)(f"services.{name}: {error.message}", error.remedy) from None


def run(
    command: Command,
    policy: Policy | Path | None = None,
    workspace: Path | None = None,
    *,
    timeout: Duration | None = None,
    input: str | bytes | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_ask: "OnAsk | None" = None,
) -> Result:
    """Runs one command in a fresh sandbox, which is gone when this returns."""
    with Sandbox(policy, workspace, on_ask=on_ask) as box:
        result = box._execute(command, timeout, input, env, cwd, last=True).wait()
        try:
            box.close()
        except SetupError as error:
            return result.with_error(error)
        return result


def wait_or_cancel(process: Process) -> Result:
    try:
        return process.wait()
    except BaseException:  # Ctrl-C, say
        with contextlib.suppress(FumehoodError):
            process._control("cancel")
        raise


def close_quietly(link: client.Link, sandbox: str) -> None:
    with contextlib.suppress(FumehoodError):
        link.ask(messages.Close(sandbox))


def start_request(
    sandbox: str,
    state: str,
    policy: Policy,
    workspace: str | None,
    labels: Mapping[str, str],
    environ: Mapping[str, str],
) -> messages.Start:
    values = [*policy.env.set.values(), *(environ.get(name, "") for name in policy.env.passed)]
    outside = environ if policy.network.mode == "proxy" else {}
    return messages.Start(
        id=sandbox,
        state=state,
        policy=policy,
        workspace=workspace and os.fsencode(workspace).decode(errors="replace"),
        labels=as_labels(labels),
        redact=[os.fsencode(value).decode(errors="replace") for value in values],
        cgroup_root=os.environ.get("FUMEHOOD_CGROUP") or None,
        environ={os.fsencode(name): os.fsencode(value) for name, value in outside.items()},
    )


def open_events(path: Path, policy: Policy, workspace: str | None, state: str) -> int:
    if os.path.realpath(path) != os.path.abspath(path):
        make_plan(policy, workspace, state, os.fspath(path))  # refuses a link that an earlier run planted
    try:
        # Opened anew, a file behind these would have two offsets, and output would overwrite events.
        if (stream := {"/dev/stdout": 1, "/dev/stderr": 2}.get(os.fspath(path))) and os.path.isfile(path):
            return os.dup(stream)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY, 0o600)
    except OSError as error:
        raise SetupError(
            f"cannot write events to {path}: {error.strerror}", remedy="choose another file"
        ) from None


def read_span(fd: int, offset: int, size: int | None) -> bytes:
    if length := os.fstat(fd).st_size:
        left = length - offset if size is None else min(size, length - offset)
    else:
        left = MAX_UNSIZED if size is None else size
    if left > MAX_READ:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    parts = []
    while left > 0 and (part := os.pread(fd, left, offset)):
        parts.append(part)
        offset, left = offset + len(part), left - len(part)
    return b"".join(parts)


def umask() -> int:
    """os.umask cannot read without writing, which other threads would feel."""
    return int(read_text("/proc/self/status").partition("Umask:")[2][:5], 8)


def file_error(path: Path, code: int) -> FileError:
    reason = "not a plain file" if code in (errno.EINVAL, errno.ENXIO) else os.strerror(code)
    error = (MissingFileError if code == errno.ENOENT else FileError)(
        f"{os.fspath(path)}: {reason}",
        remedy="check the path: only what the policy grants exists in the sandbox",
    )
    error.errno = code
    return error
