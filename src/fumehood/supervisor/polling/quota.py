"""How much a sandbox may add to one disk: its limit, and less once the disk is short of room."""

import math
import os
from typing import NamedTuple

from fumehood.machine.disks import BOUNDLESS, MIB, room_in, short_of_room
from fumehood.model import format_size

ENTRY_BYTES = 4096  # the least that a file counts for: an empty one takes an inode and a name
RESERVE_INODES = 100_000
LEAST_STEP = MIB // 8  # of the disk's growth between two checks
MEMORY_STEPS = 16  # files in memory count against the memory limit too, so they are measured on the way
LITTLE, FEW = 16 * MIB, 64  # bytes and files that a sandbox may add however short of room the disk is
SLACK = MIB // 4  # that a command may add after a stop, so that it can clean up
OVER = "Delete what is not needed, or set limits.disk (--disk) to a larger size or to none."
FULL = "Make room on that disk, or set limits.disk (--disk) to none."


class Use(NamedTuple):
    size: int = 0
    entries: int = 0
    estimated: int = 0  # the part of `size` that could not be measured


class HostDisk:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_PATH)
        self.free = self.free_inodes = BOUNDLESS

    def read(self) -> int:
        found = os.statvfs(self.fd)
        self.free = found.f_bavail * found.f_frsize if found.f_blocks else BOUNDLESS
        self.free_inodes = found.f_favail if found.f_files else BOUNDLESS
        inodes = found.f_files - found.f_ffree
        return (found.f_blocks - found.f_bfree) * found.f_frsize + inodes * ENTRY_BYTES

    def close(self) -> None:
        os.close(self.fd)


class Quota:
    """A stated limit is for all disks together. The default is for each, from the room that it had."""

    def __init__(self, host: HostDisk, path: str, stated: int | None, most: float) -> None:
        self.host, self.path, self.is_stated = host, path, bool(stated)
        room = room_in(host.free)
        self.limit = stated or int(min(room, most))
        # Deleting what was there before makes room, which the default lets the sandbox use.
        self.reserve = math.inf if stated or most < room else host.free - room
        # Beneath these the disk is short of room, which several sandboxes together can bring about.
        self.short = short_of_room(host.free)
        self.short_inodes = min(host.free_inodes // 2, RESERVE_INODES)
        self.little = min(max(self.short // 8, 2 * LEAST_STEP), LITTLE)
        self.step = most / MEMORY_STEPS
        self.use = Use()
        self.size_when_short = self.entries_when_short = math.inf
        self.tolerated = 0  # what the last stop left

    def headroom(self, elsewhere: int, disks: int) -> int:
        """How much the sandbox can add before there is anything to decide."""
        host, use = self.host, self.use
        to_limit = (self.limit - use.size - elsewhere) / disks if self.is_stated else self.limit - use.size
        to_limit = max(to_limit, self.tolerated - use.size, host.free - self.reserve)
        to_short: float = host.free - self.short
        if self.size_when_short < math.inf:
            to_short = self.size_when_short + self.allowance() - use.size
        inodes: float = host.free_inodes - self.short_inodes
        if self.entries_when_short < math.inf:
            inodes = self.entries_when_short + self.inode_allowance() - use.entries
        return int(max(min(to_limit, to_short, inodes * ENTRY_BYTES, self.step), LEAST_STEP))

    def allowance(self) -> int:
        """What a sandbox may add to a nearly full disk: a share, so that many together cannot fill it."""
        return max(self.host.free // 4, self.little)

    def inode_allowance(self) -> int:
        return max(self.host.free_inodes // 4, FEW)

    def record(self, use: Use) -> None:
        is_short, lacks_inodes = self.host.free < self.short, self.host.free_inodes < self.short_inodes
        self.size_when_short = min(self.size_when_short, use.size) if is_short else math.inf
        self.entries_when_short = min(self.entries_when_short, use.entries) if lacks_inodes else math.inf
        self.use, self.tolerated = use, min(self.tolerated, use.size + SLACK)

    def tolerate_current_use(self) -> None:
        """After a stop, so that the files it left do not also stop the command that removes them."""
        self.tolerated = self.use.size + SLACK
        self.size_when_short = self.entries_when_short = math.inf
        self.record(self.use)

    def breach(self, use: Use, elsewhere: int) -> str:
        """Why a sandbox that has this much must be stopped, if it must."""
        total = use.size + elsewhere * self.is_stated
        if total > self.limit and self.host.free < self.reserve and use.size > self.tolerated:
            where = "the host's disks" if self.is_stated else f"the disk of {self.path}"
            said = f"added {format_size(total)} to {where}, over its limit of {format_size(self.limit)}."
            if use.estimated > SLACK:
                said += f" Some of its files cannot be read, so {format_size(use.estimated)} is an estimate."
            return f"{said} {OVER}"
        if self.host.free < self.short and use.size - self.size_when_short > self.allowance():
            return self.describe_filling(format_size(self.host.free))
        if (
            self.host.free_inodes < self.short_inodes
            and use.entries - self.entries_when_short > self.inode_allowance()
        ):
            return self.describe_filling(f"{self.host.free_inodes} inodes")
        return ""

    def breach_during_walk(self, size: int, entries: int) -> str:
        """As `breach`, for what was added since a walk began. The disk could fill before a long walk ends."""
        if self.host.free < self.short and size > max(self.host.free, self.little):
            return self.describe_filling(format_size(self.host.free))
        if self.host.free_inodes < self.short_inodes and entries > max(self.host.free_inodes, FEW):
            return self.describe_filling(f"{self.host.free_inodes} inodes")
        return ""

    def describe_filling(self, left: str) -> str:
        return f"was filling the disk of {self.path}, which had {left} left. {FULL}"
