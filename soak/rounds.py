"""The soak itself: rounds of sandboxes under faults, each followed by a rest in which all is checked."""

import random
import sys
import time
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

from soak import checks
from soak.caller import GATEWAY, PLAIN, Job
from soak.disk import Disk
from soak.faults import DECK, Faults
from soak.jobs import Caller, Stuck
from soak.processes import descendants
from soak.service import start_service

# Who is spared until which share of the rounds, so that a slow leak has time to show.
SPARED = (
    (0.3, ("supervisor", "launcher", "fork server", "front fork server")),
    (0.6, ("supervisor",)),
    (1.0, ()),
)
LOG_BYTES = 32 * 1024  # over twice what one sandbox writes
LEAST_WORKED = 0.25
REST_SECONDS = 1.5  # an idle supervisor gives memory back after half a second


class Soak:
    def __init__(self, options: Namespace, folder: Path) -> None:
        self.options, self.random = options, random.Random(options.seed)
        self.disk = Disk(folder / "disk", (options.sandboxes // options.rounds + 64) * LOG_BYTES)
        self.state, self.stderr = self.disk.folder / "state", folder / "stderr"
        self.mounts = checks.mounts()
        self.service, self.ca_file = start_service(folder, self.state / "logs")
        self.caller = Caller(options.at_once, self.state, self.stderr)
        self.faults = Faults(options.seed, options.fault_every, options.at_once, self.disk, self.caller.pid)
        self.outcomes: Counter[str] = Counter()
        self.seen: Counter[str] = Counter()
        self.sandboxes: set[str] = set()
        self.rests: list[dict[str, checks.Holding]] = []
        self.problems: dict[str, list[str]] = defaultdict(list)

    def run(self) -> None:
        try:
            self.recover({"name": "start", "max": 0})
            self.service.calls.clear()
            for number in range(1, self.options.rounds + 1):
                self.round(number)
            self.judge()
        except Stuck as error:
            self.problems["errors"].append(str(error))
        finally:
            self.end()

    def jobs(self, kinds: list[str], shared: Job) -> list[Job]:
        common = {"url": self.service.url, "ca_file": str(self.ca_file), "shared": shared}
        return [common | {"kind": kind, "word": f"{kind}-{self.random.getrandbits(64):x}"} for kind in kinds]

    def round(self, number: int) -> None:
        options, before = self.options, self.outcomes.total()
        count = options.sandboxes * number // options.rounds - before
        with_gateway = round(count * options.gateway_share)
        kinds = self.random.choices([*GATEWAY], k=with_gateway)
        kinds += self.random.choices([*PLAIN], k=count - with_gateway)
        self.random.shuffle(kinds)
        shared = {"name": f"round-{number}", "max": with_gateway // 2}  # a quarter of what is asked for
        self.faults.spare(next(parts for until, parts in SPARED if number <= round(until * options.rounds)))
        self.outcomes += self.caller.run(self.jobs(kinds, shared), lambda n: self.faults.step(before + n))
        self.seen["with a gateway"] += with_gateway
        self.faults.pause()
        self.recover(shared)
        self.rest(shared)
        held = ", ".join(f"{part} {one.memory:.1f} ({one.peak:.0f})" for part, one in self.rests[-1].items())
        print(f"round {number}: {self.outcomes.total()} sandboxes; MB (peak): {held}", file=sys.stderr)

    def recover(self, shared: Job) -> None:
        """With the faults over, the very next sandboxes must work."""
        for job in self.jobs([*GATEWAY, "once"], shared):
            known = self.caller.refusals.copy()
            if not (outcome := self.caller.run([job]))["worked"]:
                self.problems["recovery"].append(
                    f"{job['word']}: {[*outcome, *self.caller.refusals - known]}"
                )

    def rest(self, shared: Job) -> None:
        problems, caller = self.problems, self.caller.pid
        time.sleep(REST_SECONDS)
        problems["processes"] += checks.lasting(lambda: checks.stray_processes(caller, checks.AT_REST))
        problems["descriptors"] += checks.lasting(
            lambda: ["a connection to the server"] * len(self.service.open)
        )
        first = self.rests[0] if self.rests else checks.holdings(caller)
        problems["descriptors"] += checks.lasting(
            lambda: checks.more_descriptors(first, checks.holdings(caller))
        )
        self.rests.append(checks.holdings(caller))
        calls, self.service.calls = self.service.calls, []
        self.seen.update(f"{call.kind} calls" for call in calls)
        problems["decisions"] += checks.undecided(calls)
        problems["budgets"] += checks.overspent(calls, self.state, shared["name"], shared["max"])
        sandboxes, broken = checks.take_logs(self.state, self.seen)
        self.sandboxes |= sandboxes
        problems["logs"] += broken
        problems["cgroups"] += checks.lasting(lambda: checks.stray_cgroups(sandboxes))
        problems["mounts"] += checks.mounts() - self.mounts

    def judge(self) -> None:
        """A soak in which nothing worked, or nothing went wrong, shows nothing."""
        for part in checks.LASTING:
            self.problems["memory"] += checks.growth(part, checks.longest_life(self.rests, part))
        spared = round(SPARED[1][0] * self.options.rounds)
        if len({rest["supervisor"].process for rest in self.rests[:spared]}) > 1:
            self.problems["errors"].append("a supervisor ended that was not killed")
        seen = self.seen
        needed = {f"no fault of this kind: {kind}": self.faults.done[kind] for kind in DECK} | {
            "too few sandboxes worked": self.outcomes["worked"] >= LEAST_WORKED * self.outcomes.total(),
            "too few calls arrived": seen["own calls"] >= LEAST_WORKED * 3 * seen["with a gateway"],
            "no call on a shared budget arrived": seen["shared calls"],
            "no sandbox's budget ran out": seen["over own"],
            "no shared budget ran out": seen["over shared"],
            "the full disk stopped nothing": any("No space left" in text for text in self.caller.refusals),
        }
        self.problems["coverage"] += [complaint for complaint, holds in needed.items() if not holds]

    def end(self) -> None:
        self.caller.end()
        problems, caller = self.problems, self.caller.pid
        problems["processes"] += checks.lasting(lambda: checks.stray_processes(caller, Counter()))
        for process in descendants(caller):
            process.kill()
        problems["cgroups"] += checks.stray_cgroups(self.sandboxes)
        problems["errors"] += self.caller.wrong
        if printed := self.stderr.read_text(errors="replace"):
            problems["errors"].append(f"on standard error: {printed[:4000]}")
        if not self.disk.unmount():
            problems["mounts"].append("the state folder's disk is still busy")
