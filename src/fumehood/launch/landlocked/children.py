"""Finds and kills a subreaper's children among the host's processes.

Only children are ever signalled. A child's number cannot pass to another process until its parent has reaped
it, and the parent has one thread. When a child dies its own children are adopted, and go in the next round.
"""

from __future__ import annotations

import os
import time

from fumehood.kernel.libc import prctl
from fumehood.launch.marks import SIGKILL, WALL, has_children, is_child

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

PR_SET_CHILD_SUBREAPER = 36
NEWEST = 64  # how many of the latest PIDs are tried besides the listing


class Children:
    """Makes this process a subreaper. It opens /proc, so it must be made before Landlock applies."""

    def __init__(self) -> None:
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        self.proc = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)
        self.loadavg = os.open("/proc/loadavg", os.O_RDONLY)
        if os.readlink("/proc/self") != str(os.getpid()):
            raise OSError(22, "/proc belongs to another PID namespace")

    def close(self) -> None:
        os.close(self.proc)
        os.close(self.loadavg)

    def __iter__(self) -> Iterator[int]:
        yield from filter(is_child, (int(name) for name in os.listdir(self.proc) if name.isdigit()))
        # A process that forks and exits over and over is gone before a listing is read.
        for _ in range(2):
            last = int(os.pread(self.loadavg, 128, 0).split()[-1])
            yield from filter(is_child, range(last, max(last - NEWEST, 1), -1))

    def kill_all(self, reap: Callable[[], object]) -> None:
        """Returns when waitid, and not just /proc, finds no child. `reap` must not block."""
        reap()
        while has_children():
            for pid in self:
                os.kill(pid, SIGKILL)
            time.sleep(0.0005)
            reap()


def reap_all() -> None:
    try:
        while os.waitpid(-1, os.WNOHANG | WALL)[0]:
            pass
    except ChildProcessError:
        pass
