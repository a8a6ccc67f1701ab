"""The check before the first command: what the kernel says of init must be what the plan asked for."""

import binascii
import functools
import os
from typing import Any

from fumehood.errors import SetupError
from fumehood.ipc.messages import Ready
from fumehood.ipc.plan import Plan
from fumehood.kernel import namespaces, privileges, procfs
from fumehood.launch import filters
from fumehood.machine.cgroups import Enforcer

INIT_DESCRIPTORS = 5  # /dev/null three times, the socket to the supervisor, and its own OOM score


@functools.cache
def own_state() -> tuple[dict[str, int], int]:
    """The supervisor's namespaces, and how many seccomp filters the host has already put on it."""
    identities = dict(zip(namespaces.FLAGS, namespaces.identities(), strict=True))
    return identities, int(procfs.read_status("self")["Seccomp_filters"])


@functools.cache
def seccomp_program() -> str:
    """The launcher's filter, in base64: the same rules for the same user compile to the same bytes.

    The kernel shows an installed program only to a privileged tracer.
    """
    return binascii.b2a_base64(filters.workload_filter(os.geteuid() == 0), newline=False).decode()


def with_reports(
    state: dict[str, Any], pid: int, ready: Ready, plan: Plan, enforcer: Enforcer
) -> dict[str, Any]:
    """Adds what only init can see, and the limits, to what was read from outside."""
    state["seccomp"]["enforced"] = bool(ready.seccomp_refuses)
    host = os.uname()
    return state | {
        "isolation": plan.isolation,
        "kernel": host.release,
        "machine": host.machine,
        "network": plan.network,
        "namespaces": {
            name: {"id": getattr(ready, name), "private": getattr(ready, name) != ours}
            for name, ours in own_state()[0].items()
        },
        "securebits_locked": ready.securebits == privileges.LOCKED_SECUREBITS,
        "init_traceable": bool(ready.dumpable),
        "landlock": {"abi": ready.landlock_abi, "enforced": bool(ready.landlock_refuses)},
        "limits": enforcer.verify(pid),
    }


def refuse_if(found: list[str]) -> None:
    if found:
        raise SetupError(
            "the kernel's state differs from the plan: " + "; ".join(found[:5]),
            remedy="try again if the host's files were changing; otherwise run `fumehood doctor`",
        )


def read_back(pid: int, ready: Ready, plan: Plan, enforcer: Enforcer, sandbox_id: str = "") -> dict[str, Any]:
    state = with_reports(procfs.read_process(pid), pid, ready, plan, enforcer)
    state["seccomp_program"] = seccomp_program()
    state["stray_descriptors"] = ready.descriptors - INIT_DESCRIPTORS
    planned = {mount.target: mount.kind for mount in plan.mounts}
    found = list(procfs.mismatches(state, planned, own_state()[1] + 1 + plan.watch))
    if plan.staging:
        found += procfs.stage_mismatches(pid, plan.workspace, plan.staging == "overlay", sandbox_id)
    if state["uid"] != plan.uid:
        found.append("the caller has changed its user since the supervisor started")
    if "processes" in planned.values() and privileges.is_root():
        found.append("/proc is writable, and the caller owns its files")
    refuse_if(found)
    planned.setdefault("/", "frame")
    for mount in state["mounts"]:
        base = mount["target"]
        while base not in planned:  # a mount of the host's, which came along with the tree that it lies in
            base = os.path.dirname(base)
        mount["kind"] = planned[base]
    return state
