"""What a person is shown of a held call is what the server gets."""

import hashlib
import json

import pytest

from fumehood import FumehoodError, Store
from fumehood.broker.held import MAX_SHOWN

READ = {"name": "read", "effect": "allow", "action": "http:GET"}
ASK = {"name": "write", "effect": "ask", "action": "http:POST"}


@pytest.mark.parametrize("size", [200_000, MAX_SHOWN + 500_000])
@pytest.mark.parametrize("framing", ["--http2", "--http1.1 -H 'Transfer-Encoding: chunked'"])
def test_the_request_is_shown_and_sent_as_it_was(serve, sandbox, eventually, secret, size, framing):
    server, body = serve(), json.dumps({"text": "x" * size})
    box = sandbox(server, rules=[ASK])
    box.write_file("body", body)
    call = box.start(f"curl -fsS {framing} -H 'x-note: hi' --json @body '{server.url}/upload?a=1'")
    (question,) = eventually(Store().approvals)
    shown = question.shown
    assert (shown["method"], shown["target"], shown["body"]) == ("POST", "/upload?a=1", body[:MAX_SHOWN])
    assert "x-note: hi" in shown["headers"]
    assert ("not_seen" in shown) == (size > MAX_SHOWN)
    assert question.attributes["query"] == {"a": "1"}
    assert secret not in str(shown)
    assert not server.requests
    Store().approve(question.id)
    assert call.wait(20).exit_code == 0
    assert server.requests[0].sha256 == hashlib.sha256(body.encode()).hexdigest()


def test_a_client_that_gives_up_withdraws_its_question(serve, sandbox, eventually):
    server, other = serve(), serve(tls=False, host="other.test")
    rules = [ASK, {"name": "hosts", "effect": "ask", "action": "net:connect"}]
    box = sandbox(server, allow=[other], rules=rules)
    for arguments in (["--http1.1", "-dx", server.url], ["--http2", "-dx", server.url], [other.url]):
        call = box.start(["curl", "-s", *arguments])
        eventually(Store().approvals)
        call.cancel()
        eventually(lambda: not Store().approvals())
    assert not server.requests
    assert not other.connections


def test_waiting_calls_leave_room_to_inspect_others(serve, sandbox, eventually):
    server = serve()
    box = sandbox(server, rules=[ASK])
    box.write_file("body", json.dumps({"text": "x" * 200_000}))
    box.start(f"for n in 1 2 3 4; do curl -s --json @body {server.url} & done; wait")
    assert eventually(lambda: len(Store().approvals()) == 4)


def test_new_rules_keep_a_waiting_call_and_what_is_spent(serve, sandbox, policy_for, eventually):
    server = serve()
    options = {"rules": [READ, ASK], "budgets": [{"name": "calls", "action": "http:*", "max": 2}]}
    box = sandbox(server, **options)
    assert box.run(["curl", "-fsS", f"{server.url}//two;readings"]).exit_code == 0
    call = box.start(["curl", "-fsS", "-dx", server.url])
    (question,) = eventually(Store().approvals)
    box.update_rules(policy_for(server, **options))
    Store().approve(question.id)
    assert call.wait(20).exit_code == 0
    assert [denial.code for denial in box.run(["curl", server.url]).denials] == ["over_budget"]
    assert len(server.requests) == 2


def test_a_decider_with_a_broken_model_refuses_the_launch(sandbox, outside):
    (outside / "model.fga").write_text("not a model")
    (outside / "tuples.json").write_text("[]")
    files = {"model": str(outside / "model.fga"), "tuples": str(outside / "tuples.json")}
    check = {"action": "net:connect", "relation": "r", "object": "host:a"}
    with pytest.raises(FumehoodError, match=r"model\.fga"):
        sandbox(deciders=[{"engine": "openfga", **files, "checks": [check]}], principal="user:anne")
