"""One command in a sandbox: its output, its time-out, and the result that names how it ended."""

import fcntl
import os
import select
import signal
import struct
import time
from typing import TYPE_CHECKING

from fumehood.ipc import messages
from fumehood.model import Denial, Limit, Result, Status, Usage, plain
from fumehood.supervisor.channel import Channel
from fumehood.supervisor.leftovers import Left, Wait

if TYPE_CHECKING:
    from fumehood.supervisor.box import Box

MAX_DENIALS = 100  # in a result; the log has them all
GRACE_SECONDS = 2  # for init to stop a command, before the whole sandbox is killed
GRACE_EACH = 0.05  # more for each other command, with which init must share the CPUs
CHUNK = 65536
FIONREAD = 0x541B
IMPATIENT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL)


class Execution:
    def __init__(self, box: "Box", serial: int, request: messages.Execute, caller: Channel) -> None:
        self.box = box
        self.serial = serial
        self.request = request
        self.caller = caller
        self.streams: dict[int, int] = {}  # 1 or 2, by descriptor
        self.room = dict.fromkeys((1, 2), int(box.limits["output"].value or 0))
        self.truncated: set[int] = set()
        self.denials: list[Denial] = []
        self.denials_dropped = 0
        self.is_suspended = False  # and the caller has yet to answer
        self.cause: Status | None = None
        self.stdin = 0  # its inode
        self.exited: messages.Exited | None = None
        self.wait: Wait | None = None  # for the processes that it left
        self.warnings: list[str] = []
        self.counters = box.counters
        self.began = time.monotonic()
        self.timeout = request.timeout or box.limits["timeout"].value
        self.timer = box.reactor.later(self.timeout, lambda: self.stop("timeout")) if self.timeout else None
        caller.on_drain = self.resume
        # What `start` began runs on when its handle is dropped. What `run` began has no other owner.
        caller.on_close = self.resume if request.confirm else self.abandon

    def open_pipes(self, output_file: int | None) -> list[int]:
        """The command's ends of standard output and error. `resume` starts to read ours."""
        ends = [] if output_file is None else [os.dup(output_file)]
        for stream in range(len(ends) + 1, 2 if self.request.merge_stderr else 3):
            ours, theirs = os.pipe()
            self.streams[ours] = stream
            ends.append(theirs)
        return ends if len(ends) == 2 else [ends[0], os.dup(ends[0])]

    def read_from(self, fd: int, stream: int) -> None:
        os.set_blocking(fd, False)
        self.streams[fd] = stream
        self.box.reactor.watch(fd, lambda: self.relay(fd))

    def relay(self, fd: int) -> int:
        data = read(fd)
        if data is None:
            self.close_stream(fd)
        if not data:
            return 0
        size, stream = len(data), self.streams[fd]
        if self.request.capture:
            if size > self.room[stream]:
                self.truncated.add(stream)
                data = data[: self.room[stream]]
            self.room[stream] -= len(data)
        if data:
            self.caller.send(messages.Output(stream, data))
        if self.caller.backlog and not self.request.capture:  # the command waits for a slow reader
            self.box.reactor.unwatch(fd)
        return size

    def resume(self) -> None:
        for fd, stream in self.streams.items():
            self.read_from(fd, stream)

    def close_stream(self, fd: int) -> None:
        del self.streams[fd]
        self.box.reactor.unwatch(fd)
        os.close(fd)

    def abandon(self) -> None:
        self.resume()
        self.stop("cancelled")

    def control(self, verb: str, number: int) -> None:
        if verb == "cancel":
            self.stop("cancelled")
        elif verb == "signal" and self.wait and number in IMPATIENT:
            self.wait.end()
        elif verb == "signal":
            self.is_suspended = False
            self.box.tell_init("signal", self.serial, number)
        else:
            for fd in [fd for fd, stream in self.streams.items() if stream == number]:
                self.close_stream(fd)

    def stop(self, cause: Status) -> None:
        if self.cause:
            return
        self.cause = cause
        if self.timer:
            self.timer.cancel()
        if self.wait:  # first, while the processes that it names are still there
            self.wait.end()
        self.box.tell_init("stop", self.serial)
        grace = GRACE_SECONDS + GRACE_EACH * (len(self.box.executions) - 1)
        self.timer = self.box.reactor.later(grace, self.check_stopped)

    def check_stopped(self) -> None:
        """The workload can starve init, which shares its limits. So the deadline does not rest on init."""
        self.box.read_reports()
        if self.serial in self.box.executions:
            self.box.end("unresponsive")

    def on_exit(self, report: messages.Exited) -> None:
        box, is_first, self.exited = self.box, self.exited is None, report
        if is_first and not self.cause and os.WIFEXITED(report.status):
            box.leftovers.note_exit(self.serial, self.stdin)
            if report.has_leftovers:
                box.wind_down()
                self.wait = box.leftovers.wait_for_all(self.cut)
            elif not self.request.last and self.is_output_open():
                if self.timer:  # what it left may live on
                    self.timer.cancel()
                self.wait = box.leftovers.wait_for_output(self.serial, self.stop_listening)
                return
        if not report.has_leftovers:
            box.finish(self)

    def is_output_open(self) -> bool:
        poll = select.poll()
        for fd in self.streams:
            poll.register(fd, 0)
        return len(poll.poll(0)) < len(self.streams)

    def cut(self, left: Left) -> None:
        self.wait = None
        self.warnings += left.as_cut()
        self.stop("cancelled")

    def stop_listening(self, left: Left) -> None:
        self.wait = None
        self.warnings += left.as_unheard() if self.is_output_open() and not self.cause else ()
        self.box.attempt(lambda: self.box.finish(self))

    def on_discarded(self, report: messages.Discarded) -> None:
        names = report.names.split("\0")
        listed = ", ".join(names) + f" and {report.more} more" * bool(report.more)
        how = ", or keep the home with --home NAME (filesystem.home)" * any(n[:1] == "~" for n in names)
        self.warnings.append(
            f"discarded with the sandbox: {listed}. To keep a file, write it to the workspace{how}"
        )

    def note(self, denial: Denial) -> None:
        if denial in self.denials:
            return
        if len(self.denials) < MAX_DENIALS:
            self.denials.append(denial)
            if self.request.report_denials:
                self.caller.send(messages.Denied(denial))
        else:
            self.denials_dropped += 1

    def drain(self) -> None:
        """Takes what was written up to now. Processes left in the background may write on, unheard."""
        self.catch_up()
        while self.streams:
            self.box.discard(self.streams.popitem()[0])

    def catch_up(self) -> None:
        for fd in list(self.streams):
            # A terminal counts only part of what it holds, and holds less than this.
            left = 1 << 18 if os.isatty(fd) else struct.unpack("i", fcntl.ioctl(fd, FIONREAD, bytes(4)))[0]
            while left > 0 and (size := self.relay(fd)):
                left -= size

    def on_suspended(self, number: int) -> None:
        if not self.is_suspended:
            self.is_suspended = True
            self.catch_up()  # what it printed to leave the screen tidy
            self.caller.send(messages.Stopped(number))

    def finish(self) -> Result:
        """With no report from init, the command went down with its sandbox."""
        elapsed = time.monotonic() - self.began
        exited = self.exited
        for pending in (self.timer, self.wait):
            if pending:
                pending.cancel()
        if exited and exited.has_leftovers and self.wait:
            self.warnings += Left([], is_working=True).as_cut()
        self.caller.on_drain = self.caller.on_close = None
        self.drain()
        box = self.box
        hit = {name for name, count in box.counters.items() if count > self.counters.get(name, 0)}
        wait_status = exited.status if exited else signal.SIGKILL
        killed_by = wait_status & 0x7F or None
        code = 128 + killed_by if killed_by else (wait_status >> 8) & 0xFF
        status: Status = "signaled" if killed_by else "exited"
        if killed_by == signal.SIGKILL and self.cause:
            status = self.cause
            if status == "timeout":
                hit.add("timeout")
        elif not exited and box.reason == "lifetime":
            status = "timeout"
            hit.add("lifetime")
        elif code == 128 + signal.SIGKILL and "memory" in hit:  # a shell passes its child's death on so
            status = "out_of_memory"
        elif not exited and box.reason != "init_died":
            status = "cancelled"
        if self.truncated:
            hit.add("output")
        if exited and exited.scratch_full:
            hit.add("scratch")
        if exited and exited.crowded:
            hit.add("processes")
        limits = box.limits | ({"timeout": Limit(self.timeout, "supervisor")} if self.timeout else {})
        limits |= {name: Limit(limits[name].value, limits[name].mechanism, True) for name in hit}
        # The cgroup's peak is the whole sandbox's, so it speaks for the first command alone.
        peak = box.enforcer.peak_memory() if self.serial == 1 and box.enforcer else None
        return Result(
            id=self.request.id,
            sandbox_id=box.id,
            status=status,
            exit_code=124 if status == "timeout" else code,
            signal=killed_by,
            stdout_truncated=1 in self.truncated,
            stderr_truncated=2 in self.truncated,
            elapsed_s=round(elapsed, 6),
            usage=Usage(exited.cpu_microseconds / 1e6, peak or exited.peak_bytes or None)
            if exited
            else Usage(None, peak),
            limits=limits,
            denials=self.denials,
            denials_dropped=self.denials_dropped,
            files_watched=box.plan.watch,
            warnings=list(map(plain, self.warnings)),
        )


def read(fd: int) -> bytes | None:
    """Empty when there is nothing yet; None at the end, which a terminal signals with EIO."""
    try:
        return os.read(fd, CHUNK) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None
