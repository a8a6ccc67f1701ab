"""The disk limit, on one disk: when to measure a sandbox's files, and when to stop it."""

import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fumehood.policy.units import format_size
from fumehood.supervisor.polling.gauge import ROUTINE_PAUSE, ROUTINE_SECONDS, Gauge, Meter, Unseen
from fumehood.supervisor.polling.places import BOUNDLESS, MIB, RESERVE, Disk, room_in

if TYPE_CHECKING:
    from fumehood.supervisor.polling.authorship import Authorship
    from fumehood.supervisor.polling.polls import Polls
    from fumehood.supervisor.polling.tally import Tally

INODE_BYTES = 4096  # what the gauge counts for one, and `tally.ENTRY_BYTES` too
RESERVE_INODES = 100_000
LEAST_STEP = MIB // 8  # of the disk's growth between two looks
LITTLE, FEW = 16 * MIB, 64  # bytes and files that a sandbox may add however short of room the disk is
SLACK = MIB // 4  # that a command may add after a stop, so that it can clean up
DYING_SECONDS = 1
QUIET_PAUSE = 10  # times as long as a walk took, before the next, if the sandbox itself has written little
REMEDY = "Delete what is not needed, or set limits.disk (--disk) to a larger size or to none."
ON_FULL = "Make room on that disk, or set limits.disk (--disk) to none."


class HostDisk:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_PATH)
        self.free = self.free_inodes = math.inf  # stay so where a file system has no fixed number

    def read(self) -> int:
        found = os.statvfs(self.fd)
        self.free = found.f_bavail * found.f_frsize if found.f_blocks else math.inf
        self.free_inodes = found.f_favail if found.f_files else math.inf
        return (found.f_blocks - found.f_bfree) * found.f_frsize + (
            found.f_files - found.f_ffree
        ) * INODE_BYTES

    def close(self) -> None:
        os.close(self.fd)


