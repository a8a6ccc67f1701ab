"""A repeat checkpoint of an unchanged repository, against `git status` in it."""

import os
import sys
from functools import partial
from pathlib import Path

from bench.harness import Comparison, spawn, timed
from fumehood import Policy
from fumehood.evidence.state import state_folder
from fumehood.planner.planner import make_plan
from fumehood.workspace.checkpoint import lifecycle

FILES = 20_000
FILES_IN_A_FOLDER = 10


def repository(folder):
    for number in range(FILES):
        place = folder / f"pkg{number // 500}/mod{number // FILES_IN_A_FOLDER}"
        place.mkdir(parents=True, exist_ok=True)
        (place / f"file{number}.py").write_text(f"value = {number}\n" * 40)
    (folder / "node_modules/left").mkdir(parents=True)
    (folder / ".gitignore").write_text("node_modules/\n")
    git = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.test", "-c", "gc.auto=0"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"], ["gc", "-q"]):
        spawn([*git, *step], cwd=folder)


def comparisons(folder):
    repository(folder)
    state, policy = state_folder(), Policy()
    plan = make_plan(policy, os.fspath(folder), state)
    status = partial(spawn, ["git", "status"], cwd=folder)
    contenders = {
        "fumehood": partial(lifecycle.prepare, plan, policy, state, "sb_bench", None),
        "git status": status,
    }
    yield Comparison("A repeat checkpoint of 20,000 files", contenders, {"git status": 5}, rounds=30)

    def run(flag):
        spawn([Path(sys.executable).with_name("fumehood"), "run", flag, "--", "true"], cwd=folder)

    def added():
        return timed(partial(run, "--checkpoint")) - timed(partial(run, "--no-checkpoint"))

    contenders = {"fumehood": added, "git status": partial(timed, status)}
    yield Comparison("What both its scans add to `fumehood run`", contenders, {}, rounds=30, unit="ms")
