"""What a program pays once, and the other groups leave out: starting the supervisor, and the gateway.

Each round has a new interpreter, whose own start is not counted. The state folder has been used before. The
request's figure runs from loading the policy to the result, with the sandbox and curl.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

from bench.harness import Comparison, succeeded
from bench.servers import upstream

# Each runs in a new interpreter, which has imported nothing of the benchmark's, and prints milliseconds.
FIRST_CALL = """
import sys, time
start = time.perf_counter()
import fumehood
result = fumehood.run(["true"], workspace=sys.argv[1])
print((time.perf_counter() - start) * 1000)
sys.exit(result.exit_code and result.stderr)
"""
FIRST_REQUEST = """
import json, sys, time
import fumehood
fumehood.run(["true"], workspace=sys.argv[1])
start = time.perf_counter()
policy = fumehood.Policy.from_dict(json.loads(sys.argv[2]))
result = fumehood.run(["curl", "-fsS", sys.argv[3]], policy, sys.argv[1])
print((time.perf_counter() - start) * 1000)
sys.exit(result.exit_code and result.stderr)
"""


def milliseconds(program, *arguments):
    argv = [sys.executable, "-P", "-c", program, *arguments]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    succeeded(done)
    return float(done.stdout)


def comparisons(folder):
    workspace = folder / "workspace"
    workspace.mkdir()
    contenders = {"fumehood": lambda: milliseconds(FIRST_CALL, workspace)}
    yield Comparison("A Python program's first call", contenders, {}, rounds=20, unit="ms")

    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        def first_request():
            policy, url = json.dumps(server().service_policy), f"{server().url}/private/small"
            return milliseconds(FIRST_REQUEST, workspace, policy, url)

        title = "Its first request through a service"
        yield Comparison(title, {"fumehood": first_request}, {}, rounds=20, unit="ms")
