"""One sandbox's polled limits, as the supervisor's loop sees them. Gauges' threads do the measuring."""

import binascii
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, BinaryIO

from msgspec.structs import replace

from fumehood.errors import SetupError
from fumehood.evidence.state import stage_path
from fumehood.kernel.procfs import is_childless, read_text
from fumehood.machine import disks
from fumehood.machine.limits import POLLED
from fumehood.model import Result, plain
from fumehood.supervisor.polling import fallocate
from fumehood.supervisor.polling.disk import DiskMeter
from fumehood.supervisor.polling.gauge import Gauge, Meter, Source
from fumehood.supervisor.polling.memory import HostMemory, MemoryMeter
from fumehood.supervisor.polling.quota import HostDisk
from fumehood.supervisor.reactor import Reactor

if TYPE_CHECKING:
    from fumehood.supervisor.box import Box
    from fumehood.supervisor.polling.processes import Family

CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
SETTLE_SECONDS = 2  # that a result waits for a measurement
KILLED = 128 + 9


class Shared:
    """What all of a supervisor's sandboxes use."""

    def __init__(self, reactor: Reactor) -> None:
        self.gauges: dict[int | None, Gauge] = {}  # by device; memory's is under None
        self.calls = deque[Callable[[], object]]()
        self.woken, self.waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        reactor.watch(self.woken, self.run_calls)

    def call_on_loop(self, call: Callable[[], object]) -> None:
        self.calls.append(call)
        with suppress(BlockingIOError):
            os.write(self.waker, b".")

    def run_calls(self) -> None:
        os.read(self.woken, 4096)
        while self.calls:
            self.calls.popleft()()


shared_by = cache(Shared)


