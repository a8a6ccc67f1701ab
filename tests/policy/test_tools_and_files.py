import pytest

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy import Policy
from fumehood.policy.matching import Rulebook

API = {"api": {"url": "https://api.test/v1"}}
TOOLS = {"effect": "allow", "action": "tool:*"}


def test_tool_rules_need_no_network_and_ask_beats_allow():
    ask = {"effect": "ask", "action": "tool:call", "resource": "send_*", "when": {"args.to": "*@other.test"}}
    policy = Policy.from_dict({"rules": [TOOLS, ask], "tools": {"untrusted": ["read_*"]}})
    rules = Rulebook(policy.rules)
    assert policy.network.mode == "disabled"
    assert rules.decide(Action("tool:call", "Send_mail", {"args": {"to": "a@other.test"}})).effect == "ask"
    assert rules.decide(Action("tool:call", "send_mail"), inspected=True).effect == "allow"
    assert [rules.may_ask(Action("tool:call", name)) for name in ("send_mail", "read")] == [True, False]
    assert [policy.tools.is_untrusted(name) for name in ("Read_mail", "send")] == [True, False]


@pytest.mark.parametrize(
    "data",
    [
        {"rules": [{"effect": "ask", "action": "file:*"}]},
        {"budgets": [{"action": "file:delete", "max": 3}]},
        {"filesystem": {"staging": "copy"}},
    ],
)
def test_what_only_staging_enforces_loads_but_runs_only_staged(data):
    policy = Policy.from_dict(data)
    with pytest.raises(PolicyError, match="staged mode"):
        policy.require_runnable()
    policy.merged({"filesystem": {"mode": "staged"}}).require_runnable()


def test_switching_the_network_off_keeps_what_guards_tools():
    rules = [TOOLS, {"effect": "deny", "action": "*", "when": {"tainted": True}}]
    budgets = [{"action": ["http:*", "tool:call"], "max": 1}, {"action": "http:*", "max": 1}]
    policy = Policy.from_dict({"services": API, "rules": rules, "budgets": budgets})
    offline = policy.merged({"network": {"mode": "disabled"}})
    offline.require_runnable()
    assert (offline.network.mode, [b.action for b in offline.budgets]) == ("disabled", [("tool:call",)])
    assert Rulebook(offline.rules).decide(Action("tool:call", "a", {"tainted": True})).effect == "deny"


def test_an_attribute_of_another_kind_of_action_is_absent():
    rules = [{"effect": "allow", "action": "*"}, {"effect": "deny", "action": "*", "when": {"args.n": 1}}]
    book = Rulebook(Policy.from_dict({"services": API, "rules": rules}).rules)
    assert book.decide(Action("http:GET", "api/v1"), inspected=True).effect == "allow"
    assert book.decide(Action("tool:call", "a", {"args": {"n": 1}})).effect == "deny"


def test_services_may_not_differ_only_by_case():
    with pytest.raises(PolicyError, match="only by case"):
        Policy.from_dict({"services": {**API, "other": {"url": "https://api.test/V1"}}})


def test_notify_runs_beside_the_file_that_names_it(tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/base.toml").write_text('approvals.notify = ["./tell"]')
    (tmp_path / "p.toml").write_text('include = ["team/base.toml"]\napprovals.timeout = "1m"')
    approvals = Policy.load(tmp_path / "p.toml").approvals
    assert (approvals.timeout, approvals.folder.rstrip("/")) == (60, str(tmp_path / "team"))
