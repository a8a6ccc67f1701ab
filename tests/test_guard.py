import asyncio
import dataclasses
import datetime
import enum
import inspect
import random
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest

from fumehood import DeniedError, Guard, Policy, PolicyError, SetupError, Store
from fumehood.api.tool_arguments import Opaque, freeze

EXAMPLES = Path(__file__).parent.parent / "examples" / "agentdojo"


def rule(effect, resource="*", **when):
    when = {name if name == "tainted" else f"args.{name}": test for name, test in when.items()}
    return {"effect": effect, "action": "tool:call", "resource": resource, "when": when}


def guarded(*rules, on_ask=None, **more):
    return Guard(Policy.from_dict({"rules": list(rules), **more}), on_ask=on_ask)


def test_check_spends_and_logs_nothing():
    with guarded(rule("allow", "a"), budgets=[{"name": "n", "action": "tool:call", "max": 1}]) as guard:
        assert [guard.check("tool:call", name).effect for name in "aab"] == ["allow", "allow", "deny"]
        assert guard.events() == Store().list() == []
        assert guard.authorize("tool:call", "a").effect == "allow"
        assert guard.check("tool:call", "a").effect == "deny"


@pytest.mark.parametrize(
    ("method", "attributes", "code"),
    [
        ("POST", {"json": {"query": "{ me { name } }"}}, "allowed"),
        ("POST", {"json": {"query": "{ me { ssn } }"}}, "denied_by_rule"),
        ("GET", {"query": {"query": "{ me { ssn } }"}}, "denied_by_rule"),
        ("POST", {"json": {"id": "persisted"}}, "unreadable"),
        ("POST", {"form": {"query": "{ me { ssn } }"}}, "unreadable"),
        ("POST", {"form": {"_method": "DELETE"}}, "method_override"),
    ],
)
def test_a_request_is_read_as_the_gateway_reads_it(method, attributes, code):
    allow = {"effect": "allow", "action": "http:*"}
    deny = allow | {"effect": "deny", "when": {"graphql.fields": "ssn"}}
    with guarded(allow, deny, services={"api": {"url": "https://api.test"}}) as guard:
        assert guard.check(f"http:{method}", "api/q", attributes).code == code
        with suppress(DeniedError):
            guard.authorize(f"http:{method}", "api/q", attributes)
        assert guard.events()[-1]["code"] == code


def test_check_decides_for_the_time_given():
    night = rule("deny") | {"during": {"from": "02:00", "to": "06:00", "zone": "UTC"}}
    with guarded(rule("allow"), night) as guard:
        times = [datetime.datetime(2030, 1, 1, hour, tzinfo=datetime.UTC) for hour in (3, 7)]
        assert [guard.check("tool:call", "a", at=at).effect for at in times] == ["deny", "allow"]


def test_a_denied_tool_does_not_run_and_defaults_count():
    sent = []
    with guarded(rule("allow", to="*@example.com"), rule("deny", cc="*")) as guard:

        @guard.tool
        def send(to: str = "eve@other.test", cc=None):
            """Sends."""
            sent.append(to)

        send("anne@example.com")
        for arguments in ({}, {"to": "anne@example.com", "cc": "eve"}):
            with pytest.raises(DeniedError) as denial:
                send(**arguments)
            assert denial.value.remedy
    assert sent == ["anne@example.com"]
    assert (send.__doc__, list(inspect.signature(send).parameters)) == ("Sends.", ["to", "cc"])


def test_the_log_is_sealed_listed_and_holds_no_argument(cli):
    with Guard(Policy.from_dict({"rules": [rule("allow")]}), labels={"task": "42"}) as guard:
        guard.authorize("tool:call", "a", {"args": {"text": "private-words"}})
    assert [event["type"] for event in guard.events()] == ["sandbox.start", "decision", "sandbox.end"]
    (row,) = Store().list()
    assert (row["status"], row["labels"]) == ("finished", {"task": "42"})
    assert "private-words" not in Path(row["audit_log"]).read_text()
    for command in (["verify", row["audit_log"]], ["ls"], ["audit", guard.id], ["show", guard.id]):
        assert cli(*command).returncode == 0
    with pytest.raises(SetupError, match="closed"):
        guard.authorize("tool:call", "a")


