"""Each call ends in one stated outcome: in the result, the log, and the words of `run` and `approve`."""

import json
import socket
import threading
from contextlib import closing

import msgspec
import pytest
from servers import HttpServer

import fumehood
from fumehood.cli.output import denial_lines
from fumehood.integrations.feedback import explain
from fumehood.model import Denial


def policy(port, effect="allow", **more):
    return fumehood.Policy.from_dict(
        {
            "network": {"resolve": {"api.test": "127.0.0.1"}},
            "services": {"api": {"protocol": "http", "url": f"http://api.test:{port}"}},
            "rules": [{"effect": effect, "action": "http:POST"}],
            **more,
        }
    )


def post(port, amount=200):
    return ["curl", "-sS", "--json", f'{{"amount": {amount}}}', f"http://api.test:{port}/refunds"]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.settimeout(30)
        yield sock


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut"])
def test_a_call_that_the_server_got_and_did_not_answer_is_not_called_denied(listener, workspace, reply):
    def break_off():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(reply)

    threading.Thread(target=break_off, daemon=True).start()
    port = listener.getsockname()[1]
    result = fumehood.run(post(port), policy=policy(port), workspace=workspace)
    (denial,) = result.denials
    assert denial.outcome == "failed"
    assert "failed http:POST api/refunds, which may have taken effect" in denial_lines(denial)[0]
    assert "policy refused" not in explain(result) and "may have taken effect" in explain(result)
    allow, end = (e for e in fumehood.Store().events("last") if e["type"] in ("decision", "outcome"))
    assert (end["type"], end.get("effect"), end["code"]) == ("outcome", None, denial.code)
    assert (end["of"], end["outcome"]) == (allow["seq"], "failed")


def test_a_call_with_no_connection_was_not_sent_and_a_denied_one_was_refused(workspace):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        with fumehood.Sandbox(policy(port), workspace) as box:
            results = box.run(post(port)), box.run([*post(port), "-X", "PUT"])
    assert [result.denials[0].outcome for result in results] == ["not_sent", "refused"]


def test_a_call_that_its_client_left_at_the_server_may_have_taken_effect(listener, workspace):
    port = listener.getsockname()[1]
    with fumehood.Sandbox(policy(port), workspace) as box:
        command = box.start(post(port))
        with listener.accept()[0] as connection:
            assert connection.recv(65536).startswith(b"POST /refunds")
            command.cancel()
            box.close()
    assert [e["outcome"] for e in fumehood.Store().events(box.id) if e["type"] == "outcome"] == ["failed"]


def test_a_call_that_new_rules_stop_at_the_server_may_have_taken_effect(listener, workspace):
    port = listener.getsockname()[1]
    with fumehood.Sandbox(policy(port), workspace) as box:
        command = box.start(post(port))
        with listener.accept()[0] as connection:
            assert connection.recv(65536).startswith(b"POST /refunds")
            box.update_rules(policy(port, "deny"))
            assert [denial.outcome for denial in command.wait().denials] == ["refused", "failed"]


def test_approve_says_which_of_two_refunds_was_sent(cli, workspace, eventually):
    budgets = [{"name": "refunds", "action": "http:POST", "sum": "json.amount", "max": 250}]
    with (
        closing(HttpServer(routes={"*": lambda _: (201, [], b"ok")})) as server,
        fumehood.Sandbox(policy(server.port, "ask", budgets=budgets), workspace) as box,
    ):
        for _ in range(2):
            box.start(post(server.port))
        eventually(lambda: len(fumehood.Store().approvals()) == 2)
        first, second = fumehood.Store().approvals()
        assert "unreadable" not in cli("approvals").stdout
        assert "outcome: sent: the server answered 201" in cli("approve", first.id).stderr
        said = json.loads(cli("approve", second.id, "--json").stdout)
        assert (said["approved"], said["outcome"]) == (True, "refused") and "refunds" in said["detail"]
        assert server.targets == ["/refunds"]


def test_a_denial_that_an_earlier_release_stored_gets_its_outcome():
    stored = {"action": "http:GET", "resource": "a", "rule": None, "reason": "", "remedy": ""}
    codes = ("no_rule", "upstream_failed", "unreachable", "approval_timeout")
    found = [msgspec.convert(stored | {"code": code}, Denial).outcome for code in codes]
    assert found == ["refused", "failed", "not_sent", "timed_out"]
