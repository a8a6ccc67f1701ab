import asyncio
import json
import random
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fumehood.authority import Authority, ledger
from fumehood.model import Action
from fumehood.policy import Policy

HOUR = ledger.HOUR
SCOPES = ["sandbox", "shared"]
SPENDER = """
import json, os, sys
from fumehood.authority import Authority, ledger
from fumehood.model import Action
from fumehood.policy import Policy
ledger.BUSY_TIMEOUT = 100  # on a slow disk, one process may wait for all that the others spend
authority = Authority(Policy.from_dict(json.loads(sys.argv[1])), lambda *a, **k: 1, print)
authority.on_denial = lambda denial: None
for _ in range(int(sys.argv[2])):
    if os.fork() == 0:
        break
actions = [Action("tool:call", "pay", {"args": {"n": 1}})]
while (decision := authority.authorize_blocking(actions)).effect == "allow":
    os.write(1, b"allowed\\n")
os.write(1, decision.code.encode() + b"\\n")
"""


def document(*budgets, effect="allow"):
    money = {"name": "money", "action": "tool:call", "sum": "args.n"}
    return {"rules": [{"effect": effect, "action": "tool:call"}], "budgets": [money | b for b in budgets]}


def authority(*budgets):
    return Authority(Policy.from_dict(document(*budgets)), lambda *_, **__: 1, lambda _: None)


def call(amount):
    return Action("tool:call", "pay", {"args": {"n": amount}})


def pays(authority, *amounts):
    return authority.authorize_blocking(list(map(call, amounts))).effect == "allow"


@pytest.fixture
def now(monkeypatch):
    moment = [500_000 * HOUR]
    monkeypatch.setattr(ledger, "clock", lambda: moment[0])
    return moment


@pytest.fixture
def database(fumehood_home):
    return fumehood_home / "budgets.sqlite"


def test_a_call_budget_adds_up_one_request_and_remembers_nothing():
    one = authority({"max": 5, "scope": "call"})
    assert [pays(one, 2, 3), pays(one, 3, 3), pays(one, 5)] == [True, False, True]


@pytest.mark.parametrize("scope", SCOPES)
def test_decimals_are_exact(scope):
    one = authority({"max": 0.3, "scope": scope})
    assert [pays(one, n) for n in (0.1, 0.2, 1e-300, 0)] == [True, True, False, True]


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), None, 10**400])
def test_an_amount_that_makes_no_sense_denies(amount):
    one = authority({"max": 5})
    assert [pays(one, amount), pays(one, 5), pays(one, 1)] == [False, True, False]


@pytest.mark.parametrize("tight", ["call", *SCOPES])
def test_a_denial_spends_nothing_of_any_budget(tight):
    one = authority(*({"name": s, "scope": s, "max": 10} for s in SCOPES), {"max": 1, "scope": tight})
    assert [pays(one, 2), pays(one, 1)] == [False, True]
    assert {row["spent"] for row in one.spent()} == {1}


@pytest.mark.parametrize("scope", SCOPES)
def test_what_cannot_be_logged_and_what_is_only_checked_spend_nothing(scope):
    one = authority({"max": 1, "scope": scope})
    log, one.log = one.log, lambda *_, **__: 1 / 0
    assert not pays(one, 1)
    one.log = log
    assert one.check_fully(call(1)).effect == "allow"
    assert pays(one, 1)
    assert one.check_fully(call(1)).code == "over_budget"


@pytest.mark.parametrize("change", ["rules", "cancel"])
def test_a_call_that_ends_while_it_waits_for_the_disk_is_refunded(change, eventually, monkeypatch):
    one, entered, go = authority({"max": 1, "scope": "shared"}), threading.Event(), threading.Event()
    reserve, done = one.budgets.ledger.reserve, threading.Event()
    slow = lambda charges: (entered.set(), go.wait(5), reserve(charges), done.set())[2]  # noqa: E731
    monkeypatch.setattr(one.budgets.ledger, "reserve", slow)

    async def main():
        task = asyncio.create_task(one.authorize([call(1)]))
        await asyncio.to_thread(entered.wait, 5)
        task.cancel() if change == "cancel" else one.update(Policy.from_dict(document(effect="deny")))
        go.set()
        await asyncio.wait([task])
        assert task.cancelled() or task.result().effect == "deny"

    asyncio.run(main())
    assert done.wait(5)
    eventually(lambda: one.budgets.ledger.spent()[0]["spent"] == 0)


def test_new_rules_keep_what_is_spent():
    one = authority({"max": 2})
    assert pays(one, 2)
    one.update(Policy.from_dict(document({"max": 3})))
    assert [pays(one, 1), pays(one, 1)] == [True, False]


