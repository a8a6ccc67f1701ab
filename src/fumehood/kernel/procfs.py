"""Reads a confined process's state back from the kernel, and compares it with what was asked for."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

PF_EXITING = 4
CAPABILITY_SETS = {
    "inheritable": "CapInh",
    "permitted": "CapPrm",
    "effective": "CapEff",
    "bounding": "CapBnd",
    "ambient": "CapAmb",
}
# Kinds of planned mount by what they must look like. A pin is as writable as what it lies on.
READ_ONLY = {
    "system",
    "device",
    "proc",
    "frame",
    "read",
    "protect",
    "hide",
    "stand_in",
    "tracked",
    "packaged",
}
HOST_TREES = {"system", "read", "write", "pin", "protect"}  # these bring the host's mounts beneath them along


def read_text(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 65536), b"")).decode(errors="replace")
    finally:
        os.close(fd)


def read_status(pid: int | str) -> dict[str, str]:
    lines = (line.partition(":\t") for line in read_text(f"/proc/{pid}/status").split("\n"))
    return {name: value for name, _, value in lines}


def is_childless(pid: int) -> bool:
    """For a process with one thread. False if the kernel does not say."""
    try:
        return not read_text(f"/proc/{pid}/task/{pid}/children")
    except OSError:
        return False


def is_exiting(pid: int) -> bool:
    try:
        return bool(int(read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()[6]) & PF_EXITING)
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)


def read_mounts(pid: int) -> list[dict[str, str]]:
    return [{"target": fields[4], "type": fields[-3], "options": fields[5]} for fields in _mount_table(pid)]


def _mount_table(pid: int) -> Iterator[list[str]]:
    for line in read_text(f"/proc/{pid}/mountinfo").split("\n")[:-1]:
        fields = line.split(" ")
        if "\\" in fields[4]:
            for escape in ("040", "011", "012", "134"):
                fields[4] = fields[4].replace("\\" + escape, chr(int(escape, 8)))
        yield fields


def read_process(pid: int) -> dict[str, Any]:
    """What anyone outside can read about the process."""
    status = read_status(pid)
    uid, outer_uid, count = map(int, read_text(f"/proc/{pid}/uid_map").split()[:3])
    return {
        "pid": pid,
        "uid": uid,
        "host_uid": outer_uid,
        "mapped_uids": count,
        **read_privileges(status),
        "mounts": read_mounts(pid),
    }


def read_privileges(status: Mapping[str, str]) -> dict[str, Any]:
    return {
        "capabilities": {name: status[field] for name, field in CAPABILITY_SETS.items()},
        "no_new_privs": status["NoNewPrivs"] == "1",
        "seccomp": {"mode": int(status["Seccomp"]), "filters": int(status["Seccomp_filters"])},
    }


def mismatches(state: Mapping[str, Any], planned: Mapping[str, str], filters: int) -> Iterator[str]:
    """Every way in which the state falls short. `planned` is the kind of each mount, by target."""
    yield from process_mismatches(state, filters)
    for name, namespace in state["namespaces"].items():
        if not namespace["private"] and (name, state["network"]) != ("net", "unmanaged"):
            yield f"the {name} namespace is the host's"
    if state["uid"] == 0 or state["mapped_uids"] != 1:
        yield "the user inside is root"
    if not state["securebits_locked"]:
        yield "securebits are not locked"
    yield from mount_mismatches(state["mounts"], planned)


def process_mismatches(state: Mapping[str, Any], filters: int) -> Iterator[str]:
    """What must hold with or without namespaces."""
    for name, bits in state["capabilities"].items():
        if int(bits, 16):
            yield f"the {name} capability set is {bits}"
    seccomp = state["seccomp"]
    required = {
        "no_new_privs is off": state["no_new_privs"],
        "init can be traced": not state["init_traceable"],
        "init holds a stray descriptor": state["stray_descriptors"] == 0,
        "Landlock is not in force": state["landlock"]["enforced"],
        "seccomp is not in force": (seccomp["mode"], seccomp["filters"], seccomp["enforced"])
        == (2, filters, True),
    }
    yield from (complaint for complaint, holds in required.items() if not holds)


def stage_mismatches(pid: int, workspace: str, overlay: bool, sandbox_id: str) -> Iterator[str]:
    """A writable workspace must be the stage, and not the host's own folder."""
    found = [fields for fields in _mount_table(pid) if fields[4] == workspace][-1:]
    if not any(
        fields[-3:-1] == ["overlay", "stage"] if overlay else fields[3].endswith(f"/{sandbox_id}/files")
        for fields in found
    ):
        yield f"{workspace} is not staged"


def mount_mismatches(mounts: list[dict[str, str]], planned: Mapping[str, str]) -> Iterator[str]:
    planned = {"/": "frame", **planned}
    seen = {mount["target"]: mount["options"] for mount in mounts}  # of two in one place, the upper counts
    if sum(mount["target"] == "/" for mount in mounts) != 1:
        yield "the root is not a single mount"
    for target in planned.keys() - seen.keys():
        yield f"{target} is not mounted"
    for target, options in seen.items():
        base = target
        while base not in planned:
            base = os.path.dirname(base)
        kind = planned[base]
        if base != target and kind in ("hide", "stand_in", "shadow"):
            continue  # a host mount that the mask covers
        if base != target and kind not in HOST_TREES:
            yield f"{target} is mounted, but is not in the plan"
        elif kind in READ_ONLY and not options.startswith("ro"):
            yield f"{target} is writable"
        elif "nosuid" not in options or ("nodev" not in options and kind not in ("device", "devpts")):
            yield f"{target} allows set-ID files or devices"
