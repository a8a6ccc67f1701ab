import asyncio
import hashlib
import subprocess
import sys
import tomllib

import pytest

from fumehood.authority import Authority, permits
from fumehood.model import Action
from fumehood.policy import Policy

GET = Action("http:GET", "api/x")
READ = {"name": "read", "effect": "allow", "action": "http:GET"}
NO_ADMIN = {"name": "no-admin", "effect": "deny", "action": "http:*", "when": {"query.as": "admin"}}


def policy(*rules, allow=()):
    services = {"api": {"url": "https://api.test:8443"}}
    return Policy.from_dict({"services": services, "rules": rules, "network": {"allow": allow}})


class Recorded(Authority):
    def __init__(self, *rules, allow=()):
        self.events, self.denials = [], []
        super().__init__(policy(*rules, allow=allow), self.append, self.denials.append)

    def append(self, type, **fields):
        self.events.append({"type": type, **fields})
        return len(self.events)

    def ask(self, *actions):
        return asyncio.run(self.authorize(actions))


def test_every_action_must_be_allowed_and_each_is_logged():
    authority = Recorded(READ)
    assert authority.ask(GET).effect == "allow"
    decision = authority.ask(GET, Action("http:PUT", "api/x"))
    assert (decision.effect, decision.event) == ("deny", 3)
    logged = [(event["effect"], event["code"]) for event in authority.events]
    assert logged == [("allow", "allowed"), ("deny", "with_request"), ("deny", "no_rule")]
    assert [denial.action for denial in authority.denials] == ["http:PUT"]
    assert authority.ask().effect == "deny"


def test_check_leaves_no_record():
    authority = Recorded()
    assert authority.check(GET).effect == "deny"
    assert authority.events == authority.denials == []


def test_what_cannot_be_logged_is_denied():
    def full(type, **fields):
        raise OSError("full")

    denials = []
    decision = asyncio.run(Authority(policy(READ), full, denials.append).authorize([GET]))
    assert (decision.effect, denials[0].code) == ("deny", "audit_failed")


def test_an_error_in_the_check_denies():
    authority = Recorded({"effect": "allow", "action": "*"})
    assert authority.ask(Action("net:connect", "a.test:80")).effect == "allow"
    assert authority.ask(Action("net:connect", "0x7f.1:80")).effect == "deny"


@pytest.mark.parametrize("value", ["canary", ["canary"], {"canary": 1}])
def test_the_log_holds_no_value_and_the_reason_no_rule(value):
    authority = Recorded({**READ, "name": "private-name", "when": {"query.a": "private-value"}})
    decision = authority.ask(Action("http:GET", "api/x", {"query": {"a": value}}))
    assert decision.effect == "deny"
    assert "canary" not in repr(authority.events)
    assert "private" not in decision.reason
    assert "private-name" in decision.remedy


@pytest.mark.parametrize("path", ["x", "a\"b,'c", "**", "%C3%A9/", "a" * 5000], ids=range(5))
@pytest.mark.parametrize("name", ["http:PUT", "http:BREW"])
def test_the_rule_in_a_remedy_allows_the_call_and_little_else(name, path):
    action = Action(name, f"api/{path}")
    rules = tomllib.loads(Recorded().check(action).remedy.partition("\n")[2])["rules"]
    assert Recorded(*rules).check(action).effect == "allow"
    assert Recorded(*rules).check(Action(name, "api/other/path")).effect == "deny"


@pytest.mark.parametrize("place", ["a.test:22", "[2001:db8::1]:443", "127.0.0.1:81"])
def test_the_flag_in_a_remedy_allows_the_connection(place):
    action = Action("net:connect", place)
    entry = Recorded().check(action).remedy.removeprefix("add --allow ").strip("'")
    assert Recorded(allow=[entry]).check(action).effect == "allow"


def test_needs_names_what_the_covering_rules_read():
    authority = Recorded(NO_ADMIN, {"effect": "allow", "action": "http:POST", "only": ["json.a"]})
    assert authority.needs(GET) == {"query"}
    assert authority.needs(Action("http:POST", "api/x")) == {"query", "json", "form"}
    assert Recorded(READ).needs(GET) == set()


def test_new_rules_that_need_what_was_never_read_end_the_call():
    authority = Recorded(READ)
    assert authority.still_allows(permits([GET], False))
    authority.update(policy(READ, NO_ADMIN))
    assert authority.still_allows(permits([Action("http:GET", "api/x", {"query": {}})], False))
    assert authority.events == []
    assert not authority.still_allows(permits([GET], False))
    assert authority.ask(GET).code == authority.denials[0].code == "unreadable"


def test_a_name_resolves_only_if_some_port_of_it_could_be_allowed():
    deny = {"effect": "deny", "action": "net:connect", "resource": ["no.a.test", "half.a.test:80"]}
    authority = Recorded(deny, allow=["*.a.test"])
    names = ["api.test", "B.a.test.", "half.a.test", "no.a.test", "a.test", "a b.a.test"]
    assert [authority.may_resolve(name) for name in names] == [True] * 3 + [False] * 3


def test_ports_are_those_named_outright():
    wide = {"effect": "allow", "action": "net:connect", "resource": ["*:22", "b.test:*"]}
    authority = Recorded(wide, allow=["a.test", "127.0.0.1:81"])
    assert authority.ports() == {22, 80, 81, 443, 8443}
    assert authority.ports("localhost") == {81}


def test_deciding_does_not_load_asyncio():
    code = "import sys, fumehood.authority; print('asyncio' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_long_texts_are_recorded_as_their_start_and_a_hash():
    authority, long = Recorded(), "api/" + "\u00e9" * 30_000
    authority.ask(Action("http:GET", long))
    authority.refuse(Action(long, long), "code", long, long)
    for record in (*authority.events, *authority.denials):
        assert all(len(record[key].encode()) < 2200 for key in ("action", "resource", "reason", "remedy"))
        assert record["resource"].startswith(long[:1000])
        assert hashlib.sha256(long.encode()).hexdigest() in record["resource"]


def test_a_path_that_is_too_much_work_to_decode_is_unreadable():
    authority = Recorded(READ, {**NO_ADMIN, "resource": "api/admin/**"})
    assert authority.ask(Action("http:GET", "api/%252570")).effect == "allow"
    action = Action("http:GET", "api/%" + "25" * 20_000)
    assert authority.needs(action) == set()
    decision = authority.ask(action)
    assert decision.code == "unreadable"
    assert "shorter path" in decision.remedy
