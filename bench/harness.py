"""Times contenders in turn, and prints their medians, tails and ratios."""

import math
import operator
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

Samples = dict[str, list[float]]
TRUE = "/bin/true"  # the peers are spared a search of PATH


@dataclass
class Comparison:
    title: str
    contenders: dict[str, Callable[[], object]]
    baseline: str | None  # without one, the target is in the unit of the figures
    rounds: int
    burst: int = 1  # calls in a row for each turn; with more than one, the first is not counted
    target: float | None = None  # the most that fumehood's median may be, as a multiple of the baseline's
    unit: str | None = None  # if given, calls are not timed: each returns its own figure, and less is better


def succeeded(result) -> None:
    """A contender that fails is often fast, so every call is checked."""
    status = result.returncode if isinstance(result, subprocess.CompletedProcess) else result.exit_code
    if status != 0:
        raise RuntimeError(f"exit status {status}: {result.stderr[-300:]!r}")


def spawn(argv: list, **options) -> None:
    succeeded(subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, **options))


def measure(comparison: Comparison) -> tuple[Samples, dict[str, str]]:
    """Each round calls every contender once, in a new order, so that drift falls on all alike."""
    samples: Samples = {name: [] for name in comparison.contenders}
    errors = {}
    order = random.Random(0)
    take = operator.call if comparison.unit else timed
    warm_up = math.ceil(comparison.rounds / 20)
    for turn in range(warm_up + comparison.rounds):
        for name in order.sample(list(samples), len(samples)):
            try:
                times = [take(comparison.contenders[name]) for _ in range(comparison.burst)]
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"
                del samples[name]
            else:
                samples[name] += (times[1:] or times) if turn >= warm_up else []
    return samples, errors


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def report(comparison: Comparison, samples: Samples, errors: dict[str, str]) -> bool:
    """Prints one table. False if a target could not be judged."""
    medians = {name: statistics.median(times) for name, times in samples.items()}
    baseline = medians.get(comparison.baseline)
    unit = comparison.unit or "ms"
    print(f"\n{comparison.title} ({comparison.rounds} rounds)")
    print(f"  {'':<16}{'median ' + unit:>11}{'p99 ' + unit:>11}{'ratio':>8}")
    for name, times in samples.items():
        p99 = sorted(times)[math.ceil(0.99 * len(times)) - 1]
        ratio = f"{medians[name] / baseline:.2f}" if baseline else "-"
        print(f"  {name:<16}{medians[name]:>11.2f}{p99:>11.2f}{ratio:>8}")
    for name, error in errors.items():
        print(f"  {name:<16}not measured: {error}")
    if comparison.target is None:
        return True
    goal = f"  target: at most {comparison.target:.3g} times {comparison.baseline}"
    if comparison.baseline is None:
        goal, baseline = f"  target: at most {comparison.target:.3g} {unit}", 1
    if not baseline or "fumehood" not in medians:
        print(f"{goal}: NOT MEASURED", flush=True)
        return False
    achieved = medians["fumehood"] / baseline
    print(f"{goal}: {'met' if achieved <= comparison.target else 'MISSED'} ({achieved:.3f})", flush=True)
    return True
