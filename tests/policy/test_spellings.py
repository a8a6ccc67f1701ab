"""A rule that holds something back covers what its author meant, and no rule permits more for it."""

import time
from datetime import datetime

import pytest

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.amounts import Meter
from fumehood.policy.matching import Rulebook
from fumehood.protocols.attributes import inspect

SERVICES = {"api": {"url": "https://api.test"}, "code": {"url": "https://git.test", "protocol": "git"}}
SERVICES |= {"aws": {"protocol": "aws"}, "mail": {"url": "https://mail.test", "protocol": "mcp"}}
ALL = {"effect": "allow", "action": ["http:*", "git:*", "tool:*", "aws:*", "mcp:*"]}


def load(*rules, **keys):
    return Policy.from_dict({"services": SERVICES, "rules": rules, **keys})


def effects(action, at=None, **keys):
    """Of a deny and an ask rule beside a rule that allows all; then of an ask and an allow rule alone."""
    deny, ask, allow = ({"effect": one, "action": action.name, **keys} for one in ("deny", "ask", "allow"))
    books = [Rulebook(load(*rules).rules) for rules in ([ALL, deny], [ALL, ask], [ask], [allow])]
    return [book.decide(action, at=at).effect for book in books]


HELD_BACK, UNTOUCHED = ["deny", "ask", "deny", "deny"], ["allow", "allow", "deny", "deny"]


@pytest.mark.parametrize(
    ("pattern", "meant", "other"),
    [
        *(
            (f"users/{slot}", "users/7", "users/7/posts")
            for slot in ("{id}", ":id", "<int:id>", "[id]", "${id}", "{{ id }}", "{user-id}", "{id:[0-9]+}")
        ),
        *(
            (f"files/{rest}", "files/a/b", "filesystem")
            for rest in ("{+path}", "{proxy+}", "{path:path}", "<path:p>", ":rest*", "[...all]", ".*", "")
        ),
        ("users/{id}.json", "USERS/7.json", "users/7.xml"),
        ("users/{id}/", "users/7/keys", "groups/7/keys"),
        ("admin/", "admin", "administer"),
        ("users/[0-9]+", "users/7", "users/7/posts"),
        ("users/([^/]+)/keys$", "users/7/keys", "users/7/posts"),
        ("admin/...", "admin/a/b", "administer"),
        ("cafe\u0301", "caf%C3%A9", "cafe"),
        ("keys", "keys.json", "keys.txt"),
        ("admin ", "admin", "admin/x"),
        ("/admin", "admin", "x/admin"),
        ("{keys, users}/*", "users/7", "posts/7"),
        ("(keys|users)/*", "keys/7", "posts/7"),
        ("a/" + "{a,b}" * 9, "a/" + "b" * 9, "b/a"),
        ("repos/acme/vault/**", "repositories/12/issues", "repos/acme/app/issues"),
        ("repos/{owner}/{repo}/hooks", "repositories/12/hooks", "repositories/12/issues"),
        ("*/acme/v*t/hooks", "Repositories/%31/hooks/", "repositories/new/hooks"),
        ("api/v3/repos/acme/**", "api/v3/repositories/12", "repositories/12"),
        ("orgs/acme/members", "organizations/3/members", "organizations/3/repos"),
        ("orgs/acme/teams/*/members", "organizations/3/team/4/members", "teams/4/repos"),
        ("users/anne/**", "user/5/repos", "user/repos"),
    ],
)
def test_a_pattern_holds_back_what_it_was_meant_to(pattern, meant, other):
    keys = {"resource": [f"api/{pattern}"]}
    assert effects(Action("http:GET", f"api/{meant}"), **keys) == HELD_BACK
    assert effects(Action("http:GET", f"api/{other}"), **keys) == UNTOUCHED
    meter = Meter(load(budgets=[{"action": "http:*", "max": 1, **keys}]).budgets[0])
    assert [meter.covers(Action("http:GET", f"api/{path}")) for path in (meant, other)] == [True, False]


@pytest.mark.parametrize("pattern", ["code/vault", "code/v*"])
def test_a_denied_repository_cannot_be_pushed_to(pattern):
    rules = Rulebook(load(ALL, {"effect": "deny", "action": "git:*", "resource": pattern}).rules)
    pushes = [Action("git:push", f"code/{name}/refs/heads/main") for name in ("vault", "app")]
    assert [rules.decide(push).effect for push in pushes] == ["deny", "allow"]


