"""Starts the caller, and keeps it supplied with jobs."""

import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from soak.caller import Job
from soak.processes import reap_orphans
from soak.service import SECRET

HANG_SECONDS = 120


class Stuck(Exception):
    """The soak cannot go on."""


class Caller:
    def __init__(self, at_once: int, state: Path, stderr: Path) -> None:
        # Nothing else of ours: a proxy variable would send the calls elsewhere.
        kept = (
            "PATH",
            "HOME",
            "PYTHONPATH",
            "FUMEHOOD_CGROUP",
            "XDG_RUNTIME_DIR",
            "DBUS_SESSION_BUS_ADDRESS",
        )
        env = {name: os.environ[name] for name in kept if name in os.environ}
        with open(stderr, "ab") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "soak.caller", str(at_once)],
                cwd=Path(__file__).parent.parent,
                env=env | {"FUMEHOOD_HOME": str(state), "SOAK_SECRET": SECRET},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        self.pid, self.at_once = self.process.pid, at_once
        self.answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.refusals: Counter[str] = Counter()
        self.wrong: list[str] = []
        self.slowest = 0.0
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self.answers.put(line)

    def run(self, jobs: list[Job], meanwhile: Callable[[int], None] = lambda _: None) -> Counter[str]:
        """Counts the outcomes. `meanwhile` is told, again and again, how many there are."""
        assert self.process.stdin
        waiting, running, outcomes = jobs[::-1], dict[str, float](), Counter[str]()
        while waiting or running:
            if self.process.poll() is not None:
                raise Stuck(f"the caller has ended with status {self.process.returncode}")
            while waiting and len(running) < self.at_once:
                running[waiting[-1]["word"]] = time.monotonic()
                self.process.stdin.write(json.dumps(waiting.pop()).encode() + b"\n")
                self.process.stdin.flush()
            oldest, since = next(iter(running.items()))
            if time.monotonic() - since > HANG_SECONDS:
                raise Stuck(f"job {oldest} has hung for {HANG_SECONDS} s")
            meanwhile(outcomes.total())
            reap_orphans(self.pid)
            try:
                word, outcome, detail = json.loads(self.answers.get(timeout=0.1))
            except queue.Empty:
                continue
            self.slowest = max(self.slowest, time.monotonic() - running.pop(word))
            outcomes[outcome] += 1
            if outcome == "refused":
                self.refusals[re.sub(r"\S*sb_\w+(\.jsonl)?|(?<=/proc/)\d+", "*", detail)] += 1
            elif outcome == "wrong":
                self.wrong.append(f"{word}: {detail}")
        return outcomes

    def end(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.wrong.append("the caller did not exit")
            self.process.kill()
            self.process.wait()