class Polls:
    def __init__(self, box: "Box") -> None:
        self.box = box
        self.filter_prefix = b""
        self.gauges: list[Gauge] = []
        self.meters: list[Meter] = []
        self.disks: list[DiskMeter] = []
        self.stops = Counter[str]()  # by limit
        self.causes: dict[str, str] = {}  # of the latest
        self.reported = Counter[str]()
        self.before: dict[str, Counter[str]] = {}  # the stops that each running command is not told of
        self.waiting: list[Callable[[], object]] = []

    def prepare(self) -> bytes:
        """Returns what init puts before its seccomp program."""
        if self.box.limits["disk"].mechanism == POLLED:
            self.filter_prefix = fallocate.filter_prefix(self.box.plan, self.box.request.state)
        return self.filter_prefix

    def installed(self, program: str) -> str:
        """The seccomp program with that prefix, in base64 as the log has it."""
        return binascii.b2a_base64(self.filter_prefix + binascii.a2b_base64(program), newline=False).decode()

    def begin(self) -> None:
        """Once init is ready."""
        box = self.box
        memory, disk = box.limits["memory"], box.limits["disk"]
        if POLLED not in (memory.mechanism, disk.mechanism):
            return
        self.shared = shared_by(box.reactor)
        self.has_namespaces = not box.has_keeper
        self.init_started = int(read_text(f"/proc/{box.pid}/stat").rpartition(")")[2].split()[19])
        if memory.mechanism == POLLED:
            self.meters.append(MemoryMeter(self.join(None, HostMemory), self, int(memory.value or 0)))
        if disk.mechanism == POLLED:
            self.begin_disks(memory.value or disks.BOUNDLESS)

    def begin_disks(self, memory: float) -> None:
        box, mounts = self.box, disks.host_mounts().refreshed()
        own = [f"{stage_path(box.request.state, box.id)}/files"] if box.plan.staging else []
        own += [box.plan.private] if box.plan.private else []
        if box.project and any(mount.kind in ("shadow", "private") for mount in box.plan.mounts):
            own.append(box.project.run.folder)
        self.began_ns = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        self.stage = os.fsencode(f"{box.plan.workspace}/") if box.plan.staging else None
        stated = box.request.policy.limits.disk
        for disk in disks.writable_disks(box.plan, own, mounts):
            gauge = self.join(disk.device, partial(HostDisk, disk.places[0].path))
            most = memory if disk.is_in_memory else disks.BOUNDLESS
            self.disks.append(DiskMeter(gauge, self, disk, stated if isinstance(stated, int) else None, most))
        self.meters += self.disks

    def join(self, key: int | None, open_source: Callable[[], Source]) -> Gauge:
        gauge = self.shared.gauges.get(key) or self.shared.gauges.setdefault(key, Gauge())
        gauge.join(open_source)
        self.gauges.append(gauge)
        return gauge

    def before_command(self, id: str) -> None:
        self.before[id] = self.reported.copy()
        for meter in self.meters:
            meter.gauge.occupy(meter)

    def after_command(self) -> None:
        """A command can pass the disk limit and end between two looks. Its result should say so."""
        box = self.box
        is_vacant = bool(self.meters) and not box.executions and is_childless(box.pid)
        for disk in self.disks:
            disk.gauge.update()
            if disk.is_in_doubt():
                disk.gauge.want(disk)
        for meter in self.meters if is_vacant else ():
            meter.gauge.vacate(meter)

    def defer(self, call: Callable[[], object]) -> bool:
        """True if a measurement is awaited. Then the call is made after it, in the order of asking."""
        if not (self.waiting or any(meter.is_wanted for meter in self.disks)):
            return False
        if not self.waiting:
            self.deadline = self.box.reactor.later(SETTLE_SECONDS, self.give_up)
        self.waiting.append(call)
        return True

    def give_up(self) -> None:
        for meter in self.disks:
            meter.is_wanted = False
        self.resume()

    def resume(self) -> None:
        if self.waiting and not any(meter.is_wanted for meter in self.disks):
            self.deadline.cancel()
            waiting, self.waiting = self.waiting, []
            for call in waiting:
                call()

    def amend(self, result: Result) -> Result:
        """Names the limits that were hit while the command ran, or since the last result."""
        stops = self.stops.copy()
        if not (hit := stops - self.before.pop(result.id, self.reported)):
            return result
        self.reported = stops
        is_killed = result.exit_code == KILLED and result.status in ("exited", "signaled")
        return replace(
            result,
            status="out_of_memory" if is_killed and "memory" in hit else result.status,
            limits=result.limits | {name: replace(result.limits[name], hit=True) for name in hit},
            warnings=[*result.warnings, *(self.causes[name] for name in hit)],
        )

    def end(self) -> list[str]:
        """Returns what no result has said, or will."""
        for meter in self.meters:
            meter.gauge.forget(meter)
        while self.gauges:
            self.gauges.pop().leave()
        self.meters, self.disks = [], []
        return (
            [] if self.box.unreported else [self.causes[name] for name in self.stops.copy() - self.reported]
        )

    # From a gauge's thread

    def family(self) -> "Family":
        from fumehood.supervisor.polling.processes import Family

        return Family(self.box.pid, self.init_started)

    def kill_all(self) -> set[int]:
        from fumehood.supervisor.polling.processes import kill_all

        try:
            return kill_all(self.box.pid, self.init_started)
        except OSError as error:
            self.on_failure("disk", error)
            return set()

    def note(self, limit: str, cause: str) -> None:
        """Before the kill, so that the result of what is killed finds it."""
        self.causes[limit] = plain(cause)
        self.stops[limit] += 1

    def left_out(self) -> set[str]:
        """The folders that a walk does not enter. Another mount is a place of its own, if it is writable."""
        return disks.host_mounts().points | disks.read_only(self.box.plan)

    def files_in_memory(self) -> int:
        return sum(meter.still_held() for meter in self.disks if meter.disk.is_in_memory)

    def open_ipc_tables(self) -> dict[str, BinaryIO | OSError | None]:
        """Only a process inside can open them. Each is None until init has answered."""
        names = ("shm", "msg", "sem") if self.has_namespaces else ()
        tables: dict[str, BinaryIO | OSError | None] = dict.fromkeys(names)

        def on_answer(name: str, code: int, fds: list[int]) -> None:
            tables[name] = open(fds.pop(), "rb") if fds else OSError(code, "not opened")  # noqa: SIM115

        def ask() -> None:
            for name in names:
                self.box.ask_init(partial(on_answer, name), "open", b"/proc/sysvipc/" + name.encode(), False)

        if names:
            self.shared.call_on_loop(lambda: self.box.attempt(ask))
        return tables

    def on_looked(self) -> None:
        self.shared.call_on_loop(self.resume)

    def on_failure(self, limit: str, error: Exception) -> None:
        failure = SetupError(
            f"cannot hold the {limit} limit, which it may have passed: {error}",
            f'run again, or set limits.{limit} to "none"',
        )
        self.shared.call_on_loop(lambda: self.box.attempt(lambda: self.box.fail(failure)))
