from decimal import Decimal

import pytest

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.amounts import Meter
from fumehood.policy.patterns import UnreadableError


def load(*budgets):
    entries = [{"action": "tool:call", "max": 5, **keys} for keys in budgets]
    return Policy.from_dict({"services": {"api": {"url": "https://api.test"}}, "budgets": entries})


def meter(**keys):
    return Meter(load(keys).budgets[0])


def amount(names, args):
    return meter(sum=names.split()).amount(Action("tool:call", "pay", {"args": args}))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"max": -1}, "negative"),
        ({"max": "5"}, "expected a number"),
        ({"max": float("inf")}, "out of range"),
        ({"action": "tool:cal"}, "did you mean"),
        ({"action": "http:*", "resource": "apo/**"}, "no service"),
        ({"scope": "call", "window": "1h"}, "no window"),
        ({"scope": "shared"}, "needs a name"),
        ({"sum": "json.n"}, "no attribute"),
        ({"sum": "tainted"}, "no attribute"),
        ({"sum": []}, "empty"),
        ({"sum": ["args.n", "args.n"]}, "twice"),
        ({"action": "net:connect", "sum": "args.n"}, "nothing to add"),
        ({"action": ["tool:call", "http:*"], "sum": "args.n"}, "always be denied"),
    ],
)
def test_a_budget_that_is_wrong_or_could_never_match_is_refused(keys, words):
    with pytest.raises(PolicyError, match=words) as caught:
        load(keys)
    assert caught.value.remedy


def test_names_are_unique_but_may_be_left_out():
    assert [budget.name for budget in load({}, {"max": 0}).budgets] == ["budgets[0]", "budgets[1]"]
    with pytest.raises(PolicyError, match="another budget"):
        load({"name": "a"}, {"name": "a"})


@pytest.mark.parametrize(
    ("names", "args", "total"),
    [
        ("", {}, "1"),
        ("args.a args.b", {"a": 0.1, "b": 0.2}, "0.3"),
        ("args.a args.b", {"a": 10**29, "b": Decimal("0.01")}, "1" + "0" * 29 + ".01"),
        ("args.to args.cc args.bcc", {"to": ["a", "b"], "cc": None}, "2"),
        ("args.to", {"to": []}, "0"),
        ("args.to args.cc", {"to": "anne@a.test", "cc": ["b"]}, "2"),
        ("args.items.price", {"items": [{"price": 1.1}, {"price": 2.2}]}, "3.3"),
    ],
)
def test_lists_count_and_numbers_add_exactly(names, args, total):
    budget = meter(sum=names.split()) if names else meter()
    assert budget.amount(Action("tool:call", "pay", {"args": args})) == Decimal(total)


@pytest.mark.parametrize(
    "value", [None, -1, float("nan"), float("inf"), Decimal("sNaN"), True, "5", {}, [[1]], "5@a", "a@b,c@d"]
)
def test_an_amount_in_doubt_is_unreadable(value):
    with pytest.raises(UnreadableError):
        amount("args.n", {"n": value})


@pytest.mark.parametrize("args", [{}, {"A": {"n": 1}}, {"a": {"n": 1, "N": 9}}, {"a": [{"n": 1}, {}]}])
def test_an_amount_that_is_missing_or_spelled_otherwise_is_unreadable(args):
    with pytest.raises(UnreadableError):
        amount("args.a.n", args)


def test_a_budget_covers_what_a_deny_rule_would_and_says_what_it_reads():
    budget = meter(action="http:POST", resource="api/pay", when={"query.live": True}, sum="form.amount")
    pay = Action("http:POST", "api/PAY/", {"query": {"live": "true"}, "form": {"amount": "19.99"}})
    assert (budget.covers(pay), budget.amount(pay)) == (True, Decimal("19.99"))
    assert budget.needs(pay) == {"query", "form"}
    assert not budget.covers(Action("http:POST", "api/pay"))
    assert not budget.needs(Action("http:POST", "api/other"))
    with pytest.raises(UnreadableError):
        budget.covers(Action("http:POST", "api/pay", {}, {"query": "it is broken"}))
