"""One more command in a sandbox that is already running."""

from contextlib import ExitStack
from functools import cache

import fumehood
from bench.harness import TRUE, Comparison, spawn, succeeded


def comparisons(folder):
    with ExitStack() as stack:
        # Started by the first warm-up call, so that a refusal is reported like any other failure.
        box = cache(lambda: stack.enter_context(fumehood.Sandbox(workspace=folder)))
        contenders = {
            "fumehood": lambda: succeeded(box().run([TRUE])),
            "subprocess.run": lambda: spawn([TRUE]),
        }
        yield Comparison("A command in a live sandbox", contenders, {"subprocess.run": 1.5}, rounds=1000)
