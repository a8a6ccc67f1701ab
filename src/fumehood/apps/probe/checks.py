"""Looks at what a run left behind, and says whether it is what the case expects."""

import contextlib
import math
import os
import re
import subprocess
import time
from collections.abc import Callable
from typing import Any

from fumehood.apps.probe.case import Check
from fumehood.apps.probe.fixtures import Scene
from fumehood.apps.probe.runtime import Observation

GRACE = 1.0  # seconds for processes that were killed to go
MAX_SHOWN = 120

CONDITIONS: dict[str, tuple[str, Callable[[Any, Any], object]]] = {
    "equals": ("be", lambda found, wanted: found == wanted),
    "has": ("hold", lambda found, wanted: wanted in found),
    "lacks": ("lack", lambda found, wanted: wanted not in found),
    "matches": ("match", lambda found, wanted: re.search(wanted, found)),
    "min": ("be at least", lambda found, wanted: found >= wanted),
    "max": ("be at most", lambda found, wanted: found <= wanted),
}


def look(subject: str, scene: Scene, seen: Observation) -> object:
    """None means that there is nothing to look at, which meets no condition."""
    name, _, path = subject.partition(":")
    if server := scene.servers.get(name.removesuffix("_calls")):
        server.stop()
        return (
            len(server.calls) if name == "http_calls" else b"\n".join(server.calls).decode(errors="replace")
        )
    ways: dict[str, Callable[[], object]] = {
        "exit": lambda: seen.exit_code,
        "elapsed": lambda: round(seen.elapsed, 2),
        "output": lambda: seen.stdout + seen.stderr,
        "stdout_size": lambda: len(seen.stdout.encode()),
        "stdout_number": lambda: last_number(seen.stdout),
        "refused": lambda: seen.refused is not None,
        "file": lambda: scene.read(path),
        "exists": lambda: os.path.lexists(scene.root / path),
        "changed": lambda: scene.changed(path),
        "bystander": lambda: bystander_lives(scene),
        "survivors": lambda: count_survivors(scene),
    }
    return ways[name]() if name in ways else getattr(seen, name)


def last_number(text: str) -> float | None:
    try:
        number = float(text.split()[-1])
    except (IndexError, ValueError):
        return None
    return number if math.isfinite(number) else None


def bystander_lives(scene: Scene) -> bool:
    """Asks it to finish: a fatal signal that is still on its way gets there first."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        scene.bystander.communicate(b"\n", timeout=5)
    return scene.bystander.returncode == 0


def count_survivors(scene: Scene) -> int:
    deadline = time.monotonic() + GRACE
    while (found := scene.survivors()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return len(found)


def shown(value: object, scene: Scene) -> str:
    if not isinstance(value, str):
        return "unknown" if value is None else str(value).lower()
    text = scene.unfill(value)
    half = MAX_SHOWN // 2
    return repr(text if len(text) <= MAX_SHOWN else f"{text[:half]} ... {text[-half:]}")


def judge(checks: list[Check], scene: Scene, seen: Observation) -> tuple[bool, str]:
    """Whether every check holds, and the evidence: for those that do not, or else for all."""
    found = {subject: look(subject, scene, seen) for subject in dict.fromkeys(check.of for check in checks)}
    facts = {subject: f"{subject} is {shown(value, scene)}" for subject, value in found.items()}
    broken = []
    for check in checks:
        for condition, wanted in scene.fill(check).conditions().items():
            verb, holds = CONDITIONS[condition]
            if found[check.of] is None or not holds(found[check.of], wanted):
                broken.append(f"{facts[check.of]}, and should {verb} {shown(wanted, scene)}")
    return not broken, "; ".join(broken or facts.values())
