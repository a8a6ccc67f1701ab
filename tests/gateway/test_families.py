"""Budgets and taint across snapshots, forks and continued runs, judged by what the server saw."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import pytest

from fumehood import Policy, PolicyError, Sandbox, Store
from fumehood.authority import families
from fumehood.authority.amounts import empty_charge
from fumehood.authority.budgets import Tally
from fumehood.authority.family_ledger import FamilyLedger

ALL = {"name": "all", "effect": "allow", "action": "http:*"}
CALLS = {"name": "calls", "action": "http:GET", "max": 4}


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def policy(server, policy_for):
    return lambda *budgets, **more: policy_for(server, rules=[ALL]).merged({"budgets": list(budgets), **more})


@pytest.fixture
def call(server):
    """How many of the calls got through."""

    def call(box, times=1, method="GET"):
        before = len(server.requests)
        call.denials = box.run(["curl", "-s", "-X", method, *[server.url] * times]).denials
        return len(server.requests) - before

    return call


@pytest.mark.parametrize("has_log", [True, False])
def test_continuing_a_staged_run_does_not_refill_a_budget(policy, call, workspace, has_log):
    staged, last, through = policy(CALLS, filesystem={"mode": "staged"}), None, []
    for times in (2, 1, 3):
        with Sandbox(staged, workspace, continues=last) as box:
            box.run("echo more >>file")
            through.append(call(box, times))
        last = box.id
        if not has_log:
            os.unlink(Store().audit_log(last))
    assert through == ([2, 1, 1] if has_log else [2, 0, 0])
    assert "related" in call.denials[0].remedy


def test_a_family_spends_one_allowance_at_once_and_later(policy, call, server, cli, fumehood_home):
    with Sandbox(policy(CALLS | {"max": 9})) as box:
        assert call(box, 2) == 2 and not (fumehood_home / "families").exists()
        snapshot = box.snapshot()
        assert call(box) == 1
        box.restore(snapshot)
        with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
            forks = [stack.enter_context(box.fork()) for _ in range(3)]
            list(threads.map(lambda one: call(one, 3), [box, *forks]))
    assert len(server.requests) == 9
    [row] = json.loads(cli("budgets", "--json").stdout)
    assert (row["name"], row["scope"], row["spent"], row["sandbox_id"]) == ("calls", "family", 9, box.id)
    for budget, through in (
        ({"name": "renamed", "max": 10}, 1),
        ({"action": ["http:GET", "http:HEAD"], "max": 9}, 0),  # edited
        ({"max": 3}, 0),
        ({"max": 12}, 2),
    ):
        with Sandbox(policy(CALLS | budget), snapshot=snapshot) as later:
            assert call(later, 3) == through, budget


def test_a_sandbox_that_restores_anothers_snapshot_joins_its_family(policy, call):
    hourly = {"action": "http:GET", "max": 4, "window": "1h"}  # it counts the same calls, which count once
    with ExitStack() as stack:
        first, second, third = (stack.enter_context(Sandbox(policy(hourly, CALLS))) for _ in range(3))
        assert (call(first), call(second, 2)) == (1, 2)
        second.restore(snapshot := first.snapshot())
        assert (call(first, 2), call(second)) == (1, 0)
        third.snapshot()
        with pytest.raises(PolicyError, match="unrelated"):
            third.restore(snapshot)


def test_a_call_that_a_shared_budget_refuses_costs_the_family_nothing(policy, call):
    posts = {"name": "posts", "action": "http:POST", "max": 1, "scope": "shared"}
    with Sandbox(policy(CALLS | {"action": "http:*"}, posts)) as box:
        box.snapshot()
        assert (call(box, 3, "POST"), call(box, 5)) == (1, 3)


def test_spending_keeps_its_age_when_it_goes_to_the_family(fumehood_home):
    [budget] = Policy.from_dict({"budgets": [{"action": "tool:call", "max": 9, "window": 60}]}).budgets
    tally, state, now = Tally(), str(fumehood_home), time.monotonic()
    tally.times, tally.totals = [now - 90, now - 80, now - 30, now], [Decimal(n) for n in (1, 3, 7, 15)]
    for family, most, spent in (("sb_1", 9, 12), ("sb_2", 1, 15)):  # merged amounts count as the later
        families.found(state, family)
        (ledger := FamilyLedger(state, family, [budget])).add_history({budget.name: tally.history(most)})
        assert ledger.spent()[0]["spent"] == spent


def test_a_count_that_is_damaged_or_gone_denies(policy, call, fumehood_home, monkeypatch):
    monkeypatch.setattr(families, "GRACE_SECONDS", -1)
    with Sandbox(policy(CALLS)) as box:
        snapshot, folder = box.snapshot(), fumehood_home / "families" / box.id
        families.prune(str(fumehood_home), set)
        assert call(box) == 1
        (folder / "budgets.sqlite").write_text("damaged")
        assert call(box) == 0 and call.denials[0].code == "budget_unavailable"
        (folder / "budgets.sqlite").unlink()
        box.snapshot()
        assert call(box) == 0 and "is missing" in call.denials[0].remedy
    families.prune(str(fumehood_home), lambda: {box.id})
    assert folder.exists()
    families.prune(str(fumehood_home), set)
    with Sandbox(policy(CALLS), snapshot=snapshot) as later:
        assert call(later) == 0 and "is missing" in call.denials[0].remedy


def test_taint_follows_the_files_and_never_leaves(server, policy_for, call):
    once = {"name": "once", "effect": "deny", "action": "http:*", "when": {"tainted": True}}
    policy = policy_for(server, rules=[ALL, once], settings={"untrusted": True})
    with Sandbox(policy) as box:
        clean = box.snapshot()
        assert call(box) == 1
        tainted = box.snapshot()
        box.restore(clean)
        assert (clean.tainted, tainted.tainted, box.snapshot().tainted, call(box)) == (False, True, True, 0)
    with Sandbox(policy, snapshot=clean) as control, Sandbox(policy, snapshot=clean) as restored:
        restored.restore(tainted)
        assert (call(control), call(restored)) == (1, 0)
    with Sandbox(snapshot=tainted) as offline:  # with no gateway to remember it
        passed_on = offline.snapshot()
    with Sandbox(policy, snapshot=passed_on) as later:
        assert call(later) == 0


def test_a_broker_that_starts_late_is_tainted_too(server, policy_for, call, tcp_server):
    other = tcp_server()
    with Sandbox(policy_for(server, rules=[ALL], settings={"untrusted": True})) as box:
        call(box)
        tainted = box.snapshot()
    target = f"localhost:{other.port}"
    rule = {"name": "once", "effect": "deny", "action": "net:connect", "when": {"tainted": True}}
    with Sandbox(Policy().widenable(), snapshot=tainted) as late:
        late.update_rules(Policy.from_dict({"network": {"allow": [target]}, "rules": [rule]}))
        denials = late.run(["curl", "-sm5", target]).denials
    assert [denial.rule for denial in denials] == ["once"] and not other.received


def test_a_stored_count_is_still_found_by_what_its_budget_counts(fumehood_home):
    families.found(state := str(fumehood_home), "sb_1")
    sample = Path(__file__).parents[1] / "compatibility/samples/family-1.sqlite"
    shutil.copyfile(sample, f"{families.folder_of(state, 'sb_1')}/budgets.sqlite")
    budget = {"action": "tool:call", "when": {"args.n": {"min": 0}}, "sum": "args.n", "max": 9}
    budgets = Policy.from_dict({"budgets": [budget]}).budgets
    assert FamilyLedger(state, "sb_1", budgets).reserve([empty_charge(budgets[0])])[0] == {"budgets[0]": 7}