class DiskMeter(Meter):
    """A stated limit is for all disks together. The default is for each, from the room that it had."""

    limit_name = "disk"
    owner: "Polls"

    def __init__(self, gauge: Gauge, owner: "Polls", disk: Disk, stated: int | None, most: float) -> None:
        assert isinstance(gauge.source, HostDisk)
        self.host, self.disk, self.stated = gauge.source, disk, stated
        free = int(min(self.host.free, BOUNDLESS))
        room = room_in(free)
        self.limit = stated or int(min(room, most))
        # Deleting what was there before makes room, which the default lets the sandbox use.
        self.reserve = math.inf if stated or most < room else free - room
        # Beneath these the disk is short of room, which several sandboxes together can bring about.
        self.short = min(max(free - room, 0) // 2, RESERVE)
        self.short_inodes = min(self.host.free_inodes / 2, RESERVE_INODES)
        self.little = min(max(self.short // 8, 2 * LEAST_STEP), LITTLE)
        self.first_level = gauge.level
        self.unseen = Unseen(gauge.level)
        self.authorship: Authorship | None = None
        self.used = self.entries = 0
        self.estimated = 0  # the part of `used` that could not be measured
        self.cause = ""  # of a stop that cut a walk short
        self.used_when_short = self.entries_when_short = math.inf
        self.tolerated = 0  # what was left by the last stop
        self.old: int | None = None  # the size of the files that were there before
        self.sampled = self.walked = self.written = (
            0  # exposure, `suspected` and `written`, as they were then
        )
        self.has_run = False  # since the last walk
        self.walk_ended = self.walk_seconds = 0.0
        super().__init__(gauge, owner, 0)
        self.due_exposure = self.headroom() // 2

    def headroom(self) -> int:
        """How much the sandbox can add before there is anything to decide."""
        to_limit = max(self.limit - self.counted(), self.tolerated - self.used, self.host.free - self.reserve)
        to_limit /= len(self.owner.disks) if self.stated and self.owner.disks else 1
        to_short = self.host.free - self.short
        if self.used_when_short < math.inf:
            to_short = self.used_when_short + self.allowance() - self.used
        inodes = self.host.free_inodes - self.short_inodes
        if self.entries_when_short < math.inf:
            inodes = self.entries_when_short + self.inode_allowance() - self.entries
        return int(max(min(to_limit, to_short, inodes * INODE_BYTES), LEAST_STEP))

    def counted(self) -> int:
        return sum(meter.used for meter in self.owner.disks) if self.stated else self.used

    def allowance(self) -> float:
        return max(self.host.free / 4, self.little)

    def inode_allowance(self) -> float:
        return max(self.host.free_inodes / 4, FEW)

    def unmeasured(self) -> int:
        suspected = self.authorship.suspected if self.authorship else 0
        return suspected - self.walked + self.exposure() - self.sampled

    def is_in_doubt(self) -> bool:
        return self.unmeasured() >= self.headroom()

    def look(self) -> Iterator[None]:
        authorship = self.sample()
        since = time.monotonic() - self.walk_ended
        has_written = authorship.written - self.written >= self.headroom()
        if self.is_in_doubt():
            is_due = self.is_wanted or has_written or since >= QUIET_PAUSE * self.walk_seconds
        else:
            is_routine = since >= max(ROUTINE_SECONDS, ROUTINE_PAUSE * self.walk_seconds)
            is_due = is_routine and self.has_run and bool(self.stated or has_written)
        if is_due:
            yield from self.measure(authorship)
            if cause := self.cause or self.judge():
                yield from self.stop(cause, authorship)
        left = self.headroom() - (authorship.suspected - self.walked)
        self.due_exposure = self.sampled + max(left // 2, self.headroom() // 8, LEAST_STEP)

    def sample(self) -> "Authorship":
        from fumehood.supervisor.polling.authorship import Authorship

        self.authorship = self.authorship or Authorship(self.disk.is_in_memory)
        exposure = self.exposure()
        self.has_run |= self.authorship.update(self.owner.family(), exposure - self.sampled)
        self.sampled = exposure
        return self.authorship

    def measure(self, authorship: "Authorship") -> Iterator[None]:
        from fumehood.supervisor.polling.tally import Tally

        began, before = time.monotonic(), (authorship.suspected, authorship.written)
        is_shared = not all(place.is_private for place in self.disk.places)
        tally = Tally(self.owner.began_ns, self.disk.device, self.owner.left_out(), is_shared)
        self.has_run, self.cause, free = False, "", self.host.free
        headroom = self.headroom()
        for _ in self.count(tally):
            if self.exposure() - self.sampled >= headroom // 2:
                self.sample()
            # A large tree takes long to walk. A flood meanwhile need not wait for the end of it.
            flood = min(free - self.host.free, authorship.written - before[1])
            if self.host.free < self.short and flood > max(self.host.free, self.little):
                self.cause = self.filling(self.free())
                return
            yield
        self.gauge.update()
        self.sample()
        self.conclude(tally, authorship)
        self.walked, self.written = before
        self.walk_ended = time.monotonic()
        self.walk_seconds = self.walk_ended - began

    def count(self, tally: "Tally") -> Iterator[None]:
        alive = self.owner.family().alive
        for place in self.disk.places:
            try:
                yield from tally.count_tree(place.path)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                if alive and not place.is_private:  # the host has moved it, and the sandbox still has it
                    tally.most_unseen = math.inf
        is_staged = any(place.is_private for place in self.disk.places)
        yield from tally.count_held(self.owner.family().alive, self.owner.stage if is_staged else None)

    def conclude(self, tally: "Tally", authorship: "Authorship") -> None:
        if self.old is None:  # the files that have changed cannot have grown by more than the disk has
            room_taken = self.gauge.level - self.first_level - tally.new - tally.new_entries * INODE_BYTES
            self.old = tally.old - max(min(tally.changed, room_taken), 0)
        seen = tally.new + max(min(tally.old - self.old, tally.changed), 0)
        unseen = min(self.unseen.estimate(self.gauge.level, seen, tally.most_unseen), authorship.suspected)
        own = (
            authorship.share(seen, tally.unwritten, self.missed - self.first_growth)
            if tally.is_shared
            else seen
        )
        self.used, self.entries = (
            own + unseen,
            min(tally.new_entries, own // INODE_BYTES) + unseen // INODE_BYTES,
        )
        self.estimated = unseen

    def judge(self) -> str:
        """Why the sandbox must be stopped, if it must."""
        is_short, lacks_inodes = self.host.free < self.short, self.host.free_inodes < self.short_inodes
        self.used_when_short = min(self.used_when_short, self.used) if is_short else math.inf
        self.entries_when_short = min(self.entries_when_short, self.entries) if lacks_inodes else math.inf
        self.tolerated = min(self.tolerated, self.used + SLACK)
        if self.counted() > self.limit and self.host.free < self.reserve and self.used > self.tolerated:
            where = "the host's disks" if self.stated else self.describe()
            said = (
                f"added {format_size(self.counted())} to {where}, over its limit of {format_size(self.limit)}"
            )
            if self.estimated > SLACK:
                said += f". Some files cannot be read, so {format_size(self.estimated)} is an estimate"
            return f"{said}. {REMEDY}"
        if self.used - self.used_when_short > self.allowance():
            return self.filling(self.free())
        if self.entries - self.entries_when_short > self.inode_allowance():
            return self.filling(f"{self.host.free_inodes} inodes")
        return ""

    def stop(self, cause: str, authorship: "Authorship") -> Iterator[None]:
        """The sandbox lives on. What it has left is no reason to stop the command that cleans up."""
        self.is_wanted = True  # holds the result back, or the next command could be killed too
        self.owner.note("disk", f"The sandbox was stopped because it {cause}")
        killed = self.owner.kill_all()
        deadline = time.monotonic() + DYING_SECONDS
        while killed & {process.pid for process in self.owner.family().alive} and time.monotonic() < deadline:
            time.sleep(0.001)
            yield
        yield from self.measure(authorship)
        self.tolerated = self.used + SLACK
        self.used_when_short = self.entries_when_short = math.inf
        self.judge()

    def filling(self, left: str) -> str:
        return f"was filling {self.describe()}, which had {left} left. {ON_FULL}"

    def describe(self) -> str:
        return f"the disk of {self.disk.places[0].path}"

    def free(self) -> str:
        return format_size(int(self.host.free))
