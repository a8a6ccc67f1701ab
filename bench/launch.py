"""A fresh sandbox for one trivial command: a writable workspace, no network.

A turn is 11 calls back to back, and the first is dropped. Each launch prepares the next one's namespaces.
With no pause to hide in, that work is counted, though it may use a second core.
"""

from functools import partial

import fumehood
from bench.harness import Comparison, burst, new_process, succeeded
from bench.peers import run_bubblewrap, run_sandlock


def launch(workspace, policy=None):
    succeeded(fumehood.run(["true"], policy, workspace))


def comparisons(folder):
    workspace = str(folder)
    # sandlock forks its caller. In this process that would cost it more, and leave page faults to the others.
    with new_process() as apart:
        contenders = {
            "fumehood": partial(burst, partial(launch, workspace)),
            "bubblewrap": partial(burst, partial(run_bubblewrap, workspace)),
            "sandlock": lambda: apart.submit(burst, partial(run_sandlock, workspace)).result(),
        }
        yield Comparison(
            "A fresh sandbox", contenders, {"bubblewrap": 1, "sandlock": 1}, rounds=40, unit="ms"
        )
