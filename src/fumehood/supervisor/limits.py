"""Which mechanism holds each limit, and one sandbox's cgroups from making to removal."""

import errno
import fcntl
import functools
import os
import resource
from typing import Any, Protocol

from fumehood.errors import SetupError, UnsupportedError
from fumehood.ipc.plan import Plan
from fumehood.kernel import cgroup, privileges
from fumehood.kernel.cgroup import UNIFIED, Cgroup
from fumehood.model import Limit
from fumehood.supervisor import delegation
from fumehood.supervisor.polling import places

MIB = 1 << 20
PAGE = resource.getpagesize()
PERIOD = 100_000  # microseconds over which a CPU quota is counted; every new cgroup starts with it
CONTROLLER = {"memory": "memory", "cpus": "cpu", "processes": "pids"}
# Below these, init has no room or the kernel takes no quota. Above them, the kernel's counters end.
LEAST = {"memory": (4 * MIB, "4MiB"), "cpus": (0.01, "0.01"), "processes": (1, "1")}
MOST = {"memory": 1 << 62, "cpus": 1 << 20, "processes": (1 << 22) - 1}
RLIMITS = {"processes": (resource.RLIMIT_NPROC, "Max processes")}
POLLED = "polled"  # by `supervisor.polling`, so it can be overshot
SWAP_FILE = {1: "memory.memsw.limit_in_bytes", 2: "memory.swap.max"}
NO_LIMIT = Limit(None, "none")


class Stated(Protocol):
    """A policy's [limits]. None is "not stated"."""

    @property
    def memory(self) -> int | str | None: ...
    @property
    def cpus(self) -> float | str | None: ...
    @property
    def processes(self) -> int | str | None: ...
    @property
    def scratch(self) -> int | None: ...
    @property
    def output(self) -> int | None: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def lifetime(self) -> float | None: ...