@pytest.mark.parametrize(
    ("action", "pattern", "meant", "other"),
    [
        ("git:fetch", "code/acme/*", "code/acme/group/app", "code/b/app"),
        ("git:push", "code/a/refs/heads/v/*", "code/a/refs/heads/v/1/rc", "code/a/refs/heads/v"),
        ("aws:s3:GetObject", "aws/eu-west-1", "aws/eu-west-1/data/a", "aws/eu-west-2/data/a"),
        ("aws:s3:GetObject", "aws/*/vault", "aws/eu-west-1/vault/a/b", "aws/eu-west-1/data/vault"),
        ("aws:s3:GetObject", "aws/*/data/*.pem", "aws/eu-west-1/data/a/b.pem", "aws/eu-west-1/data/a/b"),
        ("mcp:read", "mail/*", "mail/mail://inbox/1", "notes/a"),
        ("http:GET", "api", "api/a/b", "web/a"),
        ("http:GET", "api/admin/*", "api/admin/keys/7", "api/administrators/7"),
        ("http:GET", "api/users/{id}", "api/users/7", "api/users/7/posts"),
    ],
)
def test_a_name_holds_back_what_it_holds(action, pattern, meant, other):
    assert effects(Action(action, meant), resource=pattern) == HELD_BACK
    assert effects(Action(action, other), resource=pattern) == UNTOUCHED


def test_a_url_does_not_pass_for_the_name_of_a_tool():
    deny = {"effect": "deny", "action": ["net:connect", "tool:call"]}
    assert load(deny | {"resource": "https://a.test"}).rules[0].resource == ("a.test",)
    with pytest.raises(PolicyError, match="is a URL"):
        load(deny | {"resource": "https://a.test/admin"})


def test_a_value_is_held_back_however_its_accents_are_encoded():
    for written, sent in ("Jose\u0301", "Jos\u00e9"), ("Jos\u00e9", "Jose\u0301"):
        assert (
            effects(Action("tool:call", "a", {"args": {"to": sent}}), when={"args.to": written}) == HELD_BACK
        )


def graphql(text):
    return Action("http:POST", "api/q", *inspect(b"/q", [(b"Content-Type", b"application/graphql")], text))


@pytest.mark.parametrize("field", ["ssn", "User.ssn"])
def test_a_graphql_field_is_held_back_at_any_depth(field):
    when = {"graphql.fields": [field]}
    for text in (b"{ me { ssn } }", b"{ a { b { ...F } } } fragment F on U { ... { x: ssn } }"):
        assert effects(graphql(text), when=when) == HELD_BACK
    assert effects(graphql(b"{ me { ssn: name } }"), when=when) == UNTOUCHED
    assert effects(graphql(b"{ me { name } }"), when={"graphql.fields": "me"})[3] == "allow"


def test_a_deny_rule_on_no_known_graphql_operation_does_not_let_all_through():
    assert effects(graphql(b"mutation { a }"), when={"graphql.operation": "mutations"})[0] == "deny"
    assert effects(graphql(b"{ a }"), when={"graphql.operation": "Mutation"}) == UNTOUCHED


@pytest.fixture
def two_hours_east(monkeypatch):
    monkeypatch.setenv("TZ", "EET-2")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("utc", "zone", "expected"),
    [
        ("01:00", {}, HELD_BACK),
        ("03:00", {}, ["deny", "ask", "ask", "allow"]),
        ("05:00", {}, ["deny", "ask", "ask", "deny"]),
        ("07:00", {}, UNTOUCHED),
        ("01:00", {"zone": "UTC"}, UNTOUCHED),
    ],
)
def test_hours_with_no_zone_are_read_by_both_clocks(two_hours_east, utc, zone, expected):
    at = datetime.fromisoformat(f"2030-01-04T{utc}Z").timestamp()
    assert effects(Action("tool:call", "a"), at, during={"from": "02:00", "to": "06:00", **zone}) == expected


def test_doubtful_entries_are_named_once():
    rules = [ALL | {"during": {"days": "mon"}}, ALL | {"resource": "api/users/{id}"}]
    policy = load(*rules, budgets=[{"action": "http:*", "max": 5, "scope": "call"}]).merged({})
    zone, placeholder, budget = policy.notes
    assert "Add a zone" in zone and "'api/users/*'" in placeholder and "limits nothing" in budget
    assert not load(ALL | {"during": {"days": "mon", "zone": "UTC"}, "resource": "api/a:b/*"}).notes


def test_a_budget_on_connections_does_not_run_where_none_is_decided():
    policy = Policy.from_dict({"budgets": [{"action": "net:connect", "max": 1}]})
    policy.merged({"network": {"allow": "a.test"}}).require_runnable()
    with pytest.raises(PolicyError, match="only in the proxy mode"):
        policy.merged({"network": {"mode": "unmanaged"}}).require_runnable()
