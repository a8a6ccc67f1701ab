"""Against the real opa, serving the example."""

import json
import socket
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from servers import HttpServer

from fumehood import Policy, Sandbox
from fumehood.authority.authority import Authority
from fumehood.authority.opa import read_result
from fumehood.model import Action

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/opa"
READ = Action("http:GET", "shop/orders")


@pytest.fixture
def opa(tool, eventually, tmp_path):
    tool("opa")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (tmp_path / "echo.rego").write_text(
        'package echo\nall := {"allow": false, "reason": json.marshal(input)}\n'
        "over if to_number(input.attributes.json.amount) > 100\ncapped if not over\n"
    )
    argv = ["opa", "run", "--server", "--skip-version-check", "--log-level=error", f"--addr=127.0.0.1:{port}"]

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*argv, EXAMPLE / "agent.rego", tmp_path / "echo.rego"]) as process:
        try:
            eventually(listening)
            process.url = f"http://127.0.0.1:{port}/v1/data"
            yield process
        finally:
            process.kill()


def policy_with(url, top=None, **keys):
    data = tomllib.loads((EXAMPLE / "policy.toml").read_text()) | (top or {})
    data["deciders"][0] |= {"url": url, "timeout": 30, **keys}
    return Policy.from_dict(data)


def authority_for(*arguments, **keys):
    policy = policy_with(*arguments, **keys)
    return closing(Authority(policy, lambda *_, **__: 1, lambda denial: None, owner="sb_0123456789abcdef"))


def refund(amount):
    return Action("http:POST", "shop/refunds", {"json": {"amount": amount}})


def test_opa_tightens_the_rules_and_its_absence_denies(opa):
    with authority_for(f"{opa.url}/agent/decision") as authority:

        def effect(action):
            return authority.authorize_blocking([action]).effect

        upload = Action("http:PUT", "shop/upload", {}, {"json": "it is not JSON"})
        assert effect(READ) == effect(refund(5)) == effect(upload) == "allow"
        assert effect(refund("5")) == effect(Action("http:DELETE", "shop/orders")) == "deny"
        assert effect(Action("http:GET", "other/orders")) == "deny"  # OPA would allow it
        assert authority.check_fully(refund(500)).effect == "ask"
        authority.taint("a page")
        assert (effect(READ), effect(upload)) == ("allow", "deny")
        opa.kill()
        opa.wait()
        assert effect(READ) == "deny"


def test_an_error_in_a_built_in_denies(opa):
    with authority_for(f"{opa.url}/echo/capped") as authority:
        effects = [authority.check_fully(refund(amount)).effect for amount in ("50", "5000", "5,000")]
    assert effects == ["allow", "deny", "deny"]


def test_an_undefined_rule_denies_all_that_the_decider_covers(opa):
    with authority_for(f"{opa.url}/agent/missing", action="http:POST") as authority:
        assert authority.authorize_blocking([READ]).effect == "allow"
        denied = authority.authorize_blocking([refund(5)])
    assert denied.effect == "deny"
    assert "undefined" in denied.remedy


def test_opa_is_sent_the_chosen_attributes_and_what_was_unreadable(opa):
    action = Action("http:POST", "shop/x", {"query": {"a": "1"}, "form": {"b": "2"}}, {"json": "too large"})
    with authority_for(f"{opa.url}/echo/all", send=["query", "json"]) as authority:
        assert authority.needs(action) == {"query", "json"}
        said = authority.authorize_blocking([action]).remedy
    sent = json.loads(said[said.index("{") :])
    assert sent.pop("time") > 1e9
    assert sent == {
        "action": "http:POST",
        "resource": "shop/x",
        "attributes": {"query": {"a": "1"}},
        "unreadable": {"json": "too large"},
        "principal": "user:anne",
        "tainted": False,
        "sandbox_id": "sb_0123456789abcdef",
    }


@pytest.mark.parametrize(
    "result",
    [
        *(False, None, 1, "true", "allow", [True], {}, {"reason": "x"}, {"allow": 1}, {"effect": ["allow"]}),
        *(
            {"allow": True, "effect": "deny"},
            {"allow": False, "effect": "allow"},
            {"allow": True, "reason": 1},
        ),
    ],
)
def test_only_a_clear_result_allows(result):
    assert read_result(True)[0] == read_result({"allow": True})[0] == "allow"
    assert read_result(result)[0] == "deny"


def test_a_sandbox_sends_only_what_opa_allows(opa, workspace, need):
    need("curl")
    size = 20_000_000
    (workspace / "big").write_bytes(bytes(size))
    with closing(HttpServer(None, host="localhost")) as shop:
        policy = policy_with(f"{opa.url}/agent/decision", {"services": {"shop": {"url": shop.url}}})
        with Sandbox(policy, workspace=workspace) as box:

            def status(path, *options):
                curl = ["curl", "-sS", "-o", "/dev/null", "-w", "%{http_code}"]
                return box.run([*curl, *options, shop.url.rstrip("/") + path]).stdout

            as_json = ("-H", "Content-Type: application/json", "-d")
            assert status("/refunds", *as_json, '{"amount": 5}') == "200"
            assert status("/refunds", *as_json, '{"amount": -5}') == "403"
            assert status("/refunds", *as_json, '{"amount": 5') == "403"
            assert status("/upload", "-T", "big") == "200"
        assert [(r.path, r.size) for r in shop.requests] == [("/refunds", 13), ("/upload", size)]
