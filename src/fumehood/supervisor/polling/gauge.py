"""One cheap figure for the whole host, which says when a sandbox needs a closer check.

A sandbox cannot have grown by more than its host has. So a thread reads the host's use of memory, or of one
disk, and measures a sandbox only when that has risen by as much as the sandbox had left.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

FASTEST = 4 << 30  # bytes a second. Unless it was seen to rise faster, this sets when the gauge is read again
SHORTEST, LONGEST = 0.005, 0.05  # seconds between two readings
# What one program frees can hide what another takes, so every sandbox is also measured now and then.
ROUTINE_SECONDS = 1.0
ROUTINES_A_SECOND = 50  # for all sandboxes together
ROUTINE_PAUSE = 50  # times as long as the last check took
TRIES, RETRY_SECONDS = 3, 0.1


class GaugeSource(Protocol):
    def read(self) -> int:
        """The bytes in use."""

    def close(self) -> None: ...


class Owner(Protocol):
    """What a meter may ask of its sandbox, from the gauge's thread."""

    def on_failure(self, limit: str, error: Exception) -> None: ...
    def on_checked(self) -> None: ...


class Meter:
    """One sandbox's use of what a gauge shows."""

    limit_name: str
    first_check = math.inf  # in seconds, if it should come before the routine one

    def __init__(self, gauge: "Gauge", owner: Owner, headroom: int) -> None:
        self.gauge, self.owner = gauge, owner
        self.is_vacant = True  # no process but init
        self.is_closed = False
        self.is_awaited = False  # a result waits for the next check
        self.awaited_at = 0.0
        self.first_growth = self.vacated_at = gauge.growth
        self.missed = gauge.growth  # the part of the gauge's growth that came while it had no process
        self.due_exposure = headroom
        self.due_time = self.not_before = 0.0
        self.failures = 0

    def exposure(self) -> int:
        """By how much the gauge has risen while the sandbox had processes."""
        with self.gauge.lock:
            return (self.vacated_at if self.is_vacant else self.gauge.growth) - self.missed

    def check(self) -> Iterator[None]:
        """Measures, acts, and sets `due_exposure`. It yields now and then, to let other meters work."""
        raise NotImplementedError

    def may_be_over_limit(self) -> bool:
        """Whether the sandbox may have passed its limit since it was last measured."""
        return self.exposure() >= self.due_exposure


