"""The memory of the gateway that serves this process: its supervisor, its brokers and its fronts."""

import os
import re
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


def gateway_processes():
    """{pid: "supervisor", "broker" or "front"}, among our descendants only."""
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    found, pending = {}, [os.getpid()]
    while pending:
        for pid in children.pop(pending.pop(), []):
            pending.append(pid)
            with suppress(OSError):
                title = Path(f"/proc/{pid}/cmdline").read_bytes()
                if part := re.match(rb"fumehood-(front|broker)", title):
                    found[pid] = part[1].decode()
                elif re.search(rb"fumehood[-.]supervisor", title):
                    found[pid] = "supervisor"
    if set(found.values()) != {"supervisor", "broker", "front"}:
        raise RuntimeError(f"expected a supervisor, a broker and a front, found {found}")
    return found


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


@contextmanager
def growth_below(limit):
    """Fails if the gateway grows by `limit` MB at any time in the block, or one of its processes ends.

    Sampled, because the supervisor's own high-water mark covers earlier tests too.
    """
    pids, done = gateway_processes(), threading.Event()

    def resident():
        return sum(megabytes(pid, "VmRSS") for pid in pids)

    def watch():
        while not done.wait(0.02):
            samples.append(resident())

    samples = [resident()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    growth = max(*samples, resident()) - samples[0]
    assert growth < limit, f"the gateway grew by {growth:.0f} MB"
