"""What the figures were measured on, and whether anything else is using it."""

import os
import platform
import re
import time
from pathlib import Path

QUIET = 0.15  # of one core


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cgroup = 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1
    return (
        f"{'root' if os.geteuid() == 0 else 'an ordinary user'} on {len(os.sched_getaffinity(0))} cores "
        f"({model[1] if model else platform.machine()}), Linux {platform.release().partition('-')[0]}, "
        f"cgroup v{cgroup} and Python {platform.python_version()}"
    )


def busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def wait_for_quiet() -> bool:
    """The kernel frees namespaces and cgroups in the background. False if it is still busy after 5 s."""
    for _ in range(20):
        before = busy_seconds()
        time.sleep(0.25)
        if busy_seconds() - before < QUIET * 0.25:
            return True
    return False
