"""How far a workload gets past a polled limit before it is stopped.

The host is `tests/support/small_host.py`: no cgroup, a default memory limit of 512 MiB, and a tmpfs as its
disk, which takes writes faster than most real ones. Each workload goes at full speed, up to five times the
limit. A memory hog counts in a file what it has touched. A writer's figure is what its files take in the end.
"""

import os
import struct
from contextlib import closing
from functools import partial

import fumehood
from bench.harness import Comparison
from tests.support.small_host import MIB, SmallHost, disk, python

LIMIT, DISK_LIMIT, ROUNDS = 512 * MIB, 128 * MIB, 7
COUNTER = "count = memoryview(mmap.mmap(os.open('count', os.O_RDWR), 0)).cast('q')"
PRIVATE = "kept.append(b'x' * M)"
SHARED = "kept.append(m := mmap.mmap(-1, M)); m[::4096] = bytes(256)"
MEMFD = "os.write(fd, block)"
WRITERS = {
    "one file": "head -c 640M /dev/zero > f",
    "two writers": "head -c 320M /dev/zero > f & head -c 320M /dev/zero > g; wait",
    "empty files": "seq 163840 | xargs touch",
    "fallocate": "for n in $(seq 13); do fallocate -l 50M $n; done",
}


def hog(step, processes=1):
    return python(
        COUNTER,
        "kept, fd, block = [], os.memfd_create('x'), bytes(M)",
        "import signal; signal.signal(signal.SIGCHLD, lambda *_: os._exit(1))",  # both end together
        f"own = int({processes} > 1 and not os.fork())",
        "ctypes.CDLL(None).prctl(1, 9, 0, 0, 0)",
        f"for _ in range({5 * LIMIT // MIB // processes}): {step}; count[own] += M",
        "time.sleep(60)",
    )


def past_memory(argv):
    with disk(MIB) as top:
        (counter := top / "workspace/count").write_bytes(bytes(16))
        result = fumehood.run(argv, workspace=top / "workspace", timeout=60)
        if not result.limits["memory"].hit or result.limits["memory"].value != LIMIT:
            raise RuntimeError(f"not stopped at the limit: {result.limits['memory']} {result.stderr}")
        return max(sum(struct.unpack("2q", counter.read_bytes())) - LIMIT, 0) / MIB


def past_disk(command):
    with disk(2048 * MIB, inodes=1_000_000) as top:
        policy = fumehood.Policy.from_dict({"limits": {"disk": DISK_LIMIT}})
        result = fumehood.run(f"{command}; sleep 60", policy, top / "workspace", timeout=60)
        if not result.limits["disk"].hit:
            raise RuntimeError(f"not stopped at the limit: {result.stderr}")
        taken = sum(max(entry.stat().st_blocks * 512, 4096) for entry in os.scandir(top / "workspace"))
        return max(taken - DISK_LIMIT, 0) / MIB  # a tmpfs undoes a fallocate that is interrupted


def comparisons(folder):
    hogs = {
        "one process": hog(PRIVATE),
        "two processes": hog(PRIVATE, 2),
        "shared mappings": hog(SHARED),
        "a memfd": hog(MEMFD),
    }
    with closing(SmallHost(memory=2 * LIMIT)) as host:
        for title, measure, workloads in (
            ("Past a polled memory limit of 512 MiB", past_memory, hogs),
            ("Past a disk limit of 128 MiB", past_disk, WRITERS),
        ):
            for name, workload in workloads.items():
                contenders = {"fumehood": partial(host, measure, workload)}
                yield Comparison(f"{title}: {name}", contenders, {}, ROUNDS, unit="MiB", warm_up=False)