class Gauge:
    source: GaugeSource  # open while it has users

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.level = 0
        self.growth = 0  # the sum of all rises
        self.rate: float = FASTEST
        self.read_at = time.monotonic()
        self.users = 0
        self.watched: set[Meter] = set()
        self.checks: dict[Meter, Iterator[None]] = {}  # under way
        self.due_growth = self.due_time = math.inf  # the earliest of any meter
        self.alarm = threading.Event()
        self.thread: threading.Thread | None = None

    # From the supervisor's loop

    def join(self, open_source: Callable[[], GaugeSource]) -> None:
        with self.lock:
            if not self.users:
                self.source = open_source()
                try:
                    self.level, self.read_at = self.source.read(), time.monotonic()
                except BaseException:
                    self.source.close()
                    raise
            self.users += 1
            self.update()

    def leave(self) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.source.close()  # at once, or it would keep a disk from being unmounted

    def occupy(self, meter: Meter) -> None:
        """Before a command starts."""
        with self.lock:
            if meter.is_vacant:
                self.update()
                meter.missed += self.growth - meter.vacated_at
                meter.is_vacant = False
            if meter not in self.watched:
                meter.due_time = time.monotonic() + min(self.routine_seconds(), meter.first_check)
                meter.first_check = math.inf
                self.watched.add(meter)
            self.expect(meter)
            self.start()
            if self.pause() < LONGEST:
                self.alarm.set()

    def start(self) -> None:
        if not self.thread:
            thread = threading.Thread(target=self.run, name="fumehood-gauge", daemon=True)
            thread.start()
            self.thread = thread

    def vacate(self, meter: Meter) -> None:
        with self.lock:
            meter.vacated_at, meter.is_vacant = self.growth, True

    def check_now(self, meter: Meter) -> None:
        with self.lock:
            if meter in self.watched:
                meter.is_awaited, self.due_time = True, 0
                meter.awaited_at = time.monotonic()
                self.alarm.set()

    def forget(self, meter: Meter) -> None:
        with self.lock:
            meter.is_closed = True
            self.watched.discard(meter)

    # From either thread

    def update(self) -> None:
        with self.lock:
            if not self.users:
                return
            now = time.monotonic()
            try:
                level = self.source.read()
            except (OSError, ValueError, LookupError):  # so assume the worst
                level = self.level + int(FASTEST * (now - self.read_at))
            rise = max(level - self.level, 0)
            self.growth += rise
            self.rate = max(4 * rise / max(now - self.read_at, SHORTEST), self.rate * 0.9, FASTEST)
            self.level, self.read_at = level, now

    def freed(self) -> int:
        """A counter of the bytes that have been freed."""
        with self.lock:
            self.update()
            return self.growth - self.level

    def expect(self, meter: Meter) -> None:
        due_growth = math.inf if meter.is_vacant else meter.due_exposure + meter.missed
        self.due_growth = min(self.due_growth, due_growth)
        self.due_time = min(self.due_time, meter.due_time)

    def pause(self) -> float:
        return min(max((self.due_growth - self.growth) / self.rate, SHORTEST), LONGEST)

    def routine_seconds(self) -> float:
        return max(ROUTINE_SECONDS, len(self.watched) / ROUTINES_A_SECOND)

    # The gauge's thread

    def run(self) -> None:
        while True:
            if not self.checks:
                self.alarm.wait(self.pause())
                self.alarm.clear()
            with self.lock:
                if not (self.watched or self.checks):
                    self.thread = None
                    self.due_growth = self.due_time = math.inf
                    return
                self.update()
                if self.growth >= self.due_growth or self.read_at >= self.due_time:
                    self.begin_checks()
            for meter, check in list(self.checks.items()):
                if next(check, True):
                    self.end_check(meter)

    def begin_checks(self) -> None:
        self.due_growth = self.due_time = math.inf
        for meter in self.watched - self.checks.keys():
            has_risen = not meter.is_vacant and self.growth - meter.missed >= meter.due_exposure
            if (
                meter.is_awaited
                or self.read_at >= meter.due_time
                or (has_risen and self.read_at >= meter.not_before)
            ):
                self.checks[meter] = self.attempt(meter)
            else:
                self.expect(meter)

    def attempt(self, meter: Meter) -> Iterator[None]:
        vacancy = meter.is_vacant, meter.vacated_at, meter.missed
        began_at, began = time.monotonic(), time.thread_time()
        spent = 0.0
        try:
            for _ in meter.check():
                spent += time.thread_time() - began
                yield
                began = time.thread_time()
                if meter.is_closed:
                    return
            meter.failures = 0
        except Exception as error:
            # Such as a lack of descriptors. It matters only once the sandbox could be past its limit.
            meter.failures += 1
            if meter.failures >= TRIES and meter.may_be_over_limit():
                meter.owner.on_failure(meter.limit_name, error)
        spent += time.thread_time() - began
        now = time.monotonic()
        meter.not_before = now + (RETRY_SECONDS if meter.failures else min(spent, LONGEST))
        meter.due_time = now + max(self.routine_seconds(), ROUTINE_PAUSE * spent)
        with self.lock:
            if meter.is_awaited and meter.awaited_at <= began_at:
                meter.is_awaited = False
                meter.owner.on_checked()
            if vacancy == (True, meter.vacated_at, meter.missed) and meter.is_vacant and not meter.is_awaited:
                self.watched.discard(meter)  # nothing can change until the next command

    def end_check(self, meter: Meter) -> None:
        with self.lock:
            del self.checks[meter]
            if meter in self.watched:
                self.expect(meter)
                self.due_time = 0 if meter.is_awaited else self.due_time


class Unseen:
    """What a sandbox may hold where it cannot be measured: the host's growth that nothing else explains."""

    def __init__(self, level: int) -> None:
        self.others = level  # what the rest of the host holds

    def estimate(self, level: int, seen: int, most: float) -> int:
        """`most` is what the places that could not be measured can hold, if that is known."""
        unseen = int(max(min(level - seen - self.others, most), 0))
        self.others = level - seen - unseen
        return unseen
