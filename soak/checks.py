"""What must hold after each round, and at the end."""

import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fumehood.authority.ledger import Ledger
from fumehood.evidence.audit import SEAL
from fumehood.evidence.keys import public_key
from fumehood.evidence.verify import LogError, checked_events, whole_lines
from soak.caller import OWN_BUDGET
from soak.processes import Process, descendants, reap_orphans
from soak.service import Call

LASTING = ("caller", "supervisor", "launcher", "fork server", "front fork server", "DNS fork server")
AT_REST = Counter((*LASTING, "init"))  # the init is the next launch's, made ahead
AT_REST["parser fork server"] = 2  # at most: the supervisor's and the caller's start on first need
SETTLE_SECONDS = 20
# The caller keeps up to four idle connections to its supervisor, and a spare init may have been dropped.
SLACK_DESCRIPTORS = {"caller": 3, "supervisor": 6}
SLACK_MB = 3  # and a tenth: the allocator keeps what the busiest moment needed


class Holding(NamedTuple):
    process: Process
    descriptors: int
    memory: float
    peak: float


def lasting(find: Callable[[], list[str]]) -> list[str]:
    """What `find` still complains of, once things have had time to end."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def stray_processes(caller: int, expected: Counter[str]) -> list[str]:
    reap_orphans(caller)
    extra = Counter(process.part for process in descendants(caller)) - expected
    return [f"{count} more of: {part}" for part, count in extra.items()]


def stray_cgroups(sandboxes: set[str]) -> list[str]:
    """A cgroup's name ends in its sandbox's ID."""
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if folder.rpartition("-")[2] in sandboxes]


def mounts() -> set[str]:
    return set(Path("/proc/self/mountinfo").read_text().splitlines())


def holdings(caller: int) -> dict[str, Holding]:
    return {
        p.part: Holding(p, p.descriptors(), *p.memory()) for p in descendants(caller) if p.part in LASTING
    }


def more_descriptors(first: dict[str, Holding], now: dict[str, Holding]) -> list[str]:
    return [
        f"the {part} went from {first[part].descriptors} to {held.descriptors}"
        for part, held in now.items()
        if held.descriptors > first[part].descriptors + SLACK_DESCRIPTORS.get(part, 0)
    ]


def longest_life(rests: list[dict[str, Holding]], part: str) -> list[Holding]:
    """The measurements of the one process of this kind that lived through the most rounds."""
    held = [rest[part] for rest in rests if part in rest]
    survivor = Counter(one.process for one in held).most_common(1)[0][0]
    return [one for one in held if one.process == survivor]


def growth(part: str, life: list[Holding]) -> list[str]:
    """The first third is left for warming up."""
    warm, last = life[len(life) // 3].memory, life[-1].memory
    return [f"the {part} went from {warm:.1f} to {last:.1f} MB"] if last > warm * 1.1 + SLACK_MB else []


def undecided(calls: list[Call]) -> list[str]:
    """curl repeats a call whose front was killed, and each arrival needs a decision of its own."""
    found, arrivals = [], Counter[str]()
    for call in sorted(calls, key=lambda call: call.decisions):
        arrivals[call.path] += 1
        if arrivals[call.path] > call.decisions or not call.authenticated or call.kind == "forbidden":
            found.append(f"arrival {arrivals[call.path]} of {call}")
    return found


def overspent(calls: list[Call], state: Path, name: str, most: int) -> list[str]:
    """By what the server saw. The ledger may count a call that never arrived, but may not miss one."""
    own = Counter(call.sandbox for call in calls if call.kind == "own")
    found = [f"{sandbox} made {n} calls of {OWN_BUDGET}" for sandbox, n in own.items() if n > OWN_BUDGET]
    shared = sum(call.kind == "shared" for call in calls)
    booked = sum(row["spent"] for row in Ledger(str(state)).spent() if row["name"] == name)
    if not shared <= booked <= most:
        found.append(f"{name}: {shared} calls arrived and {booked} were booked, of {most}")
    return found


def take_logs(state: Path, seen: Counter[str]) -> tuple[set[str], list[str]]:
    """Checks, counts and removes them. Gives the sandboxes' IDs, and the logs with a bad chain or seal."""
    sandboxes, broken, key = set(), [], public_key(str(state))
    for path in (state / "logs").iterdir():
        sandboxes.add(path.stem)
        with open(path, "rb") as file:
            try:
                events = [event for _, event in checked_events(whole_lines(file), key)]
            except LogError as error:
                events = []
                broken.append(f"{path.name}, line {error.line}: {error.reason}")
        seen["sealed" if events and events[-1]["type"] == SEAL else "unsealed"] += 1
        for event in events:
            if event["type"] == "sandbox.start":
                seen["in cgroups"] += event["limits"]["memory"]["mechanism"].startswith("cgroup")
            elif event["type"] == "decision" and event["code"] == "over_budget":
                seen["over own" if event["rule"] == "own" else "over shared"] += 1
        path.unlink()
    return sandboxes, broken
