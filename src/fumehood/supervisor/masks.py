"""Notices when the host replaces or moves a hidden or protected path, which takes its mask away."""

import os
import select
from collections.abc import Callable

from fumehood.evidence.kernel_state import read_mounts
from fumehood.supervisor.plan import HOME, Plan
from fumehood.supervisor.reactor import Reactor


def identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


class Masks:
    """Made before the mounts are, so that no change falls between the two."""

    def __init__(self, plan: Plan, reactor: Reactor, on_loss: Callable[[str], None]) -> None:
        self.reactor = reactor
        self.on_loss = on_loss
        self.fd = -1
        home = next((m.source for m in plan.mounts if m.target == HOME and m.source), HOME)
        writable = tuple(m.target + "/" for m in plan.mounts if m.kind == "write")
        self.targets = {
            m.target
            for m in plan.mounts
            if (m.kind in ("hide", "protect", "pin") and not m.target.startswith("/proc/"))
            or (m.kind == "read" and m.target.startswith(writable))
        }
        # What the host does to its own files cannot reach a copy of them.
        exposed = [
            t for t in self.targets if plan.staging != "copy" or not t.startswith(plan.workspace + "/")
        ]
        paths = (home + t[len(HOME) :] if t.startswith(HOME + "/") else t for t in exposed)
        self.identities = {path: identity(path) for path in paths}

    def watch(self, pid: int) -> None:
        """The kernel tells at once of a mount that went. One that moved with its file is left to `check`."""
        if self.targets:
            self.pid = pid
            self.fd = os.open(f"/proc/{pid}/mountinfo", os.O_RDONLY)
            # Always readable, so each edge is a change. EPOLLPRI would be used up by an outer event loop.
            self.reactor.watch(self.fd, self.check_mounts, select.EPOLLIN | select.EPOLLET)

    def check_mounts(self) -> None:
        try:
            gone = self.targets - {mount["target"] for mount in read_mounts(self.pid)}
        except (FileNotFoundError, ProcessLookupError):
            return  # init has ended
        except OSError:
            gone = self.targets
        if gone:
            self.on_loss(min(gone))

    def check(self) -> None:
        for path, before in self.identities.items():
            if identity(path) != before:
                return self.on_loss(path)

    def close(self) -> None:
        self.identities = {}
        if self.fd >= 0:
            self.reactor.unwatch(self.fd)
            os.close(self.fd)
            self.fd = -1
