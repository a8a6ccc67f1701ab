"""One sandbox's calls while another of the same caller floods its own gateway."""

import time
from contextlib import ExitStack
from functools import cache

import fumehood
from bench.harness import Comparison
from bench.requests import microseconds_each
from bench.servers import upstream

RULES, CONNECTIONS = 300, 200
QUIET = ["wrk", "--threads", "1", "--connections", "1", "--duration", "2s"]
BUSY = ["wrk", "--threads", "1", "--connections", str(CONNECTIONS), "--duration", "60s"]


def comparisons(folder):
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        @cache
        def sandbox(denials):
            policy = server().service_policy
            rules = [
                {"effect": "deny", "action": "http:*", "resource": f"api/**/secret{n}/*"}
                for n in range(denials)
            ]
            policy = fumehood.Policy.from_dict(policy | {"rules": policy["rules"] + rules})
            return stack.enter_context(fumehood.Sandbox(policy))

        def call():
            return microseconds_each(sandbox(0).run([*QUIET, f"{server().url}/private/small"]))

        def beside():
            flood = sandbox(RULES).start([*BUSY, f"{server().url}/private/small"])
            try:
                time.sleep(1)  # for its handshakes
                return call()
            finally:
                flood.cancel()

        title = f"A request beside a sandbox with {RULES} rules and {CONNECTIONS} connections"
        yield Comparison(title, {"fumehood": beside, "alone": call}, {"alone": 3}, rounds=3, unit="µs")
