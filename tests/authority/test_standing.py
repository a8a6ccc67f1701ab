"""Answers for the rest of a run: what they cover, and when they end."""

import asyncio
from contextlib import closing

import pytest

import fumehood
from fumehood import FumehoodError, Policy, Store
from fumehood.authority import Authority, pending, standing
from fumehood.authority.scopes import scope_of
from fumehood.model import Action

ASK = {"name": "ask", "effect": "ask", "action": ["net:connect", "tool:call"]}
HOST = Action("net:connect", "a.test:443")
WEB = {"host": "api.test", "target": "/x?q=1", "headers": ["A: 1"], "body": ""}
GET, POST = Action("http:GET", "api/x"), Action("http:POST", "api/x")
SELECT, SQL = (
    Action("postgres:select", "db/public.t"),
    {"sql": "select a from t where b = $1", "parameters": ["1"]},
)


def pay(amount):
    return Action("tool:call", "pay", {"args": {"amount": amount}})


class Asking(Authority):
    def __init__(self, *rules, **sections):
        self.events = []
        super().__init__(Policy.from_dict({"rules": rules, **sections}), self.append, bool, owner="sb_1")

    def append(self, type, **fields):
        self.events.append({"type": type, **fields})
        return len(self.events)

    def call(self, action, approved=False, for_run=False, meanwhile=bool, **options):
        """The decision's code, and the question if there was one."""

        async def main():
            task, request = asyncio.create_task(self.authorize([action], **options)), None
            while not task.done():
                for request in Store().approvals():
                    meanwhile()
                    (Store().approve if approved else Store().deny)(request.id, for_run=for_run)
                await asyncio.sleep(0.002)
            return task.result().code, request

        return asyncio.run(main())

    def asks(self, action, **options):
        return self.call(action, **options)[1] is not None


@pytest.mark.parametrize(("approved", "code"), [(True, "approved"), (False, "not_approved")])
def test_an_answer_stands_only_if_asked_to_and_only_for_its_scope(approved, code):
    authority = Asking(ASK)
    assert authority.call(HOST, approved)[0] == code
    _, request = authority.call(HOST, approved, for_run=True)
    assert request.scope == "every connection to a.test:443"
    assert [event.get("scope") for event in authority.events if event.get("via")] == [None, request.scope]
    assert authority.call(HOST) == (code, None)
    assert authority.events[-1]["remembered"] == request.id
    assert all(authority.asks(Action("net:connect", other)) for other in ("a.test:80", "b.a.test:443"))
    assert Asking(ASK).asks(HOST)


@pytest.mark.parametrize(
    "change", [lambda a: a.taint("web"), lambda a: a.update(a.policy)], ids=["taint", "rules"]
)
def test_it_does_not_outlast_a_change_even_one_that_came_while_the_person_read(change):
    authority = Asking(ASK)
    authority.call(HOST, True, for_run=True)
    change(authority)
    assert authority.asks(HOST)
    authority = Asking(ASK)
    authority.call(HOST, False, for_run=True, meanwhile=lambda: change(authority))
    assert not any("scope" in event for event in authority.events)
    assert authority.asks(HOST)


def test_it_beats_no_budget_no_decider_and_no_other_reason_to_ask():
    authority = Asking(ASK, budgets=[{"name": "two", "action": "tool:call", "max": 2}])
    authority.call(pay(5), True, for_run=True)
    assert [authority.call(pay(5)) for _ in "12"] == [("approved", None), ("over_budget", None)]

    class Decider:
        name, effect = "second", "allow"

        def decide(self, action, context):
            return self.effect, ""

    authority.deciders = [decider := Decider()]
    authority.call(HOST, True, for_run=True)
    decider.effect = "deny"
    assert authority.call(HOST) == ("denied_by_decider", None)
    decider.effect = "ask"
    assert authority.asks(HOST)


@pytest.mark.parametrize("approved", [True, False])
def test_it_settles_the_calls_that_it_covers_and_no_other(approved):
    authority = Asking(ASK)

    async def main():
        calls = [asyncio.create_task(authority.authorize([action])) for action in (HOST, HOST, HOST, pay(1))]
        await asyncio.sleep(0)
        first, twin, answered, other = Store().approvals()
        (Store().deny if approved else Store().approve)(answered.id)
        (Store().approve if approved else Store().deny)(first.id, for_run=True)
        allowed = [decision.effect == "allow" for decision in await asyncio.gather(*calls[:3])]
        assert allowed == [approved, approved, not approved]
        assert Store().approvals() == [other]
        assert [e.get("remembered") for e in authority.events if e.get("id") == twin.id] == [None, first.id]

    with closing(authority):
        asyncio.run(main())


