"""Reading from an untrusted service, judged by what the servers saw."""

import asyncio
from unittest.mock import Mock

import pytest
import uvloop
from gateways import gateway_for
from servers import accept_early

from fumehood import Store
from fumehood.authority import Authority, permits
from fumehood.broker.ongoing import Ongoing
from fumehood.broker.router import Router
from fumehood.ipc.gateway.messages import Request
from fumehood.model import Action
from fumehood.policy import Policy

ALL = {"name": "all", "effect": "allow", "action": "http:*"}
UNTRUSTED = {"untrusted": True}
CARRY = """
import socket, subprocess, sys
out = socket.create_connection((sys.argv[1], int(sys.argv[2])))
out.sendall(b"before\\n")
out.recv(99)
print(subprocess.check_output(["curl", "-fsS", sys.argv[3]], text=True), end="")
try:
    out.sendall(b"after\\n")
    print(out.recv(99).decode(), end="")
except OSError:
    print("cut")
"""
TALK = """
import os, socket, sys
out = socket.create_connection((sys.argv[1], int(sys.argv[2])))
out.sendall(b"GET / HTTP/1.1\\r\\nHost: api.test\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n"
            b"Sec-WebSocket-Version: 13\\r\\nSec-WebSocket-Key: " + b"A" * 22 + b"==\\r\\n\\r\\n")
seen = b""
while b"welcome" not in seen:
    seen += out.recv(999) or sys.exit("closed")
out.sendall(b"\\x81\\x84\\0\\0\\0\\0data")
out.settimeout(float(sys.argv[3]))
try:
    print(out.recv(99)[2:].decode())
except TimeoutError:
    print("silence")
"""
UPLOAD = """
import socket, sys, time
out = socket.create_connection((sys.argv[1], int(sys.argv[2])))
out.sendall(b"PUT / HTTP/1.1\\r\\nHost: api.test\\r\\nContent-Length: 99\\r\\n\\r\\n")
seen = b""
while not seen.endswith(b"ok"):
    seen += out.recv(999) or sys.exit("closed")
out.sendall(b"data")
time.sleep(600)
"""


def once_tainted(effect, action):
    return {"name": "tainted", "effect": effect, "action": action, "when": {"tainted": True}}


@pytest.mark.parametrize("untrusted", [True, False])
def test_any_response_taints_and_new_rules_do_not_clear_it(serve, sandbox, policy_for, untrusted):
    server = serve()
    options = {"rules": [ALL, once_tainted("deny", "http:*")], "settings": {"untrusted": untrusted}}
    box = sandbox(server, **options)
    status = ["curl", "-so/dev/null", "-w%{http_code}", f"{server.url}/status?code=404"]
    assert box.run(status).stdout == "404"
    box.update_rules(policy_for(server, **options))
    assert box.run(status).stdout == ("403" if untrusted else "404")
    assert len(server.requests) == 2 - untrusted
    assert [event["source"] for event in box.events() if event["type"] == "taint"] == ["api"] * untrusted


@pytest.mark.usefixtures("own_python")
@pytest.mark.parametrize("effect", ["deny", "ask", "allow"])
def test_an_earlier_connection_carries_nothing_out(serve, tcp_server, sandbox, effect):
    server, other = serve(), tcp_server()
    box = sandbox(server, allow=[other], rules=[ALL, once_tainted(effect, "net:connect")], settings=UNTRUSTED)
    result = box.run(["python3", "-c", CARRY, other.host, str(other.port), server.url])
    assert result.stdout == ("hello\nafter\n" if effect == "allow" else "hello\ncut\n")
    assert ("after" in str(other.received)) == (effect == "allow")


@pytest.mark.usefixtures("own_python")
@pytest.mark.parametrize("effect", ["ask", "allow"])
def test_an_earlier_approval_does_not_answer_a_rule_on_taint(serve, tcp_server, sandbox, eventually, effect):
    server, other = serve(), tcp_server()
    ask = {"name": "ask", "effect": "ask", "action": "net:connect"}
    rules = [ALL, ask, once_tainted(effect, "net:connect")]
    box = sandbox(server, allow=[other], rules=rules, settings=UNTRUSTED)
    process = box.start(["python3", "-c", CARRY, other.host, str(other.port), server.url])
    Store().approve(eventually(Store().approvals)[0].id)
    process.wait(20)
    assert "before" in str(other.received)
    assert ("after" in str(other.received)) == (effect == "allow")


@pytest.mark.usefixtures("own_python")
@pytest.mark.parametrize(("effect", "answer"), [("deny", "silence\n"), ("allow", "data\n")])
def test_the_websocket_that_taints_may_listen_but_not_talk(serve, sandbox, effect, answer):
    server = serve(tls=False)
    box = sandbox(server, rules=[ALL, once_tainted(effect, "http:*")], settings=UNTRUSTED)
    seconds = "1" if effect == "deny" else "60"  # only silence has to be waited out
    assert box.run(["python3", "-c", TALK, server.host, str(server.port), seconds]).stdout == answer
    assert server.requests[0].body == (b"" if effect == "deny" else b"data")


@pytest.mark.usefixtures("own_python")
@pytest.mark.parametrize(("effect", "body"), [("deny", b""), ("allow", b"data")])
def test_the_upload_that_taints_ends_with_its_early_answer(tcp_server, sandbox, eventually, effect, body):
    bodies = []
    server = tcp_server(accept_early(bodies, 4))
    server.url = f"http://{server.authority}"
    box = sandbox(server, rules=[ALL, once_tainted(effect, "http:*")], settings=UNTRUSTED)
    box.start(["python3", "-c", UPLOAD, server.host, str(server.port)])
    assert eventually(lambda: bodies) == [body]


@pytest.mark.parametrize("key", ["untrusted", "screen"])
def test_nothing_is_delivered_if_it_cannot_be_logged(serve, policy_for, key):
    server = serve(routes={"*": lambda _: (200, [("X-Order", "obey")], b"obey")})

    stream, gateway = Mock(), gateway_for(policy_for(server, settings={key: True}))
    gateway.authority.log, denials = lambda kind, **_: 1 // (kind == "decision"), gateway.denials

    async def call():
        await (router := Router(gateway)).load()
        (service,) = router.services.values()
        await service.answer(stream, Request(1, "GET", "", b"/", [], 0, b""))
        router.close()

    uvloop.run(call())
    assert (len(server.requests), [denial.code for denial in denials]) == (1, ["audit_failed"])
    assert stream.send.call_args.args[0].status == 502
    assert "obey" not in repr(stream.mock_calls)


@pytest.mark.parametrize("broken", [True, False])
def test_a_call_is_cut_if_the_deciders_cannot_be_asked_about_it(broken):
    policy = Policy.from_dict({"rules": [{"effect": "allow", "action": "tool:call"}]})
    authority = Authority(policy, lambda *_, **__: 1, lambda _: None)
    authority.deciders = [Mock(**{"decide.return_value": ("allow", "")})]
    if broken:
        authority.on_loop.call = Mock(side_effect=RuntimeError("can't start new thread"))
    ongoing = Ongoing(authority, asyncio.create_task)

    async def call():
        with ongoing.holding(permits([Action("tool:call", "send")], approved=False)):
            await asyncio.Event().wait()

    async def is_cut():
        earlier = asyncio.create_task(call())
        await asyncio.sleep(0)
        # The second stands for a later response, which must not find the way out still open.
        for _ in range(2):
            await asyncio.gather(ongoing.taint("api", None), return_exceptions=True)
        return earlier.cancelled()

    assert asyncio.run(is_cut()) == broken
    authority.close()
