"""One sandbox, as the supervisor holds it: its commands, their results, and when it ends."""

import marshal
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from fumehood.errors import FumehoodError, SetupError
from fumehood.ipc import messages, wire
from fumehood.ipc.plan import Plan
from fumehood.kernel.pidfd import pidfd_send_signal
from fumehood.kernel.procfs import is_childless, is_exiting
from fumehood.model import Denial, Limit, Result, plain
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.egress import Egress
from fumehood.supervisor.execution import IMPATIENT, Execution, read
from fumehood.supervisor.journal import Journal
from fumehood.supervisor.leftovers import Left, Leftovers
from fumehood.supervisor.limits import Enforcer
from fumehood.supervisor.masks.watch import Masks
from fumehood.supervisor.polling.polls import Polls
from fumehood.supervisor.reactor import Reactor, Timer
from fumehood.supervisor.startup import Startup
from fumehood.supervisor.status import StatusFile
from fumehood.supervisor.teardown import Teardown

if TYPE_CHECKING:
    from fumehood.supervisor.checkpoints import Ending
    from fumehood.supervisor.project.driver import Driver


class Box:
    plan: Plan
    limits: dict[str, Limit]

    def __init__(self, reactor: Reactor, request: messages.Start, mirror: int | None) -> None:
        self.reactor = reactor
        self.request = request
        self.id = request.id
        self.has_keeper = request.policy.isolation == "landlock"  # and no namespaces
        self.startup: Startup | None = None  # until the launch has been answered
        self.journal = Journal(request, mirror)
        self.init: Channel | None = None
        self.pid = self.pidfd = -1
        self.enforcer: Enforcer | None = None
        self.masks: Masks | None = None
        self.status: StatusFile | None = None
        self.timer: Timer | None = None
        self.forget_watched: Callable[[], None] | None = None
        self.held: set[int] = set()  # watched descriptors that go when the sandbox does
        self.serial = 0
        self.executions: dict[int, Execution] = {}
        self.serials: dict[str, int] = {}  # of the executions, by their ID
        self.leftovers = Leftovers(self)
        self.is_winding_down = False
        self.questions: dict[int, Callable[[int, list[int]], None]] = {}  # to init, by serial
        self.egress = Egress(self)
        self.polls = Polls(self)
        self.counters: dict[str, int] = {}
        self.checkpoint: Ending | None = None
        self.project: Driver | None = None
        self.unreported: dict[Execution, Result] = {}  # until their changes have been looked at
        self.teardown = Teardown(self)
        self.warnings: list[str] = []  # about what the sandbox left
        self.failure: FumehoodError | None = None  # why it could not start
        self.reason = ""  # why it ended, once it is ending
        self.staged = self.ended = False
        self.unsealed: FumehoodError | None = None
        self.on_end: list[Callable[[], object]] = []

    def attempt(self, step: Callable[[], object]) -> None:
        try:
            if not self.reason:
                step()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Whatever went wrong, access closes."""
        if self.startup and self.pidfd >= 0 and not self.startup.complained and is_exiting(self.pid):
            return self.end("init_died")  # whatever was read back of it then means nothing
        if not isinstance(error, FumehoodError):
            error = SetupError(f"the sandbox failed: {error}", remedy="run `fumehood doctor`")
        self.failure = self.failure or error
        self.end("setup_failed" if self.startup else "error")

    def tell_init(self, *request: object, fds: list[int] | None = None) -> None:
        assert self.init
        self.init.send_bytes(marshal.dumps(request), fds or ())  # type: ignore[arg-type]

    def on_report(self, _: Channel, report: messages.Message, fds: list[int]) -> None:
        try:
            match report:
                case messages.Exited() if report.serial in self.executions:
                    self.executions[report.serial].on_exit(report)
                case messages.Discarded() if report.serial in self.executions:
                    self.executions[report.serial].on_discarded(report)
                case messages.Born() if self.pidfd < 0:
                    self.pid, self.pidfd = report.pid, fds.pop()
                    self.reactor.watch(self.pidfd, self.on_death)
                case messages.Ready() if self.startup:
                    self.startup.on_ready(report, fds)
                case messages.Failed() if self.startup:
                    self.startup.on_failed(report)
                case messages.Terminal() if report.serial in self.executions:
                    execution = self.executions[report.serial]
                    execution.caller.send(messages.Done(), [os.dup(fds[0])])
                    is_apart = execution.request.job and not execution.request.capture
                    execution.read_from(fds.pop(), messages.TERMINAL if is_apart else 1)
                case messages.JobStopped() if report.serial in self.executions:
                    self.executions[report.serial].on_suspended(report.signal)
                case messages.Opened() if report.serial in self.questions:
                    self.questions.pop(report.serial)(report.errno, fds)
                case _:
                    raise SetupError("init sent a report that was not asked for")
        except Exception as error:
            self.fail(error)
        finally:
            wire.close_all(fds)

    def require_running(self) -> None:
        if self.masks and not self.startup:
            self.attempt(self.masks.before_use)
        if self.project and not self.startup:
            self.attempt(self.project.follow_host)
        if self.reason or self.startup or self.is_winding_down:
            why = self.failure or self.reason.replace("_", " ") or "closed"
            raise SetupError(f"sandbox {self.id} has ended: {why}", remedy="start a new sandbox")

    def execute(self, request: messages.Execute, caller: Channel, stdin: list[int]) -> None:
        self.require_running()
        self.journal.command_started(request)
        self.attempt(lambda: self.polls.before_command(request.id))
        if self.egress.network:
            self.egress.network.forget()
        if self.forget_watched:
            self.forget_watched()
        self.serial += 1
        execution = self.executions[self.serial] = Execution(self, self.serial, request, caller)
        self.serials[request.id] = self.serial
        output, stdin = (stdin[-1], stdin[:-1]) if request.has_output_file else (None, stdin)
        try:
            execution.stdin = os.fstat(stdin[0]).st_ino if stdin else 0
            fds = list(os.openpty()) if request.window and self.has_keeper else []
            if request.job or not request.window:
                fds += execution.open_pipes(output) + [os.dup(fd) for fd in stdin]
            command = (
                request.argv,
                self.plan.with_git_guard(request.env),
                request.cwd,
                request.window,
                request.last,
                request.job and (request.job.redirected, request.job.modes),
                request.ignored,
            )
            self.tell_init("spawn", self.serial, *command, fds=fds)
            execution.resume()  # last, so that init is already at work
        except OSError as error:
            self.fail(error)
        if request.confirm and not request.window:
            caller.send(messages.Done())

    def control(self, request: messages.Control) -> None:
        if request.id in self.serials:
            self.executions[self.serials[request.id]].control(request.verb, request.number)
        elif self.reason and (
            request.verb == "cancel" or (request.verb == "signal" and request.number in IMPATIENT)
        ):
            self.egress.hurry()

    def finish(self, execution: Execution) -> None:
        assert self.enforcer and self.masks
        is_vacant = self.masks.is_needed and len(self.executions) == 1 and self.is_unused()
        masks = self.masks
        self.attempt(lambda: masks.after_use(is_vacant))
        if self.egress.network:
            self.egress.network.flush()
        self.counters = self.enforcer.counters()
        result = execution.finish()
        del self.executions[execution.serial], self.serials[execution.request.id]
        result.warnings.extend(self.plan.notes if execution.serial == 1 else ())
        result.warnings.extend(self.plan.hints if result.exit_code else ())
        result.warnings.extend(self.journal.disk_warnings())
        self.unreported[execution] = result
        self.polls.after_command()
        is_ending = execution.request.last or self.reason
        if execution.request.last and result.status != "exited":
            self.egress.hurry()
        if not (self.project or (is_ending and self.egress.gateway)):
            self.report(execution, [])
        elif self.project and not is_ending:
            self.project.after_command(lambda warnings: self.report(execution, warnings))
        if execution.request.last:
            self.end("closed")

    def report(self, execution: Execution, warnings: list[str]) -> None:
        if execution not in self.unreported or self.polls.defer(lambda: self.report(execution, warnings)):
            return
        result = self.polls.amend(self.unreported.pop(execution))
        result.warnings.extend(map(plain, warnings))  # a file's name need not be UTF-8
        if self.failure:
            result.warnings.append(f"the sandbox was ended: {self.failure}")
        unlogged = None
        try:
            self.journal.command_finished(result)
        except FumehoodError as error:
            unlogged = SetupError(f"this result is not in the audit log: {error}", error.remedy)
        result = msgspec.structs.replace(result, audit_log=self.journal.path())
        result = result.with_error(unlogged).with_error(self.journal.copy_error())
        # With none of these, all that is left is the seal, for which there is room. A pool need not wait.
        if execution.request.last and (
            self.project or self.checkpoint or self.staged or self.journal.log.mirror
        ):
            self.teardown.last_results.append((execution.caller, result))
        else:
            execution.caller.send(messages.Finished(result))
        if unlogged:
            self.end("log_failed")

    def ask_init(self, answer: Callable[[int, list[int]], None], kind: str, *arguments: object) -> None:
        """For a descriptor that only a process inside can make. The answer is an errno and the descriptor."""
        serial = max(self.questions, default=0) + 1
        self.questions[serial] = answer
        self.tell_init(kind, serial, *arguments)

    def note(self, denial: Denial, inferred: bool = False) -> None:
        self.journal.failed, denial = True, self.journal.without_secrets(denial)
        if self.status and not inferred:  # that one was inferred says that the host has the path
            self.status.note(denial)
        for execution in (*self.executions.values(), *(self.unreported if self.reason else ())):
            execution.note(denial)

    def deny(self, denial: Denial, inferred: bool = False) -> None:
        self.note(denial, inferred)
        self.journal.denied(denial, inferred)

    def tick(self) -> None:
        """With no process but init, nothing could use a lost mask before `require_running` sees it."""
        if self.startup or not self.masks:
            return
        self.journal.tick()
        if self.masks.is_vacant:
            return self.masks.remounter.stop()
        self.masks.tick(is_vacant=not self.executions and self.is_unused())
        if self.project:
            self.project.tick()

    def is_unused(self) -> bool:
        return not self.questions and is_childless(self.pid)

    def on_mask_lost(self, what_happened: str) -> None:
        if self.reason in ("", "closed", "init_died") and not self.failure:
            self.failure = SetupError(
                what_happened, "run again, and save that file while the sandbox is idle"
            )
            self.warnings.append(what_happened)
            self.reason = self.reason and "mask_lost"
            self.end("mask_lost")

    def hold(self, fd: int, on_readable: Callable[[], object]) -> None:
        self.held.add(fd)
        self.reactor.watch(fd, on_readable)

    def release(self, fd: int) -> None:
        self.held.remove(fd)
        self.reactor.unwatch(fd)
        os.close(fd)

    def discard(self, fd: int) -> None:
        """Keeps a finished command's pipe empty, so that what it left running neither blocks nor dies."""
        self.hold(fd, lambda: read(fd) is None and self.release(fd))  # type: ignore[func-returns-value]

    # Ending

    def close(self) -> None:
        """What a command has lately left at work may finish first."""
        if self.is_winding_down:
            return None
        if self.reason or self.startup or not self.leftovers.may_exist():
            return self.end("closed")

        def end(left: Left) -> None:
            self.warnings += [] if self.reason else map(plain, left.as_cut())
            self.end("closed")

        self.wind_down()
        for execution in list(self.executions.values()):
            if not (execution.exited or execution.request.last):
                execution.stop("cancelled")
        self.leftovers.wait_for_all(end)

    def wind_down(self) -> None:
        self.is_winding_down = True
        self.egress.refuse_new()

    def is_relaying(self) -> bool:
        """Whether a process that sleeps may be waiting for Fumehood."""
        exited = (execution for execution in self.executions.values() if execution.exited)
        return any(execution.caller.backlog for execution in exited) or self.egress.is_busy()

    def end(self, reason: str) -> None:
        """Killing PID 1 kills every process in the sandbox. A keeper is asked to. The rest follows."""
        if self.reason:
            return
        self.reason = reason
        if self.egress.gateway and reason not in ("closed", "init_died"):
            self.egress.gateway.close()
        if self.pidfd < 0:
            self.teardown.begin()  # if there is an init, it finds its socket closed
            return
        try:  # noqa: SIM105
            pidfd_send_signal(self.pidfd, signal.SIGTERM if self.has_keeper else signal.SIGKILL)
        except ProcessLookupError:
            pass

    def on_hangup(self) -> None:
        self.end("init_died")

    def read_reports(self) -> None:
        while self.init and not self.init.closed and self.init.receive():
            pass

    def on_death(self) -> None:
        self.read_reports()
        self.reason = self.reason or "init_died"
        self.reactor.unwatch(self.pidfd)
        os.close(self.pidfd)
        self.teardown.begin()
