import hashlib
import json
from urllib.parse import urlencode

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood.protocols.attributes import MAX_BODY, Unreadable, inspect

JSON, FORM = b"application/json", b"application/x-www-form-urlencoded"
ROOTS = ["form", "graphql", "json", "query"]
seeded = settings(derandomize=True, deadline=None, database=None)


def read(root, body=b"", kind=JSON, target=b"/", headers=()):
    """None if it is unreadable."""
    found, unreadable = inspect(target, [*([(b"Content-Type", kind)] if kind else []), *headers], body)
    assert sorted([*found, *unreadable]) == ROOTS
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(found)) == found
    return found.get(root)


def test_an_empty_request_has_empty_roots():
    assert [read(root) for root in ROOTS] == [{}] * 4


def test_a_body_that_was_not_read_gives_no_roots_or_says_why():
    assert inspect(b"/?a=1", [], None) == ({"query": {"a": "1"}}, {})
    assert inspect(b"/", [], Unreadable("why"), query=False) == ({}, dict.fromkeys(ROOTS[:3], "why"))


def test_queries_and_forms_are_decoded():
    text, expected = b"a=b+c%2B&&%C3%A9&d==", {"a": "b c+", "é": "", "d": "="}
    assert read("query", target=b"/?" + text) == read("form", text, FORM) == expected


@pytest.mark.parametrize("text", [b"a=1&a=1", b"a=1&%61=2", b"a=1&a[]=2", b"a=1;b=2", b"a=%ff", b"a=%u0041"])
def test_doubtful_queries_and_forms_are_unreadable(text):
    assert read("query", target=b"/?" + text) is None
    assert read("form", text, FORM) is None


@pytest.mark.parametrize(
    "kind", [JSON + b'; charset="UTF-8"', b"application/a+json", b"text/plain", FORM, None]
)
def test_json_is_read_whatever_its_label(kind):
    assert read("json", b' {"a": [1, {"b": null}]}', kind) == {"a": [1, {"b": None}]}
    assert read("form", b'{"a": 1}', kind) == {}


@pytest.mark.parametrize(
    "body",
    [
        *(b'{"a":1,"a":1}', b'{"x":{"a":1,"\\u0041":2}}', '{"s":1,"\u017f":2}'.encode()),
        *(b'{"a":NaN}', b'{"a":-Infinity}', b'{"a":1e999}', b'{"a":18446744073709551616}'),
        *(b'{"a":"\\ud800"}', b'{"\\udc00":1}', b'{"a":"\xff"}', b"\xef\xbb\xbf{}", "{}".encode("utf-16")),
        *(b"{} {}", b'{"a":1,}', b"[{}]", b"a=1", b" "),
        pytest.param(b'{"a":' + b"9" * 5000 + b"}", id="digits"),
        pytest.param(b'{"a":' * 65 + b"1" + b"}" * 65, id="deep"),
        pytest.param(b"[" * 100_000, id="deeper"),
        pytest.param(b'{"a":[' + b"1," * 200_000 + b"1]}", id="many"),
        pytest.param(b"{}" + b" " * MAX_BODY, id="large"),
    ],
)
def test_doubtful_json_is_unreadable(body):
    assert read("json", body) is None
    assert read("json", body, b"text/plain") is None


def test_doubtful_labels_are_unreadable():
    assert read("json", b"{}", JSON + b"; charset=utf-7") is None
    assert read("json", b"{}", JSON + b", text/plain") is None
    assert read("json", b"{}", headers=[(b"content-type", FORM)]) is None
    assert read("json", b"{}", headers=[(b"Content-Encoding", b"gzip")]) is None
    assert read("form", b"--a\r\n", b"multipart/form-data; boundary=a") is None
    assert read("form", b"a=1", b"text/plain") is None
    assert read("json", b'{"a":"&b=1&"}', FORM) is read("form", b'{"a":"&b=1&"}', FORM) is None


def test_graphql_is_read_from_json_text_or_the_query():
    text, expected = "mutation M { x: drop }", {"operation": "mutation", "fields": ["drop"], "nested": []}
    persisted = {"persistedQuery": {"version": 1, "sha256Hash": hashlib.sha256(text.encode()).hexdigest()}}
    for more in ({}, {"operationName": "M"}, {"operationName": None}, {"extensions": persisted}):
        assert read("graphql", json.dumps({"query": text, **more}).encode()) == expected
    assert read("graphql", text.encode(), b"application/graphql") == expected
    assert read("graphql", target=b"/?" + urlencode({"query": text}).encode()) == expected


@pytest.mark.parametrize(
    ("body", "target"),
    [
        (b'[{"query":"{a}"}]', b"/"),
        (b'{"extensions":{"persistedQuery":{}}}', b"/"),
        (b'{"query":"{a}","extensions":{"persistedQuery":{"version":1,"sha256Hash":"0"}}}', b"/"),
        (b'{"query":"{a}","documentId":"1"}', b"/"),
        (b'{"query":"{a}","OperationName":"B"}', b"/"),
        (b'{"query":["{a}"]}', b"/"),
        (b'{"query":"{a}"}', b"/?query=mutation{b}"),
        (b'{"query":"{a}"}', b"/?a;query=mutation{b}"),
        (b"", b"/?extensions={}"),
        (b"", b"/?Query={a}"),
    ],
)
def test_doubtful_graphql_is_unreadable(body, target):
    assert read("graphql", body, target=target) is None


keys = st.text("abc", max_size=3)
leaves = st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(leaves | st.text(), lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=8)


@seeded
@given(st.dictionaries(keys, values, max_size=4), st.dictionaries(keys, st.text(), max_size=4))
def test_what_a_client_encodes_is_read_back(value, fields):
    assert read("json", json.dumps(value).encode()) == value
    assert read("query", target=b"/?" + urlencode(fields).encode()) == fields


parts = st.sampled_from([*b'{ } [ ] " : , \\ud800 "query" query = & % ; 1e999 a \xff extensions'.split()])
noise = st.lists(parts).map(b"".join) | st.binary()


@seeded
@given(noise, st.sampled_from([JSON, FORM, b"application/graphql"]) | noise, noise)
def test_any_bytes_give_every_root_a_value_or_a_reason(body, kind, query):
    assert isinstance(read("json", body, kind, b"/?" + query), dict | None)


@pytest.mark.parametrize("key", [b"+a", b"%20a", b"%5Ba%5D", b"]a", b"a%00b"])
def test_a_key_that_some_servers_read_as_the_plain_one_is_unreadable(key):
    assert read("query", target=b"/?x=1&" + key + b"=1") is None
    assert read("form", b"x=1&" + key + b"=1", FORM) is None
    assert read("query", target=b"/?a+b[]=" + key)