def resolve_limits(stated: Stated, cgroup_root: str | None) -> dict[str, Limit]:
    """Each limit's value and mechanism. Refuses a stated limit that the kernel would not hold."""
    found = delegation.find(cgroup_root)
    memory, cpus = available()
    return {
        "memory": _resolve("memory", stated.memory, max(memory // 2 // MIB, 4) * MIB, found),
        "cpus": _resolve("cpus", stated.cpus, cpus, found),
        "processes": _resolve("processes", stated.processes, 4096, found),
        # Scratch files live in memory, so on a small host they get half of the default memory limit.
        "scratch": Limit(stated.scratch or min(4096, max(memory // 4 // MIB, 1)) * MIB, "tmpfs"),
        "output": Limit(16 * MIB if stated.output is None else stated.output, "supervisor"),
        "timeout": NO_LIMIT if stated.timeout is None else Limit(stated.timeout, "supervisor"),
        "lifetime": NO_LIMIT if stated.lifetime is None else Limit(stated.lifetime, "supervisor"),
    }


def disk_limit(stated: int | str | None, plan: Plan, state: str, memory: Limit) -> Limit:
    """The default is for each disk that the sandbox can write. The value is that of its workspace's."""
    if isinstance(stated, str):  # "none"
        return NO_LIMIT
    return Limit(stated or places.default_room(places.main_place(plan, state), memory.value), POLLED)


def _resolve(name: str, stated: float | str | None, default: float, found: delegation.Delegation) -> Limit:
    if isinstance(stated, str):  # "none"
        return NO_LIMIT
    value = default if stated is None else min(stated, MOST[name])
    if value < LEAST[name][0]:
        raise UnsupportedError(f"cannot limit {name} to {value}", f"set it to {LEAST[name][1]} or more")
    if parent := found.parents.get(CONTROLLER[name]):
        if name == "memory" and stated is not None and _swap_is_uncounted(parent):
            raise UnsupportedError(
                "cannot limit memory: this host swaps, and its cgroups do not count swap",
                "boot with swap accounting on (swapaccount=1), turn swap off, or leave the limit out",
            )
        return Limit(value, f"cgroup-v{parent.version}")
    # A poll can be overshot: good enough to protect the host, but not the cap that a policy means.
    if name == "memory" and stated is None:
        return Limit(value, POLLED)
    if name == "processes" and _nproc_binds():
        hard = resource.getrlimit(RLIMITS[name][0])[1]
        return Limit(value if hard < 0 else min(value, hard - 1), "rlimit")
    if stated is None:
        return NO_LIMIT
    raise UnsupportedError(
        f"cannot limit {name} without the {CONTROLLER[name]} controller: {found.cause}",
        f"{found.remedy}; or leave the limit out",
    )


@functools.cache
def available() -> tuple[int, float]:
    """The bytes of memory and the CPUs that the host and the caller's own cgroups leave it."""
    memory = os.sysconf("SC_PHYS_PAGES") * PAGE
    cpus: float = len(os.sched_getaffinity(0))
    own = delegation.origin()
    for folder in {f for key in ("memory", "cpu", UNIFIED) if key in own for f in own[key].lineage()}:
        memory = min([memory, *_numbers(folder, "memory.max", "memory.limit_in_bytes")])
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # no quota is "max" or "-1", which leaves the period alone
            cpus = min(cpus, max(quota[0] * 100 // quota[1], 1) / 100)
    return memory, cpus


def _numbers(folder: str, *files: str) -> list[int]:
    paths = [path for file in files if os.access(path := f"{folder}/{file}", os.R_OK)]
    return [int(word) for path in paths for word in cgroup.read(path).split() if word.isdigit()]


def _swap_is_uncounted(parent: Cgroup) -> bool:
    if parent.version == 2 and not parent.has("cgroup.type"):
        return False  # the root shows no memory files; these kernels count swap whenever they have it
    if parent.has(SWAP_FILE[parent.version]):
        return False
    swaps = f"{cgroup.PROC}/swaps"
    return os.path.exists(swaps) and "\n" in cgroup.read(swaps)


def _nproc_binds() -> bool:
    """RLIMIT_NPROC is counted for each user namespace since Linux 5.14, and never for the host's root."""
    major, minor = os.uname().release.split(".")[:2]
    return not privileges.is_root() and (int(major), int(minor.partition("-")[0])) >= (5, 14)


class Enforcer:
    """One sandbox's cgroups and rlimits."""

    def __init__(self, sandbox_id: str, limits: dict[str, Limit], cgroup_root: str | None) -> None:
        self.folders: list[str] = []
        self.rlimits: list[tuple[int, int]] = []
        self._limits = limits
        self._groups: dict[str, Cgroup] = {}  # by limit; on v2 they are all one
        self._made: dict[str, Cgroup] = {}  # by folder
        self._written: list[tuple[Cgroup, str, str]] = []
        self._locks: list[int] = []
        parents = delegation.find(cgroup_root).parents
        try:
            for name, controller in CONTROLLER.items():
                if (value := limits[name].value) is None or limits[name].mechanism == POLLED:
                    continue
                value += name == "processes"  # init is not the workload's
                if limits[name].mechanism == "rlimit":
                    self.rlimits.append((RLIMITS[name][0], int(value)))
                else:
                    group = parents[controller].child(f"fumehood-{os.getpid()}-{sandbox_id}")
                    self._groups[name] = self._make(group)
                    self._limit(name, group, value)
        except OSError as error:
            self.remove()
            raise _failed("make", error) from None

    def _make(self, group: Cgroup) -> Cgroup:
        if group.folder not in self._made:
            os.mkdir(group.folder, 0o755)
            self._made[group.folder] = group
            self.folders.append(group.folder)
            # While it is empty, this keeps off a sweep from a PID namespace in which our pid means nothing.
            self._locks.append(os.open(group.folder, os.O_RDONLY))
            fcntl.flock(self._locks[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)
        return group

    def _limit(self, name: str, group: Cgroup, value: float) -> None:
        v1 = group.version == 1
        if name == "processes":
            self._set(group, "pids.max", int(value))
        elif name == "memory":
            size = int(value) // PAGE * PAGE  # as the kernel would round it
            self._set(group, "memory.limit_in_bytes" if v1 else "memory.max", size)
            try:
                self._set(group, SWAP_FILE[group.version], size if v1 else 0)  # v1 counts the two together
            except FileNotFoundError:  # where that matters, resolve_limits has refused a stated limit
                if v1:
                    self._set(group, "memory.swappiness", 0)
            if v1:  # a parent's "never kill" is inherited, and would leave a hog frozen for ever
                group.write("memory.oom_control", 0)
        elif not v1:
            self._set(group, "cpu.max", f"{round(value * PERIOD)} {PERIOD}")
        else:
            try:
                self._set(group, "cpu.cfs_quota_us", round(value * PERIOD))
            except OSError as error:
                if error.errno != errno.EINVAL:  # v1's way to say that an ancestor holds a tighter quota
                    raise

    def _set(self, group: Cgroup, file: str, value: int | str) -> None:
        group.write(file, value)
        self._written.append((group, file, str(value)))

    def open_joins(self) -> list[int]:
        """Init, while it has one thread, writes b"0" to each. The caller closes them."""
        joins: list[int] = []
        try:
            for group in self._made.values():
                joins.append(group.open_join())
        except OSError as error:
            for fd in joins:
                os.close(fd)
            raise _failed("open", error) from None
        return joins

    def verify(self, pid: int) -> dict[str, Any]:
        """What the kernel says holds for the process. Raises unless that is what was asked."""
        state: dict[str, Any] = {"cgroups": {}, "files": {}, "rlimits": {}}
        try:
            paths = cgroup.membership(pid) if self._groups else {}
            for name, group in self._groups.items():
                path = paths.get(CONTROLLER[name] if group.version == 1 else UNIFIED)
                state["cgroups"][CONTROLLER[name]] = _same(f"the {name} cgroup", path, group.path)
            for group, file, value in self._written:
                state["files"][file] = _same(file, group.read(file), value)
            table = cgroup.read(f"{cgroup.PROC}/{pid}/limits") if self.rlimits else ""
        except OSError as error:
            raise _failed("read back", error) from None
        for number, most in self.rlimits:
            name, label = next((name, row[1]) for name, row in RLIMITS.items() if row[0] == number)
            soft_and_hard = " ".join(table.partition(label)[2].split()[:2])
            _same(f"the {name} rlimit (soft, hard)", soft_and_hard, f"{most} {most}")
            state["rlimits"][name] = most
        self._unlock()
        return state

    def counters(self) -> dict[str, int]:
        """How often each limit has been hit so far, where a cgroup counts it."""
        counts = {}
        for name, group in self._groups.items():
            if name == "memory":
                source = ("memory.oom_control" if group.version == 1 else "memory.events", "oom_kill")
            elif name == "processes":
                source = ("pids.events", "max")
            elif (self._limits[name].value or 0) < available()[1]:
                source = ("cpu.stat", "nr_throttled")
            else:
                continue  # to use every CPU there is, is not to hit a limit
            try:
                counts[name] = group.count(*source)
            except (OSError, ValueError):
                continue
        return counts

    def peak_memory(self) -> int | None:
        """The most that the sandbox has held since it started, file cache included."""
        if (group := self._groups.get("memory")) is None:
            return None
        try:
            return int(group.read("memory.max_usage_in_bytes" if group.version == 1 else "memory.peak"))
        except OSError:
            return None

    def remove(self) -> bool:
        """False while a process is still inside: call again."""
        self._unlock()
        self._made = {folder: group for folder, group in self._made.items() if not group.remove()}
        return not self._made

    def _unlock(self) -> None:
        while self._locks:
            os.close(self._locks.pop())


def _same(what: str, found: str | None, wanted: str) -> str:
    if found != wanted:
        remedy = "see whether another program manages the caller's cgroups or limits; run `fumehood doctor`"
        raise SetupError(f"a limit did not take hold: {what} is {found}, not {wanted}", remedy)
    return wanted


def _failed(verb: str, error: OSError) -> SetupError:
    remedy = 'run `fumehood doctor`; to go without cgroups, set memory, cpus and processes to "none"'
    return SetupError(f"cannot {verb} the sandbox's limits: {error}", remedy)


def sweep(cgroup_root: str | None) -> None:
    """Removes the empty cgroups that a killed supervisor left behind."""
    try:
        found = delegation.find(cgroup_root)
    except SetupError:
        return  # the first launch reports it
    if found.pending and not cgroup_root:
        return  # systemd removes a scope with everything in it
    for parent in {group.folder: group for group in found.parents.values()}.values():
        for name in os.listdir(parent.folder):
            prefix, _, rest = name.partition("-")
            pid, _, sandbox_id = rest.partition("-")
            if prefix == "fumehood" and pid.isdigit() and sandbox_id and not os.path.exists(f"/proc/{pid}"):
                _remove_unless_locked(parent.child(name))


def _remove_unless_locked(group: Cgroup) -> None:
    try:
        fd = os.open(group.folder, os.O_RDONLY)
    except OSError:
        return
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        group.remove()
    except BlockingIOError:
        pass
    finally:
        os.close(fd)
