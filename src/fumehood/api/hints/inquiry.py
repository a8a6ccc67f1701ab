"""The inquiry into one command: what its paths led to inside, and what the host has there."""

import os
from functools import cached_property
from typing import NamedTuple

from fumehood.api.hints.caution import TOO_BROAD, concern
from fumehood.api.hints.context import HintContext
from fumehood.ipc.messages import Execute
from fumehood.planner.grants import caller_home
from fumehood.planner.refusals import Refusals
from fumehood.planner.trusted import read_by_secret_commands
from fumehood.planner.view import GONE, Place

MAX_PATH = 1024  # characters
MAX_DEPTH = 48
MAX_LOOKUPS = 256  # of paths, for one command
SERVICE_SECRET = "CREDENTIALS: a service's secret comes from it"


class Hint(NamedTuple):
    fact: str
    remedy: str
    caution: str = ""
    path: str = ""  # that it is about, inside

    def without_risky_grant(self) -> "Hint":
        """For a name that only the output gave: offers no flag that grants a secret or a broad folder."""
        if not (self.remedy.startswith("add --") and self.caution.startswith(("CREDENTIALS", TOO_BROAD))):
            return self
        option = self.remedy.split()[1]
        advice = f"use {option} only for what the command may have"
        return self._replace(remedy=f"do that step outside, or through a service; {advice}")

    def without_secret_grant(self) -> "Hint":
        """No grant shows the file that a service's secret comes from."""
        if self.caution != SERVICE_SECRET or not self.remedy.startswith("add --"):
            return self
        return self._replace(remedy="do that step outside, or have the command call the service")


class Inquiry:
    def __init__(self, context: HintContext, request: Execute, sandbox_id: str, exit_code: int) -> None:
        self.plan, self.policy, self.state = (
            context.plan.for_sandbox(sandbox_id),
            context.policy,
            context.state,
        )
        self.outside, self.blind = context.environ, context.blind
        self.exit_code, self.cwd = exit_code, os.fsdecode(request.cwd)
        self.inside = {os.fsdecode(k): os.fsdecode(v) for k, v in (self.plan.env | request.env).items()}
        self.home = os.fsdecode(self.plan.env[b"HOME"])
        self.caller_home = caller_home(self.outside)
        self.secrets = [secret for service in self.policy.services.values() for secret in service.secrets()]
        self.lookups = 0

    @cached_property
    def refusals(self) -> Refusals:
        return Refusals(self.plan, self.state, blind=self.blind, with_probes=True)

    def absolute(self, name: str) -> str:
        return os.path.join(self.cwd, self.home + name[1:] if name.startswith("~/") else name)

    def place(self, name: str, follow: bool = True) -> Place | None:
        self.lookups += 1
        if self.lookups > MAX_LOOKUPS or len(name) > MAX_PATH or name.count("/") > MAX_DEPTH or "\0" in name:
            return None
        path = self.absolute(name)
        if not self.plan.has_namespaces:  # the workload follows the host's own symlinks
            path = os.path.realpath(path)
        return self.refusals.view.resolve(path, follow, GONE)

    def has(self, path: str) -> bool:
        """Whether the command could use what the host has at this path."""
        if not (place := self.place(path)) or place.mount.target in self.refusals.hidden:
            return False
        is_from_host = place.mount.kind in ("system", "read", "write", "stage", "protect")
        return is_from_host and os.path.exists(place.host or "")

    def caution(self, path: str, writing: bool = False) -> str:
        """The risk in granting the path. The workload chose it, so every remedy must carry this."""
        files = [os.path.realpath(os.path.expanduser(one.file)) for one in self.secrets if one.file]
        if os.path.realpath(path) in (*files, *read_by_secret_commands(self.policy)):
            return SERVICE_SECRET
        return concern(path, writing=writing, workspace=self.plan.workspace)
