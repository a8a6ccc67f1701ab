"""One call of fallocate can fill a disk between two checks, so the filter refuses one that would."""

import errno
import os
from contextlib import suppress

from fumehood.ipc.plan import Plan
from fumehood.kernel import seccomp
from fumehood.kernel.seccomp import AT_LEAST, EQUALS, ERRNO, If, Rule
from fumehood.machine import disks

MODE, LENGTH = 1, 3  # arguments
# Plain, ZERO_RANGE, UNSHARE_RANGE and WRITE_ZEROES, each with and without KEEP_SIZE. The rest free space.
ALLOCATING = [mode | keep_size for mode in (0, 0x10, 0x40, 0x80) for keep_size in (0, 1)]
LEAST = 16 * disks.MIB  # a filter cannot tell a file on the disk from one in memory
WHY = "no disk that the sandbox can write has that much to spare"


def filter_prefix(plan: Plan, state: str) -> bytes:
    """Code to go before the sandbox's seccomp program."""
    spare = []
    is_on_state_disk = plan.image is not None or (
        disks.main_place(plan, state) == state and bool(plan.staging or plan.private)
    )
    for disk in disks.writable_disks(
        plan, [state] if is_on_state_disk else [], disks.host_mounts().refreshed()
    ):
        with suppress(FileNotFoundError):
            found = os.statvfs(disk.places[0].path)
            free = found.f_bavail * found.f_frsize if found.f_blocks else disks.BOUNDLESS
            spare.append(free - disks.short_of_room(free))
    if not spare:
        return b""
    high, low = divmod(max(*spare, LEAST), 1 << 32)
    lengths = (
        [If(LENGTH, AT_LEAST, high + 1, high=True)],
        [If(LENGTH, EQUALS, high, high=True), If(LENGTH, AT_LEAST, low)],
    )
    allocates = If(MODE, EQUALS, *ALLOCATING)
    return b"".join(
        seccomp.prefix(Rule(ERRNO | errno.ENOSPC, "fallocate", allocates, *length, why=WHY))
        for length in lengths
    )