def test_the_first_refusal_says_whether_the_no_stands():
    authority = Asking(ASK)
    for for_run in (False, True):
        authority.call(HOST, False, for_run=for_run)
        assert ("for the rest of this run" in authority.events[-1]["remedy"]) == for_run


def test_the_oldest_answer_is_forgotten(monkeypatch):
    monkeypatch.setattr(standing, "MAX_STANDING", 2)
    authority = Asking(ASK)
    for amount in range(3):
        authority.call(pay(amount), True, for_run=True)
    assert [authority.asks(pay(amount)) for amount in range(3)] == [True, False, False]


def test_with_no_scope_a_standing_answer_is_refused_and_the_call_still_waits():
    def try_it():
        (request,) = Store().approvals()
        with pytest.raises(pending.NoScopeError):
            Store().approve(request.id, for_run=True)
        with pytest.raises(FumehoodError, match="True or False"):
            Store().approve(request.id, for_run="no")

    code, request = Asking(ASK).call(pay(1), meanwhile=try_it, always_ask={"pay": "the tool has changed"})
    assert (code, request.scope) == ("not_approved", None)


@pytest.mark.parametrize(
    ("one", "other", "is_covered"),
    [
        (([GET], WEB), ([GET], WEB | {"headers": []}), True),
        (([GET], WEB), ([GET], WEB | {"target": "/x?q=2"}), False),
        (([GET], WEB), ([GET], WEB | {"body": "x"}), False),
        (([POST], WEB), ([POST], dict(WEB)), True),
        (([POST], WEB), ([POST], WEB | {"body": "amount=500"}), False),
        (([POST], WEB), ([POST], WEB | {"headers": ["Account: other"]}), False),
        (([pay(5)], {"body": '{"id": 1}'}), ([pay(5)], {"body": '{"id": 2}'}), True),
        (([pay(1)], {}), ([pay(True)], {}), False),
        (([pay(5)], {}), ([pay(500)], {}), False),
        (([SELECT], SQL), ([SELECT], SQL | {"parameters": ["2"]}), False),
        (([SELECT], SQL), ([SELECT], SQL | {"sql": "select * from t"}), False),
        (([Action("http:GET", "api/*")], WEB), ([GET], WEB), False),
    ],
)
def test_a_call_is_covered_only_with_the_content_that_was_shown(one, other, is_covered):
    assert (scope_of(*one).digest == scope_of(*other).digest) == is_covered


@pytest.mark.parametrize(
    ("actions", "shown"),
    [
        ([Action("git:push", "code/repo/refs/heads/main")], WEB),
        ([Action("file:write", "a.txt")], {}),
        ([SELECT, Action("postgres:delete", "db/public.t")], SQL),
        ([SELECT, Action("postgres:call", "db/public.f")], SQL),
        ([Action("aws:ec2:RunInstances", "aws/us-east-1")], WEB),
        ([GET], WEB | {"not_seen": "This opens a WebSocket."}),
        ([pay(object())], {}),
        ([Action("mcp:call", "tools/x", {}, {"args": "encoded"})], {}),
        ([Action("tool:call", "x" * 2000)], {}),
    ],
)
def test_some_calls_have_no_scope(actions, shown):
    assert scope_of(actions, shown) is None


def test_a_scope_warns_where_a_repeat_could_take_effect():
    calls = [([POST], WEB), ([pay(5)], {}), ([GET], WEB)]
    assert ["even a payment" in scope_of(*call).text for call in calls] == [True, True, False]


def test_a_name_cannot_pass_for_the_words_around_it():
    assert scope_of([Action("tool:call", "* once")], {}).text.startswith('every tool:call "* once" with')


def test_on_ask_can_answer_for_the_run():
    asked = []
    with fumehood.Guard(
        Policy.from_dict({"rules": [ASK]}), on_ask=lambda r: asked.append(r) or r.for_run(True, "known")
    ) as guard:
        for amount in (1, 1, 2, object(), 1):
            guard.authorize("tool:call", "pay", {"args": {"amount": amount}})
    assert [bool(request.scope) for request in asked] == [True, True, False]
