"""Where a sandbox can write on the host, disk by disk, and how much of each disk it gets by default."""

import os
import re
import select
from functools import cache
from typing import NamedTuple

from fumehood.ipc.plan import Plan

MIB, GIB = 1 << 20, 1 << 30
RESERVE = 2 * GIB  # that the default leaves free: room for a fast writer's overshoot, and for the host
BOUNDLESS = 1 << 50  # the room in a file system that has no size
IN_MEMORY = (b"tmpfs", b"ramfs", b"devtmpfs")


class WritablePath(NamedTuple):
    path: str
    is_private: bool  # nobody else writes there


class Disk(NamedTuple):
    device: int
    places: list[WritablePath]
    is_in_memory: bool


class MountTable:
    """The host's mount points, read again only when the kernel says that they have changed."""

    def __init__(self) -> None:
        self.fd = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self.changes = select.poll()
        self.changes.register(self.fd, select.POLLPRI)
        self.writable: set[str] = set()
        self.points: set[str] = set()
        self.in_memory: set[int] = set()  # devices
        self.read()

    def refreshed(self) -> "MountTable":
        if self.changes.poll(0):
            self.read()
        return self

    def read(self) -> None:
        os.lseek(self.fd, 0, os.SEEK_SET)
        text = b"".join(iter(lambda: os.read(self.fd, 65536), b""))
        is_writable, self.in_memory = {}, set()
        for fields in (line.split(b" ") for line in text.split(b"\n")[:-1]):
            point = re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
            is_writable[os.fsdecode(point)] = fields[5].startswith(b"rw") and fields[-3] != b"autofs"
            if fields[-3] in IN_MEMORY:
                self.in_memory.add(os.makedev(*map(int, fields[2].split(b":"))))
        self.points = set(is_writable)
        self.writable = {point for point in is_writable if is_writable[point]}


@cache
def host_mounts() -> MountTable:
    return MountTable()


def default_room(path: str, memory: float | None) -> int:
    """What the default lets a sandbox add to the disk that holds the path, or would hold it."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    found = os.statvfs(path)
    room = room_in(found.f_bavail * found.f_frsize if found.f_blocks else BOUNDLESS)
    if memory and memory < room and os.stat(path).st_dev in host_mounts().refreshed().in_memory:
        return int(memory)
    return room


def room_in(free: int) -> int:
    """Rounded down to four binary digits, so that it stays the same from one run to the next."""
    room = max(free - RESERVE, free // 2, MIB)
    spare_digits = room.bit_length() - 4
    return room >> spare_digits << spare_digits


def short_of_room(free: int) -> int:
    """The free space below which a disk that began with `free` counts as nearly full."""
    return min(max(free - room_in(free), 0) // 2, RESERVE)


def main_place(plan: Plan, state: str) -> str:
    """The path on whose disk the default limit's value is worked out."""
    grants = [mount.source for mount in plan.mounts if mount.kind == "write"]
    if plan.staging or not grants:
        return state
    return plan.workspace if plan.workspace in grants else grants[0]


def read_only(plan: Plan) -> set[str]:
    """Folders inside writable ones, in which only others can write."""
    kinds = ("hide", "protect", "read", "stand_in", "shadow")
    return {m.target for m in plan.mounts if m.is_dir and m.kind in kinds}


def writable_disks(plan: Plan, own_folders: list[str], mounts: MountTable) -> list[Disk]:
    grants = [mount.source for mount in plan.mounts if mount.kind == "write"]
    beneath = tuple(f"{grant.rstrip('/')}/" for grant in grants)
    closed = tuple(f"{folder}/" for folder in read_only(plan))
    grants += [p for p in mounts.writable if p.startswith(beneath) and not f"{p}/".startswith(closed)]
    found: dict[int, Disk] = {}
    shared = [WritablePath(path, is_private=False) for path in grants]
    for place in shared + [WritablePath(path, is_private=True) for path in own_folders]:
        try:
            device = os.stat(place.path).st_dev
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # nor can the sandbox reach it
            continue
        found.setdefault(device, Disk(device, [], device in mounts.in_memory)).places.append(place)
    return list(found.values())
