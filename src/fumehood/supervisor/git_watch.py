"""Reports git control files that a run made or changed. Those that existed before it are protected."""

import os
import time

from fumehood.supervisor.plan import Plan
from fumehood.supervisor.planning.git import control_files
from fumehood.supervisor.planning.host import Host

CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
MAX_WARNINGS = 50
# The workload decides what there is to read, and the supervisor's other sandboxes wait meanwhile.
MAX_CPU_SECONDS = 0.5
MAX_CONFIG_BYTES = 512 * 1024
CUT_SHORT = "there were too many git files to look over: check hooks and config before you run git there"


class CutShort(Exception):
    pass


class BoundedHost(Host):
    def __init__(self) -> None:
        super().__init__()
        self.deadline = time.thread_time() + MAX_CPU_SECONDS
        self.unread = MAX_CONFIG_BYTES

    def lstat(self, path: str) -> os.stat_result | None:
        if time.thread_time() > self.deadline:
            raise CutShort
        return super().lstat(path)

    def read(self, path: str) -> bytes:
        content = super().read(path)
        self.unread -= len(content)
        if self.unread < 0:
            raise CutShort
        return content


class GitWatch:
    def __init__(self, plan: Plan) -> None:
        self.git_dirs = plan.git_dirs
        self.workspace = plan.workspace if plan.mode == "workspace-write" else None
        self.began = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        self.finished = self.cut_short = False
        self.files = self.look(0)

    def look(self, folders: int) -> dict[str, tuple[int, ...]]:
        if not self.git_dirs and not self.workspace:
            return {}
        if not folders and not self.git_dirs and not os.path.lexists(f"{self.workspace}/.git"):
            return {}
        try:
            return control_files(self.git_dirs, self.workspace, folders, BoundedHost())
        except Exception:  # whatever the workload has put there, the user must hear that it was not read
            self.cut_short = True
            return {}

    def warnings(self, final: bool) -> list[str]:
        """The search for nested repositories waits for the end, and is wider after a longer run."""
        if self.finished:
            return []
        before, self.files = self.files, self.look(0)
        changed = {path for path, signature in self.files.items() if before.get(path) != signature}
        if final:
            self.finished = True
            seconds = max(time.time_ns() - self.began, 0) / 1e9
            nested = self.look(min(200 + int(seconds * 1000), 3000)).items()
            changed |= {
                path for path, (*_, ctime) in nested if ctime >= self.began and path not in self.files
            }
        paths = [os.fsencode(path).decode(errors="replace") for path in sorted(changed)]
        found = [f"git control file {p} is new or changed: read it before you run git there" for p in paths]
        if len(found) > MAX_WARNINGS:
            found[MAX_WARNINGS:] = [f"and {len(found) - MAX_WARNINGS} more git control files"]
        cut_short, self.cut_short = self.cut_short, False
        return [*found, CUT_SHORT] if cut_short else found
