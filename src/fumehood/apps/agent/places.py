"""The project that an agent works on, its home, and the places that a workload may have written."""

import hashlib
import os
import re
import time
from collections.abc import Iterable

from fumehood.errors import PolicyError
from fumehood.ipc.plan import EPHEMERAL_WORKSPACE, HOME
from fumehood.planner.grants import account_home, caller_home
from fumehood.policy import Policy
from fumehood.workspace.files.host import Host, within, within_any
from fumehood.workspace.git.discovery import repository_top


class Places:
    def __init__(self, workspace: str, state: str, user: Policy) -> None:
        """`user` has what the user's policy and flags say about files."""
        try:
            self.workspace = os.path.realpath(workspace)
        except OSError:
            raise PolicyError("the current folder no longer exists", "change to one that does") from None
        homes = os.path.realpath(caller_home(os.environ)), account_home(os.geteuid())
        top = repository_top(self.workspace)
        # Neither a repository of dotfiles nor another user's, as in /tmp, joins many projects into one.
        is_project = top and Host().owned(top) and not any(within(home, top) for home in homes)
        self.project = top if is_project else self.workspace
        self.is_ephemeral = user.filesystem.mode == "ephemeral"
        self.written = [f"{state}/homes"]
        if not any(within(home, self.project) for home in homes):  # the planner never grants those
            self.written.append(self.project)
        self.add_grants(user)

    def add_grants(self, policy: Policy) -> None:
        entries = (os.path.join(self.workspace, os.path.expanduser(one)) for one in policy.filesystem.write)
        self.written += map(os.path.realpath, entries)

    def home_name(self, agent: str) -> str:
        digest = hashlib.sha256(os.fsencode(f"{agent}\0{self.project}")).hexdigest()[:12]
        words = f"{agent[:20]}-{os.path.basename(self.project)[:30]}"
        return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', words).strip('-_.') or 'agent'}-{digest}"

    def placeholders(self) -> dict[str, str]:
        return {
            "workspace": EPHEMERAL_WORKSPACE if self.is_ephemeral else self.workspace,
            "project": EPHEMERAL_WORKSPACE if self.is_ephemeral else self.project,
            "home": HOME,
            "now": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        }

    def is_writable(self, path: str) -> bool:
        """Whether a workload could change what the path leads to, or create it."""
        found = Host().trace(path)
        return any(within_any(one, self.written) for one in (os.path.realpath(path), *found.links))

    def require_trusted(self, what: str, paths: Iterable[str], remedy: str) -> None:
        for path in filter(self.is_writable, paths):
            raise PolicyError(f"{what} {path!r} is refused: a workload could have written it", remedy)
