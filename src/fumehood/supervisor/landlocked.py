"""The supervisor's side of `isolation = "landlock"`: its launch, its limits and its read-back."""

import _socket
import binascii
import functools
import marshal
import os
from collections.abc import Callable
from typing import Any

from fumehood.ipc.messages import Ready
from fumehood.ipc.plan import Plan
from fumehood.kernel import procfs
from fumehood.launch.landlocked import SCOPED_ABI
from fumehood.launch.landlocked.filter import program
from fumehood.machine.cgroups import Enforcer
from fumehood.supervisor import read_back as checks
from fumehood.supervisor.startup import Startup
from fumehood.supervisor.status import StatusFile

# /dev/null three times, the socket to the supervisor, the keeper's pidfd, its OOM score, /proc and loadavg
INIT_DESCRIPTORS = 8


class KeeperStartup(Startup):
    def order(self) -> _socket.socket:
        return self.inits.launcher.order("keep", None)

    def build(self, layout: dict[str, Any]) -> None:
        assert self.ordered
        self.instruct(self.ordered, marshal.dumps(layout | spec(self.box.plan)))
        self.get_ready()

    def on_ready(self, ready: Ready, fds: list[int]) -> None:
        box = self.box
        assert box.enforcer
        box.status = StatusFile(os.open(f"{box.plan.private}/status", os.O_PATH), box.plan, box.limits)
        self.answer(read_back(box.pid, ready, box.plan, box.enforcer, box.journal.scrub))


def spec(plan: Plan) -> dict[str, Any]:
    grants = [(mount.kind, mount.target, mount.is_dir) for mount in plan.mounts]
    return {"private": plan.private, "grants": grants, "files": plan.files}


@functools.cache
def seccomp_program(abi: int) -> str:
    return binascii.b2a_base64(program(os.geteuid() == 0, abi >= SCOPED_ABI), newline=False).decode()


def read_back(
    pid: int, ready: Ready, plan: Plan, enforcer: Enforcer, scrub: Callable[[str], str]
) -> dict[str, Any]:
    """The kernel cannot list a Landlock ruleset, so `grants` is the plan's word. The rest is read back."""
    status = procfs.read_status(pid)
    uids = set(map(int, status["Uid"].split()))
    state = checks.with_reports(procfs.read_privileges(status), pid, ready, plan, enforcer)
    state |= {
        "pid": pid,
        "uid": min(uids),
        "host_uid": min(uids),
        "mounts": [],
        "grants": [{"kind": mount.kind, "target": scrub(mount.target)} for mount in plan.listed_mounts()],
        "seccomp_program": seccomp_program(ready.landlock_abi),
        "stray_descriptors": ready.descriptors - INIT_DESCRIPTORS,
    }
    # Only a privileged caller can empty the bounding set. Under no_new_privs it gives nothing.
    held = {name: bits for name, bits in state["capabilities"].items() if name != "bounding"}
    found = list(procfs.process_mismatches(state | {"capabilities": held}, checks.own_state()[1] + 1))
    if uids != {plan.uid}:
        found.append("the caller has changed its user since the supervisor started")
    checks.refuse_if(found)
    return state