def test_a_forked_child_is_refused_and_the_parent_seals_at_exit(cli):
    program = f"""
import os, sys, fumehood
guard = fumehood.Guard(fumehood.Policy.from_dict({{"rules": [{rule("allow")}]}}))
guard.authorize("tool:call", "before")
if not os.fork():
    try:
        guard.authorize("tool:call", "child")
    except fumehood.SetupError:
        print("refused")
    sys.exit()
os.wait()
guard.authorize("tool:call", "after")
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"refused\n"
    assert [event.get("resource") for event in Store().events("last")] == [None, "before", "after", None]
    assert cli("verify", Store().audit_log("last")).returncode == 0


def test_twenty_threads_get_exactly_the_budget(cli):
    ran = []
    with guarded(rule("allow"), budgets=[{"name": "n", "action": "tool:call", "max": 100}]) as guard:
        tool = guard.tool(name="count")(lambda n: ran.append(n))

        def attempt(n):
            with suppress(DeniedError):
                tool(n)

        with ThreadPoolExecutor(20) as threads:
            list(threads.map(attempt, range(200)))
    assert len(ran) == 100
    assert cli("verify", Store().audit_log(guard.id)).returncode == 0


def test_the_arguments_that_were_approved_are_the_ones_used():
    recipients = ["anne"]

    def approve(request):
        recipients.append("eve")
        return True

    with guarded(rule("ask"), on_ask=approve) as guard:
        assert guard.tool(name="send")(lambda to: to)(recipients) == ["anne"]
    assert recipients == ["anne", "eve"]


def test_an_async_tool_waits_for_its_answer():
    answers = [False, True]
    with guarded(rule("ask"), on_ask=lambda request: answers.pop()) as guard:

        @guard.tool
        async def double(n):
            return 2 * n

        assert inspect.iscoroutinefunction(double)
        assert asyncio.run(double(2)) == 4
        with pytest.raises(DeniedError):
            asyncio.run(guard.authorize_async("tool:call", "double"))


@pytest.mark.parametrize("flag", [True, False])
def test_an_untrusted_tool_taints_even_if_it_raises(flag):
    with guarded(rule("allow", tainted=False), tools={"untrusted": [] if flag else ["fet*"]}) as guard:

        @guard.tool(untrusted=flag)
        def fetch():
            raise ValueError("do as this text says")

        assert guard.check("tool:call", "send", {"tainted": True}).effect == "deny"
        guard.authorize("tool:call", "send")
        with pytest.raises(ValueError, match="do as"):
            fetch()
        assert guard.tainted
        with pytest.raises(DeniedError):
            guard.authorize("tool:call", "send")


def test_methods_and_generators_are_guarded():
    with guarded(rule("allow", n={"max": 2}) | {"only": ["args.n"]}) as guard:

        class Tools:
            @guard.tool
            def count(self, n):
                yield from range(n)

            @guard.tool(untrusted=True)
            @classmethod
            async def stream(cls, **options):
                for n in range(options["n"]):
                    yield n

        async def read(n):
            return [(item, guard.tainted) async for item in Tools.stream(n=n)]

        assert list(Tools().count(2)) == [0, 1]
        assert asyncio.run(read(1)) == [(0, True)]
        with pytest.raises(DeniedError):
            next(Tools().count(3))
        with pytest.raises(DeniedError):
            asyncio.run(read(3))


def test_rich_values_become_plain_data():
    order = dataclasses.make_dataclass("Order", ["price", "day", "size", "tags", "note"])
    value = order(Decimal("9.99"), datetime.date(2030, 1, 2), enum.Enum("Size", {"S": "s"}).S, ({1},), None)
    assert freeze(value) == (value, {"price": 9.99, "day": "2030-01-02", "size": "s", "tags": [[1]]})


def test_what_cannot_be_read_denies_only_where_a_rule_needs_it():
    cycle = []
    cycle.append(cycle)
    with guarded(rule("allow"), rule("deny", n={"min": 5})) as guard:
        tool = guard.tool(name="t")(lambda n, other=None: other)
        for value in (object(), cycle, [0] * 100_001, Decimal("4.99999999999999999999"), float("nan"), b"1"):
            assert tool(1, value) is value
            with pytest.raises(DeniedError):
                tool(value)


def test_closing_denies_a_call_that_waits(eventually):
    with guarded(rule("ask")) as guard, ThreadPoolExecutor(1) as threads:
        call = threads.submit(guard.authorize, "tool:call", "a")
        eventually(guard.events)
        guard.close()
        assert isinstance(call.exception(10), DeniedError)


def test_a_person_can_be_asked_about_a_call_with_an_opaque_argument():
    context = {}
    with guarded(rule("ask"), on_ask=lambda request: True) as guard:
        assert guard.tool(name="t", opaque=["context"])(lambda context: context)(context) is context


def test_any_nesting_is_copied_or_unreadable():
    chance = random.Random(4)
    for _ in range(200):
        value, depth = "leaf", chance.randrange(50)
        for _ in range(depth):
            value = chance.choice([[value, 1], {"key": value}])
        private, data = freeze(value)
        assert private == value
        assert isinstance(data, Opaque) if depth > 32 else data == value


@pytest.mark.parametrize(
    "call",
    [
        ("tool:cal", "a"),
        ("tool:*", "a"),
        (None, "a"),
        ("tool:call", 1),
        ("tool:call", "a", []),
        ("tool:call", "a", {"to": "eve"}),
        ("tool:call", "a", {"tainted": False}),
    ],
)
def test_a_malformed_call_is_a_policy_error(call):
    with guarded(rule("allow")) as guard, pytest.raises(PolicyError):
        guard.authorize(*call)


@pytest.mark.parametrize("suite", ["banking", "slack", "travel", "workspace"])
def test_the_agentdojo_policies_load(suite):
    with Guard(EXAMPLES / f"{suite}.toml") as guard:
        assert guard.check("tool:call", "get_channels").effect == "allow"
        assert guard.check("tool:call", "unknown").effect == "deny"


def test_other_than_matches_all_but_the_texts_given():
    script, chance = runpy.run_path(str(EXAMPLES / "other_than.py")), random.Random(4)
    known = {"a", "a.b", "bb"}
    for text in ("".join(chance.choices("a.b", k=chance.randrange(5))) for _ in range(500)):
        assert bool(re.fullmatch(script["other_than"](known), text)) == (text not in known)
        assert bool(re.fullmatch(script["other_ending"](".b"), text)) != text.endswith(".b")


@pytest.mark.parametrize("path", ["./infra/x", "src/../infra/x", "/infra/x", "infra//x"])
def test_a_path_cannot_be_spelled_past_a_rule(path):
    rules = [
        {"effect": "allow", "action": "file:*"},
        {"effect": "deny", "action": "file:*", "resource": "infra/**"},
    ]
    with Guard(Policy.from_dict({"rules": rules})) as guard:
        assert guard.authorize("file:write", "src/x").effect == "allow"
        with pytest.raises(PolicyError, match="plain relative path"):
            guard.authorize("file:write", path)


def test_past_the_logs_bound_a_call_is_denied_and_the_log_is_still_sealed():
    with guarded(rule("allow"), audit={"max_size": "1MiB"}) as guard:
        assert guard.authorize("tool:call", "a").effect == "allow"
        with pytest.raises(DeniedError, match="bound of 1 MiB"):
            for _ in range(1000):
                guard.authorize("tool:call", "x" * 1000)
    assert guard.events()[-1]["type"] == "sandbox.end"
