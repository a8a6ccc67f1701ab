"""What 1,000 idle sandboxes cost, and a launch beside them.

Each idle sandbox has a git repository and no gateway, and has run one command. Pss is the growth of the
caller and its descendants, and "all memory" the fall in MemAvailable, each over 1,000.
"""

import os
import re
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import fumehood
from bench.harness import Comparison, burst, in_new_process, spawn, succeeded
from bench.launch import launch
from bench.machine import wait_for_quiet

COUNT, ROUNDS, LAUNCHES, WATCH_SECONDS = 1000, 2, 200, 2


def family(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [child for task in tasks for child in (task / "children").read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def megabytes(file, field):
    return int(re.search(rf"^{field}:\s*(\d+)", Path(file).read_text(), re.M)[1]) * 1024 / 1e6


def pss():
    """Of the caller, the supervisor, the launcher and every init."""
    return sum(megabytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in family(os.getpid()))


def cpu_percent(pid):
    def seconds():
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    before = seconds()
    time.sleep(WATCH_SECONDS)
    return (seconds() - before) / WATCH_SECONDS * 100


def alone(workspace):
    burst(partial(launch, workspace))  # starts the supervisor
    wait_for_quiet()
    return burst(partial(launch, workspace), LAUNCHES)


def beside(workspace, repository):
    burst(partial(launch, workspace))
    wait_for_quiet()
    ours, available = pss(), megabytes("/proc/meminfo", "MemAvailable")
    with ExitStack() as stack:
        boxes = []
        for _ in range(COUNT):
            boxes.append(stack.enter_context(fumehood.Sandbox(workspace=repository)))
            succeeded(boxes[-1].run(["true"]))
        costs = {
            "cpu": cpu_percent(boxes[0].handle.link.pid),
            "pss": (pss() - ours) / COUNT,
            "all": (available - megabytes("/proc/meminfo", "MemAvailable")) / COUNT,
        }
        times = burst(partial(launch, workspace), LAUNCHES)
        for box in boxes[:: COUNT // 10]:  # one that had ended would cost nothing
            succeeded(box.run(["true"]))
    return times, costs


def comparisons(folder):
    workspace, repository = folder / "workspace", folder / "repository"
    workspace.mkdir()
    spawn(["git", "init", "-q", repository])  # whose control files are protected, and so watched
    costs = []

    def crowded():
        times, cost = in_new_process(beside, workspace, repository)
        costs.append(cost)
        return times

    def recorded(name):
        if not costs:
            raise RuntimeError("see the launch beside them")
        return [cost[name] for cost in costs]

    contenders = {"beside them": crowded, "alone": partial(in_new_process, alone, workspace)}
    title = f"A launch beside {COUNT:,} idle sandboxes"
    yield Comparison(title, contenders, {"alone": 1.3}, ROUNDS, unit="ms", warm_up=False)
    for name, title, targets, unit in (
        ("pss", "Pss for each idle sandbox", {None: 2}, "MB"),
        ("all", "All memory for each, the kernel's included", {}, "MB"),
        ("cpu", "The supervisor's use of one core while they idle", {}, "%"),
    ):
        yield Comparison(title, {"fumehood": partial(recorded, name)}, targets, 1, unit=unit, warm_up=False)
