"""Reports git control files that a run made or changed. Those that existed before it are protected."""

import os
import time

from fumehood.supervisor.plan import Plan
from fumehood.supervisor.planning.git import control_files

CLOCK_REALTIME_COARSE = 5  # the clock that stamps files


class GitWatch:
    def __init__(self, plan: Plan) -> None:
        self.git_dirs = plan.git_dirs
        self.workspace = plan.workspace if plan.mode == "workspace-write" else None
        self.began = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        self.searched = False
        self.files = self.look(nested=False)

    def look(self, nested: bool) -> dict[str, tuple[int, ...]]:
        if not self.git_dirs and not self.workspace:
            return {}
        return control_files(self.git_dirs, self.workspace, nested=nested)

    def warnings(self, final: bool) -> list[str]:
        """The search for nested repositories takes milliseconds, so it waits for the sandbox's end."""
        if self.searched:
            return []
        before, self.files = self.files, self.look(nested=False)
        changed = {path for path, signature in self.files.items() if before.get(path) != signature}
        if final:
            self.searched = True
            nested = self.look(nested=True).items()
            changed |= {
                path for path, (*_, ctime) in nested if ctime >= self.began and path not in self.files
            }
        paths = (os.fsencode(path).decode(errors="replace") for path in sorted(changed))
        return [
            f"git control file {path} is new or changed: read it before you run git there" for path in paths
        ]
