"""Judges a process's cgroup limits."""

import os
from contextlib import suppress

from .finding import CONFINED, EXPOSED, PARTIAL, CannotTell, Finding
from .process import InspectedProcess, MountEntry, read

# axis: (controller, v1 files, v2 file, unit)
LIMITS = {
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.max", "bytes of memory"),
    "processes": ("pids", ("pids.max",), "pids.max", "processes"),
    "cpus": ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max", "CPUs"),
}


def cgroup_of(membership: str, controller: str) -> tuple[int, str]:
    rows = [line.split(":", 2) for line in membership.split("\n") if line]
    found = [(1, path) for _, names, path in rows if controller in names.split(",")]
    found += [(2, path) for _, names, path in rows if not names]
    if not found:
        raise CannotTell(f"the kernel lists no {controller} cgroup for it")
    return found[0]


def judge_limit(name: str, membership: str, seen: list[MountEntry], whole: bool, ours: str = "") -> Finding:
    """The tightest limit on the way up. `whole`: no namespace hides the top. `ours`: the inspector's."""
    controller, v1_files, v2_file, unit = LIMITS[name]
    version, path = cgroup_of(membership, controller)
    views = [m for m in seen if (m.type == "cgroup2" if version == 2 else controller in m.options)]
    views = [m for m in views if m.type.startswith("cgroup") and beneath(path, m.source)]
    if not views or ".." in path.split("/"):
        raise CannotTell(f"its {controller} cgroup is not mounted where the inspector can see it")
    view, found = min(views, key=lambda mount: len(mount.source)), []
    while True:
        folder = f"{view.path}/{path[len(view.source) :]}"
        os.stat(f"{folder}/cgroup.procs")  # so that a hidden cgroup is not taken for one without a limit
        with suppress(FileNotFoundError):  # the controller is off at this level
            words = " ".join(read(f"{folder}/{f}") for f in (v1_files if version == 1 else [v2_file])).split()
            if words[0] != "max" and 0 <= int(words[0]) < 1 << 62:
                found.append((int(words[0]) / int(words[1]) if name == "cpus" else int(words[0]), path))
        if path == view.source:
            break
        path = os.path.dirname(path)
    complete = whole and view.source == "/"
    if not found and not complete:
        raise CannotTell(f"no {controller} limit is visible, but the cgroups above are hidden")
    if not found:
        return Finding(EXPOSED, f"No cgroup limits its {name}.", {"version": version, "value": None})
    value, path = min(found, key=lambda pair: pair[0])
    facts = {"version": version, "value": value, "cgroup": path}
    sentence = f"cgroup v{version} allows at most {value:,} {unit}"
    if ours and beneath(cgroup_of(ours, controller)[1], path):
        return Finding(PARTIAL, f"It has no tighter limit than the inspector: {sentence} to both.", facts)
    return Finding(CONFINED, f"Its {sentence}.", facts)


def beneath(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def limit(name: str, process: InspectedProcess) -> Finding:
    inspector, whole = process.inspector, False
    with suppress(OSError, CannotTell):
        whole = inspector.shares("cgroup")
    ours = "" if process.is_inspector else read("cgroup", inspector.fd)
    return judge_limit(name, read("cgroup", process.fd), inspector.mounts, whole, ours)
