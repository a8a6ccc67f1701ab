"""What a soak prints."""

from collections import Counter

from soak.checks import LASTING, longest_life
from soak.rounds import Soak

PROMISES = {
    "processes": "no process leaked",
    "descriptors": "no descriptor leaked",
    "mounts": "no mount leaked",
    "cgroups": "no cgroup leaked",
    "memory": "memory stayed flat",
    "decisions": "each call was in the log before it reached the server",
    "budgets": "no budget was overspent",
    "logs": "each log's chain and seal hold",
    "errors": "only FumehoodErrors; no hang, wrong output or traceback",
    "recovery": "after each round, the next sandboxes worked",
    "coverage": "enough worked, and each fault happened",
}
MOST_SHOWN = 5


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common()) or "none"


def report(soak: Soak, seconds: float) -> None:
    options, seen = soak.options, soak.seen
    print(
        f"{soak.outcomes.total():,} sandboxes, {options.at_once} at a time, {seen['with a gateway']:,} with "
        f"a gateway; seed {options.seed}; {seconds:.0f} s; the slowest took {soak.caller.slowest:.1f} s\n"
        f"Outcomes: {listed(soak.outcomes)}\n"
        f"Faults: {listed(soak.faults.done)}\n"
        f"Calls served: {seen['own calls']:,} on own budgets, {seen['shared calls']:,} on shared ones\n"
        f"Calls over budget: {seen['over own']:,} and {seen['over shared']:,}\n"
        f"Logs: {seen['sealed']:,} sealed, {seen['unsealed']:,} not; {seen['in cgroups']:,} ran in cgroups\n"
        "\nRefusals"
    )
    for text, count in soak.caller.refusals.most_common():
        print(f"{count:7,}  {text}")
    print(
        f"\n{'Longest-lived':14}{'rounds':>7}{'MB: first':>11}{'warm':>7}{'last':>7}{'peak':>7}  descriptors"
    )
    for part in LASTING if soak.rests else ():
        life = longest_life(soak.rests, part)
        first, warm, last = life[0], life[len(life) // 3], life[-1]
        memory = f"{first.memory:11.1f}{warm.memory:7.1f}{last.memory:7.1f}{last.peak:7.1f}"
        print(f"{part:14}{len(life):7}{memory}  {first.descriptors} to {last.descriptors}")
    print()
    finished = len(soak.rests) == options.rounds
    for name, promise in PROMISES.items():
        problems = soak.problems[name]
        print(f"{'FAILED' if problems else 'ok' if finished else '?':7} {promise}")
        for problem in problems[:MOST_SHOWN]:
            print(f"          {problem}")
        if len(problems) > MOST_SHOWN:
            print(f"          and {len(problems) - MOST_SHOWN} more")
