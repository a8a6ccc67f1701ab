"""Unread bodies, services that share a host, and what inspection may hold or let through."""

import json

import pytest

from fumehood.broker.exchange import Outgoing
from fumehood.broker.gateway import MAX_LARGE_INSPECTIONS
from fumehood.broker.services import http as service
from fumehood.broker.upstream1 import SmugglingCheck
from fumehood.model import Action

ALL = {"name": "all", "effect": "allow", "action": "http:*"}
READS_JSON = [{**ALL, "when": {"json.t": "x"}}]
CURL = "curl -s --path-as-is -o /dev/null -w %{http_code} -H content-type:application/json"


def test_a_connection_is_reused_only_after_a_harmless_body(serve, sandbox):
    server = serve()
    box = sandbox(server)
    for method, body, reused, announced in [
        ("POST", '{"a": 1}\n', True, False),
        ("POST", json.dumps(["a" * 300_000]), True, False),
        *((method, "{}", False, True) for method in ("GET", "OPTIONS", "DELETE")),
        ("POST", "GET /canary HTTP/1.1\r\nX: ", False, True),
        ("POST", "GET /canary?", False, True),
        ("PUT", json.dumps(["a" * 300_000, " HTTP/1.1"]), False, False),
    ]:
        box.write_file("body", body)
        # Only in HTTP/1.1 does curl send a small body in one write with its head, in time to be announced.
        upload = f"{CURL} --http1.1 -X {method} --data-binary @body {server.url}/upload"
        result = box.run(f"{upload}; {CURL} {server.url}")
        first, second = server.requests[-2:]
        assert result.stdout == "200200"
        assert (first.connection == second.connection) == reused, (method, body[:30])
        assert (first.headers.get("connection") == "close") == announced, (method, body[:30])


@pytest.mark.parametrize(
    ("body", "harmless"),
    [(b'{"a":"http://b"}\r\n', True), (b"{\nGET /\thttp/1.1\n}", False), (b"{}UN", False), (b"a /{}", False)],
)
def test_a_body_is_judged_the_same_wherever_it_is_split(body, harmless):
    for size in range(1, len(body) + 1):
        leftover = SmugglingCheck(Outgoing("POST", b"api.test", b"/", [], len(body), None))
        for start in range(0, len(body), size):
            leftover.feed(body[start : start + size])
        assert leftover.harmless() == harmless


def test_a_path_that_could_be_another_services_is_refused(serve, sandbox):
    server = serve()
    box = sandbox(server, services={"admin": {"url": server.url + "/admin"}}, rules=[ALL])
    for path in ("//admin/x", "/admin;a/x", "/ADMIN/x", "/admin%2Fx"):
        assert [each.code for each in box.run(f"{CURL} '{server.url}{path}'").denials] == ["ambiguous_path"]
    plain = ["/admin/X;a", "/admin/", "/Administer//a%2Fb", "/"]
    for path in plain:
        assert box.run(f"{CURL} '{server.url}{path}'").stdout == "200"
    assert server.targets == plain
    assert ["authorization" in each.headers for each in server.requests] == [False, False, True, True]


def test_only_small_attributes_are_kept():
    action = Action("http:POST", "api/", {"query": {"a": "b"}, "json": {"a": "b" * service.LARGE}})
    assert service.without_large_attributes(action).attributes == {"query": {"a": "b"}}


def test_large_inspections_take_turns_and_small_ones_do_not_wait(serve, sandbox, own_python):
    server = serve(tls=False)
    box = sandbox(server, rules=READS_JSON)
    script = f"""
import select, socket, urllib.request
body = b'{{"t": "x", "pad": "%b"}}' % (b"a" * 200_000)
head = b"POST /upload HTTP/1.1\\r\\nHost: {server.authority}\\r\\nExpect: 100-continue\\r\\n"
def begin():
    sock = socket.create_connection(("{server.host}", {server.port}), timeout=10)
    sock.sendall(head + b"Content-Length: %d\\r\\n\\r\\n" % len(body))
    return sock
holders = [begin() for _ in range({MAX_LARGE_INSPECTIONS})]
assert all(b" 100 " in sock.recv(999) for sock in holders)
waiting = begin()
assert urllib.request.urlopen("{server.url}/upload", b'{{"t": "x"}}', 10).status == 200
assert not select.select([waiting], [], [], 0.3)[0]
holders[0].close()
assert b" 100 " in waiting.recv(999)
after = begin()
waiting.sendall(body)
assert b" 200 " in waiting.recv(999) and b" 100 " in after.recv(999)
"""
    result = box.run(["python", "-c", script + "print('done')"])
    assert result.stdout == "done\n", result.stderr


def test_json_may_not_override_the_method(serve, sandbox):
    server = serve()
    box = sandbox(server, rules=READS_JSON)
    refused = box.run(f"""{CURL} -d '{{"t": "x", "_method": "DELETE"}}' {server.url}""")
    assert [each.code for each in refused.denials] == ["method_override"] and not server.requests
    assert box.run(f"""{CURL} -d '{{"t": "x"}}' {server.url}""").stdout == "200"