def test_a_condition_on_what_was_never_read_denies():
    rules = [{"effect": "allow", "action": "http:GET"}]
    budgets = [{"action": "http:GET", "when": {"query.bulk": "yes"}, "max": 0}]
    services = {"api": {"url": "https://api.test"}}
    policy = Policy.from_dict({"services": services, "rules": rules, "budgets": budgets})
    one = Authority(policy, lambda *_, **__: 1, lambda _: None)
    assert one.authorize_blocking([Action("http:GET", "api/x", {"query": {}})]).effect == "allow"
    assert one.authorize_blocking([Action("http:GET", "api/x")]).code == "unreadable"


def test_a_deferred_budget_is_spent_later_and_alone():
    one = authority({"max": 5}, {"name": "calls", "sum": "args.c", "max": 9})
    early = Action("tool:call", "pay", {"args": {"c": 1}})
    assert one.counts(early, "args.n")
    assert not one.counts(early, "args.other")
    assert one.authorize_blocking([early]).code == "unreadable"
    assert one.authorize_blocking([early], deferred=("args.n",)).effect == "allow"
    assert [asyncio.run(one.spend([call(n)], "args.n")).code for n in (6, 5)] == ["over_budget", "spent"]
    assert [row["spent"] for row in one.spent()] == [5, 1]


def test_a_sandbox_window_rolls(monkeypatch):
    one, answers = authority({"max": 2, "window": "60s"}), []
    for second in (0, 30, 59, 61, 62, 91, 500, 501, 502):
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        answers.append(int(pays(one, 1)))
    monkeypatch.undo()
    assert answers == [1, 1, 0, 1, 0, 1, 1, 1, 0]


def test_a_clock_that_steps_back_frees_nothing(now):
    one = authority({"max": 2, "scope": "shared", "window": "1h"})
    assert pays(one, 1)
    now[0] -= 48 * HOUR
    assert [pays(one, 1), pays(one, 1)] == [True, False]
    now[0] += 48 * HOUR + HOUR // 2
    assert not pays(one, 1)
    now[0] += HOUR
    assert pays(one, 2)


@pytest.mark.once
def test_pruning_keeps_its_window_exact_and_lets_no_longer_one_overspend(now, database):
    short, chance, paid = authority({"max": 8, "scope": "shared", "window": "30m"}), random.Random(1), []

    def within(hours):
        return sum(amount for moment, amount in paid if moment > now[0] - hours * HOUR)

    for _ in range(150):
        now[0] += chance.randrange(HOUR // 6)
        amount = chance.randint(1, 3)
        fits = within(0.5) + amount <= 8
        assert pays(short, amount) == fits
        paid += [(now[0], amount)] * fits
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("SELECT count(*) FROM totals").fetchone()[0] < len(paid) / 3
    for hours in (2, 5, 9, 100):
        longer = {"scope": "shared", "window": f"{hours}h"}
        assert authority({**longer, "max": within(hours)}).check_fully(call(1)).effect == "deny"
        assert authority({**longer, "max": within(hours + 1) + 1}).check_fully(call(1)).effect == "allow"


@pytest.mark.parametrize("damage", ["garbage", "empty", "newer", "busy"])
def test_an_unusable_database_denies_and_is_left_alone(database, damage, monkeypatch):
    one = authority({"max": 9, "scope": "shared"})
    assert pays(one, 1)
    monkeypatch.setattr(ledger, "BUSY_TIMEOUT", 0.05)
    if damage in ("garbage", "empty"):
        database.write_bytes(b"garbage" * 999 * (damage == "garbage"))
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        if damage == "newer":
            db.execute("PRAGMA user_version = 2")
        before = database.read_bytes()
        if damage == "busy":
            db.execute("BEGIN IMMEDIATE")
        decision = one.authorize_blocking([call(1)])
    assert (decision.effect, decision.code) == ("deny", "budget_unavailable")
    assert str(database) in decision.remedy
    assert str(database) not in decision.reason
    assert database.read_bytes() == before


@pytest.mark.parametrize("scope", SCOPES)
def test_twenty_threads_get_exactly_a_hundred(scope):
    one = authority({"max": 100, "scope": scope})
    with ThreadPoolExecutor(20) as threads:
        assert sum(threads.map(lambda _: pays(one, 1), range(200))) == 100


def spender(most, forks):
    policy = json.dumps(document({"max": most, "scope": "shared"}))
    return subprocess.Popen([sys.executable, "-c", SPENDER, policy, str(forks)], stdout=subprocess.PIPE)


@pytest.mark.once
def test_twenty_processes_get_exactly_a_hundred():
    assert sorted(spender(100, 19).communicate()[0].split()) == [b"allowed"] * 100 + [b"over_budget"] * 20


@pytest.mark.once
def test_sigkill_never_resets_a_shared_budget(fumehood_home):
    allowed = 0
    for kills in range(1, 4):
        with spender(10**9, 0) as process:
            allowed += len([process.stdout.readline() for _ in range(5)])
            process.kill()
            allowed += len(process.stdout.readlines())
        assert allowed <= ledger.Ledger(str(fumehood_home)).spent()[0]["spent"] <= allowed + kills
    assert not pays(authority({"max": allowed, "scope": "shared"}), 1)
