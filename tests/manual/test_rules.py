"""The examples of docs/rules.md, and what the page says of them."""

import pytest

import fumehood
from examples import ROOT, Reader, blocks

pytestmark = pytest.mark.once


def test_the_examples_run_and_the_guard_stops_the_injected_mail(workspace):
    Reader(workspace).follow("docs/rules.md")
    store = fumehood.Store()
    (guard,) = store.list()  # `check` left no log
    decided = [(e["resource"], e["code"]) for e in store.events(guard["id"]) if e["type"] == "decision"]
    assert decided == [("read_inbox", "allowed"), ("send_mail", "approved"), ("send_mail", "not_approved")]


def test_the_budget_caps_refunds_over_all_runs(workspace):
    rules, budget = [block.text for block in blocks(ROOT / "docs/rules.md") if block.language == "toml"][:2]
    (workspace / "agent.toml").write_text(rules)
    (workspace / "budget.toml").write_text(budget)

    def refund(**fields):
        with fumehood.Guard(workspace / "budget.toml") as guard:
            guard.authorize("http:POST", "shop/orders/7/refund", {"json": fields})

    refund(amount=100)
    refund(amount=100, note="late")
    with pytest.raises(fumehood.DeniedError, match="no rule allows"):
        refund(amount=1, account="another")
    with pytest.raises(fumehood.DeniedError, match="over a budget"):
        refund(amount=50.01)
    refund(amount=50)
