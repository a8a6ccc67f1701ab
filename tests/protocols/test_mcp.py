"""Reading MCP messages, the headers that repeat them, and event streams."""

import json
import random
from types import SimpleNamespace

import pytest
from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map
from mcp_types.methods import CLIENT_NOTIFICATIONS, CLIENT_REQUESTS

from fumehood.protocols import http, mcp

pytestmark = pytest.mark.once
REQUEST = SimpleNamespace(headers=[(b"Content-Type", b"application/json")])
CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send","arguments":{"to":["a"]}}}'
STREAM = b'\xef\xbb\xbfid: 1\r\ndata: {"a":\r\ndata:1}\r\n\r\n: hi\n\nretry: 5\rdata\r\rdata: unfinished\n'


def read(body, complete=True):
    found, unreadable = mcp.read(REQUEST, body, complete, None)
    return mcp.Message(**found), unreadable.get("message")


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


def events(*pieces):
    parser = mcp.Events()
    return [event for piece in pieces for event in parser.feed(piece)]


@pytest.mark.parametrize(
    ("body", "action", "names"),
    [
        (CALL, "mcp:call", ["send"]),
        (request("resources/subscribe", uri="a:b"), "mcp:read", ["a:b"]),
        (request("subscriptions/listen", notifications={"resourceSubscriptions": ["a"]}), "mcp:read", ["a"]),
        (request("subscriptions/listen", notifications={"toolsListChanged": True}), "", []),
        (request("completion/complete", ref={"type": "ref/prompt", "name": "p"}), "mcp:prompt", ["p"]),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', "", []),
    ],
)
def test_a_message_names_its_action(body, action, names):
    message, why = read(body)
    assert (message.action, message.names, why) == (action, names, None)


def test_every_method_that_the_official_sdk_sends_is_known():
    for method, revision in CLIENT_REQUESTS:
        assert revision < "2025-11-25" or read(request(method))[0].method == method
    for method, revision in CLIENT_NOTIFICATIONS:
        assert revision < "2025-11-25" or method in mcp.NOTIFICATIONS


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"id":1,', b""),
        (b'"id":1', b'"id":true'),
        (b'"id":1', b'"id":1,"result":{}'),
        (b'"method"', b'"Method"'),
        (b"arguments", "argument\u017f".encode()),
        (b'"to"', b'"t\\u006f":1,"to"'),
        (b'"send"', b'"send\\u0000"'),
        (b'"send"', b'["send"]'),
        (b'{"to":["a"]}', b'"{}"'),
        (b'["a"]', b"NaN"),
        pytest.param(b'["a"]', b"[" * 5000 + b"]" * 5000, id="deep"),
        (b'"a"', b'"\xff"'),
    ],
)
def test_a_doubtful_call_is_refused(old, new):
    message, why = read(CALL.replace(old, new))
    assert why
    assert not message.names


def test_no_part_of_a_message_is_taken_for_the_whole():
    assert all(read(CALL[:size])[1] for size in range(len(CALL)))
    assert read(CALL, complete=False)[1]


def test_a_damaged_call_is_refused_or_read_as_json_reads_it():
    dice, accepted = random.Random(5), 0
    for _ in range(5000):
        at = dice.randrange(len(CALL))
        body = CALL[:at] + bytes(dice.choices(b'{}[]",:\\ a1\xff', k=dice.randrange(3))) + CALL[at + 1 :]
        message, why = read(body)
        if not why:
            params, accepted = json.loads(body)["params"], accepted + 1
            assert (message.names, message.args) == ([params["name"]], params.get("arguments", {}))
    assert accepted


@pytest.mark.parametrize(
    "uri", ["f:///a/../b", "f:///a/%2e%2E/b", "f:///a/%252e%252e", "f:../b", "f:///a\\b"]
)
def test_a_uri_that_could_leave_its_prefix_is_refused(uri):
    with pytest.raises(http.Unacceptable):
        mcp.uri_readings(uri)


def test_a_uri_is_decided_with_and_without_its_query():
    assert mcp.uri_readings("f:///%73ecret?x#y") == ["f:///secret?x#y", "f:///secret"]


@pytest.mark.parametrize("value", ["eu", " é\n", "=?base64?YQ==?=", "", 7, -1, True])
def test_the_official_clients_parameter_headers_agree_only_with_their_arguments(value):
    schema = {"properties": {"a": {"properties": {"b": {"type": "string", "x-mcp-header": "B"}}}}}
    sent = mcp_param_headers(x_mcp_header_map(schema), {"a": {"b": value}})
    headers = [(name.encode(), text.encode()) for name, text in sent.items()]
    mcp.check_parameters(headers, dict(mcp.declared_parameters(schema, {"a": {"b": value}})))
    for other in ({"a": {"b": "other"}}, {"a": 1}, {}):
        with pytest.raises(http.Unacceptable):
            mcp.check_parameters(headers, dict(mcp.declared_parameters(schema, other)))


def test_events_are_the_same_at_every_split():
    expected = [(b"id: 1\n", b'{"a":\n1}'), (b":\n", None), (b"retry: 5\n", b"")]
    assert all(events(STREAM[:at], STREAM[at:]) == expected for at in range(len(STREAM) + 1))


def test_any_stream_reads_alike_bytewise_and_once_rewritten():
    dice, parts = random.Random(5), [b"data", b"id", b":", b" ", b"\r", b"\n", b"\n", b"x", b"\xef\xbb\xbf"]
    for _ in range(2000):
        stream = b"".join(dice.choices(parts, k=30))
        found = events(stream)
        assert events(*(bytes([byte]) for byte in stream)) == found
        assert events(*(mcp.event(*event) for event in found)) == found
