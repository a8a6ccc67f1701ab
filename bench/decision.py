"""One decision among 1,000 rules.

A round is the mean of 200 calls with new paths, a fifth of which match no rule. OPA's time includes a round
trip on an open connection. Neither side logs, and every answer is checked.
"""

import json
import random
import time
from contextlib import ExitStack, closing
from functools import cache, partial
from http.client import HTTPConnection

import fumehood
from bench.harness import Comparison
from bench.servers import free_port, listening, tool
from fumehood.authority import Authority
from fumehood.model import Action

RULES, BATCH = 1000, 200
METHODS = ["http:GET", "http:POST", "http:PUT", "http:DELETE"]
REGO = """package bench
default allow := false
default allowed := false
default denied := false
allow if { allowed; not denied }
"""


def rules(count=RULES):
    """Four for each repository. Every tenth denies, and every fifth has a condition."""
    for number in range(count):
        rule = {
            "name": f"rule-{number}",
            "effect": "deny" if number % 10 == 9 else "allow",
            "action": METHODS[number % 4],
            "resource": f"api/repos/app-{number // 4}/issues/*",
        }
        yield rule | ({"when": {"json.count": {"max": 5}}} if number % 5 == 0 else {})


def as_rego(rule):
    checks = [
        f'input.action == "{rule["action"]}"',
        f'glob.match("{rule["resource"]}", ["/"], input.resource)',
    ]
    checks += ["input.json.count <= 5"] * ("when" in rule)
    return f"{'allowed' if rule['effect'] == 'allow' else 'denied'} if {{ {'; '.join(checks)} }}\n"


def microseconds_each(start, chance, rule_count=RULES):
    """The mean over a batch of new calls, of which a fifth match no rule. Every answer is checked."""
    decide, calls, expected = start(), [], []
    for _ in range(BATCH):
        number, count = chance.randrange(rule_count * 5 // 4), chance.randrange(10)
        resource = f"api/repos/app-{number // 4}/issues/{chance.randrange(10**6)}"
        calls.append((METHODS[number % 4], resource, {"count": count}))
        expected.append(number < rule_count and number % 10 != 9 and (number % 5 != 0 or count <= 5))
    began = time.perf_counter()
    answers = [decide(*call) for call in calls]
    elapsed = time.perf_counter() - began
    if answers != expected:
        raise RuntimeError("a decision was wrong")
    return elapsed / BATCH * 1e6


def authority(policy):
    check = Authority(policy, print, print).check  # which neither logs nor reports
    return lambda name, resource, body: check(Action(name, resource, {"json": body})).effect == "allow"


def comparisons(folder):
    with ExitStack() as stack:

        def ours():
            services = {"api": {"protocol": "http", "url": "https://api.test"}}
            return authority(fumehood.Policy.from_dict({"services": services, "rules": list(rules())}))

        def opa():
            port, file = free_port(), folder / "rules.rego"
            file.write_text(REGO + "".join(map(as_rego, rules())))
            argv = [tool("opa"), "run", "--server", "--addr", f"127.0.0.1:{port}", "--log-level", "error"]
            stack.enter_context(listening([*argv, "--skip-version-check", file], port))
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", port)))

            def ask(name, resource, body):
                query = {"input": {"action": name, "resource": resource, "json": body}}
                connection.request("POST", "/v1/data/bench/allow", json.dumps(query).encode())
                return json.load(connection.getresponse())["result"]

            return ask

        contenders = {
            name: partial(microseconds_each, cache(start), random.Random(0))
            for name, start in (("fumehood", ours), ("OPA", opa))
        }
        yield Comparison("One decision among 1,000 rules", contenders, {"OPA": 0.1}, rounds=20, unit="µs")
