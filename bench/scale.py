"""Ten times the rules, audit events or past runs, each against Fumehood itself with a tenth of them.

"Linear" is a ratio of 10 and "no slower" is 1; each target allows 5% more, for noise. `verify`, `show` and
`ls` are timed in Python, so that start-up hides no growth.
"""

import json
import os
import random
import sys
from functools import cache, partial
from pathlib import Path

import fumehood
from bench import decision
from bench.harness import Comparison, burst, spawn
from bench.launch import launch
from fumehood.evidence.audit import RESERVED, AuditLog
from fumehood.evidence.keys import signing_key
from fumehood.evidence.state import state_folder
from fumehood.evidence.verify import verify
from fumehood.model import new_id

NOISE = 1.05  # without it, two equal times would miss in every other run
LINEAR, NO_SLOWER = 10 * NOISE, NOISE


class Case:
    """A state folder and a policy. Either has `count` of something."""

    policy = policy_file = None

    def __init__(self, folder, count):
        self.workspace = folder / "workspace"
        self.workspace.mkdir(parents=True)
        self.home = os.environ["FUMEHOOD_HOME"] = state_folder(folder / "state")
        self.store = fumehood.Store(self.home)
        self.count = count
        self.fill(folder)
        os.sync()

    def launch(self):
        os.environ["FUMEHOOD_HOME"] = self.home
        return burst(partial(launch, self.workspace, self.policy))

    def command_line(self):
        options = ["--policy", self.policy_file] if self.policy_file else []
        argv = [Path(sys.executable).with_name("fumehood"), "run", *options, "--", "true"]
        spawn(argv, cwd=self.workspace, env=os.environ | {"FUMEHOOD_HOME": self.home})

    def real_events(self):
        launch(self.workspace)
        return self.store.events("last")

    def write_log(self, events, seal):
        """A real run's events, written and sealed anew, which is far quicker than running it again."""
        log = AuditLog(self.home, new_id("sb"), keep=events[0]["keep"])
        for event in events:
            log.append(event["type"], **{name: event[name] for name in event if name not in RESERVED})
        log.seal(seal["policy_hash"], failed=False, reason=seal["reason"])
        return Path(log.path)


class Rules(Case):
    def fill(self, folder):
        text = 'version = 1\n[services.api]\nprotocol = "http"\nurl = "https://api.test"\n'
        for rule in decision.rules(self.count):
            when = 'when = { "json.count" = { max = 5 } }\n' if rule.pop("when", None) else ""
            text += "[[rules]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in rule.items()) + when
        self.policy_file = folder / "policy.toml"
        self.policy_file.write_text(text)
        self.policy = self.load()
        self.decider, self.chance = cache(partial(decision.authority, self.policy)), random.Random(0)

    def load(self):
        return fumehood.Policy.load(self.policy_file)

    def decide(self):
        return decision.microseconds_each(self.decider, self.chance, self.count)


class Events(Case):
    def fill(self, folder):
        first, start, finish, seal = self.real_events()
        ids = [new_id("ex") for _ in range(self.count // 2)]
        self.log = self.write_log([first, *(e | {"id": id} for id in ids for e in (start, finish))], seal)

    def verify(self):
        with open(self.log, "rb") as file:
            verdict = verify(file, signing_key(self.home).public_key().public_bytes_raw())
        if not verdict.valid:
            raise RuntimeError(verdict.reason)

    def show(self):
        self.store.show(self.log.stem)


class Runs(Case):
    def fill(self, folder):
        *events, seal = self.real_events()
        for _ in range(self.count - 1):
            self.write_log(events, seal)

    def ls(self):
        if len(self.store.list()) != self.count:
            raise RuntimeError("a run was not listed")

    def show(self):
        self.store.show("last")

    def command_line_when_pruning(self):
        """As the first launch of each hour, which looks for logs to remove."""
        Path(self.home, "pruned").unlink(missing_ok=True)
        self.command_line()


# The title, the method, its target, its rounds, and its unit if it gives its own figures.
LAUNCHES = [
    ("a launch from Python", "launch", NO_SLOWER, 15, "ms"),
    ("`fumehood run`", "command_line", NO_SLOWER, 20, None),
]
WORK = {
    (Rules, "rules", 100): [("load", "load", LINEAR, 10, None), ("decide", "decide", LINEAR, 20, "µs")],
    (Events, "events", 5000): [("verify", "verify", LINEAR, 7, None), ("show", "show", LINEAR, 7, None)],
    (Runs, "past runs", 500): [
        ("ls", "ls", LINEAR, 10, None),
        ("show last", "show", LINEAR, 10, None),
        ("`fumehood run` when pruning is due", "command_line_when_pruning", NO_SLOWER, 10, None),
    ],
}


def comparisons(folder):
    for (kind, things, few), work in WORK.items():
        cases = {
            f"{count:,} {things}": cache(partial(kind, folder / f"{kind.__name__}-{count}", count))
            for count in (few * 10, few)
        }
        many, baseline = cases
        for title, method, most, rounds, unit in work + LAUNCHES:
            contenders = {name: partial(call, case, method) for name, case in cases.items()}
            yield Comparison(f"{many}: {title}", contenders, {baseline: most}, rounds, unit)


def call(case, method):
    """The first call, which only warms up, makes the case."""
    return getattr(case(), method)()
