"""A sandbox's status file, which tells the workload what it may do and what was just refused."""

import os
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from fumehood.ipc.inside import STATUS_NAME
from fumehood.ipc.plan import Plan
from fumehood.model import Denial, Limit, timestamp
from fumehood.policy.network import Network
from fumehood.supervisor import status_text

MAX_REFUSALS = 16
# A version that the workload holds open stays in memory, which no limit of the sandbox's counts.
MAX_HELD = 4 << 20
DRAFT = ".draft"
# Such a refusal is recorded only if the host listens on the port, which the workload must not learn.
HOST_LISTENS = "the sandbox has its own localhost"


class StatusFile:
    """Each version is a new file that is renamed into place, so a reader never sees parts of two.

    `folder` is a descriptor, which this takes over. Inside, the same folder is read-only.
    """

    def __init__(self, folder: int, plan: Plan, limits: Mapping[str, Limit]) -> None:
        self._folder, self._plan, self._limits = folder, plan, limits
        self._granted = ""
        self._refusals: dict[str, tuple[str, int]] = {}  # when last, and how often; the newest is last
        self._total = 0
        self._least_free = 0

    def start(self, granted: str) -> None:
        """`granted` is from `status_text.describe`. Raises OSError if the file cannot be made."""
        if self._plan.has_namespaces:  # otherwise it is on a disk that the workload writes to
            self._least_free = self._free() - MAX_HELD
        self._granted = granted
        self._write()

    def follow(self, network: Network) -> None:
        """After the hosts or the ports have changed."""
        plan = replace(self._plan, publish=network.publish, unlisted=network.unlisted)
        self._granted = status_text.describe(plan, network.allow, self._limits)
        self._update()

    def note(self, denial: Denial) -> None:
        if denial.reason.startswith(HOST_LISTENS):
            return
        line = status_text.refusal(denial)
        _, count = self._refusals.pop(line, ("", 0))
        self._refusals[line] = timestamp()[:19] + "Z", count + 1
        if len(self._refusals) > MAX_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        self._total += 1
        self._update()

    def close(self) -> None:
        if self._folder >= 0:
            os.close(self._folder)
            self._folder = -1

    def _update(self) -> None:
        """A failed write is ignored: the refusal holds anyway, and the next version lists it."""
        with suppress(OSError):
            if self._folder >= 0 and self._free() >= self._least_free:
                self._write()

    def _free(self) -> int:
        disk = os.fstatvfs(self._folder)
        return disk.f_bfree * disk.f_frsize

    def _write(self) -> None:
        lines = [
            f"{when} {line}" + f" ({count} times)" * (count > 1)
            for line, (when, count) in self._refusals.items()
        ]
        title = f"Refused ({self._total} in all; the newest is last)" if lines else "Refused"
        text = f"{self._granted}{status_text.section(title, lines)}\n".encode()
        fd = os.open(DRAFT, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444, dir_fd=self._folder)
        try:
            while text:
                text = text[os.write(fd, text) :]
            os.rename(DRAFT, STATUS_NAME, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError:
            os.unlink(DRAFT, dir_fd=self._folder)
            raise
        finally:
            os.close(fd)
