import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fumehood.protocols.http1 import MAX_HEAD, BadRequest, Body, Head, RequestParser

GET = b"GET /@scope%2fpkg?q=1 HTTP/1.1\r\nHost: api.test\r\nX-One:  a b \r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: api.test\r\n"
CHUNKED = POST + b"Transfer-Encoding: Chunked\r\n\r\n"
SEVERAL = (
    GET
    + POST
    + b"Content-Length: 5\r\n\r\nhello\r\n"
    + CHUNKED
    + b'3;a=b;c="d e"\r\nabc\r\n00A\r\n0123\r\n6789\r\n0\r\nSum: 1\r\n\r\n'
    + CHUNKED
    + b"0\r\n\r\n"
)


def parse(*pieces):
    """Each whole request as (head, body, trailers), or the refusal's status."""
    parser, requests, raw = RequestParser(), [], b""
    try:
        for event in (event for piece in pieces for event in parser.feed(piece)):
            raw += event.raw
            if isinstance(event, Head):
                head, body = event, b""
            elif isinstance(event, Body):
                body += event.data
            else:
                requests.append((head, body, event.trailers))
    except BadRequest as refusal:
        return refusal.status
    assert raw + parser.rest() == b"".join(pieces)
    return requests


def splits(wire):
    yield [bytes([byte]) for byte in wire]
    yield from ([wire[:n], wire[n:]] for n in range(len(wire) + 1))


def test_requests_are_the_same_at_every_split():
    whole = parse(SEVERAL)
    assert [(head.length, body, trailers) for head, body, trailers in whole] == [
        (0, b"", []),
        (5, b"hello", []),
        (None, b"abc0123\r\n6789", [(b"Sum", b"1")]),
        (None, b"", []),
    ]
    head = whole[0][0]
    assert (head.target, head.authority, head.headers) == (
        b"/@scope%2fpkg?q=1",
        "api.test",
        [(b"X-One", b"a b")],
    )
    assert all(parse(*pieces) == whole for pieces in splits(SEVERAL))


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        *(
            (POST + fields + b"\r\n\r\n", 400)
            for fields in [
                b"Content-Length: 1\r\nTransfer-Encoding: chunked",
                b"Content-Length: 1\r\nContent-Length: 1",
                *(b"Content-Length: " + n for n in [b"1, 1", b"+1", b"-1", b"0x1", b"", b"1_0", b"9" * 19]),
                *(b"Transfer-Encoding: " + c for c in [b"gzip, chunked", b"identity", b"", b"\x0bchunked"]),
                b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
                *(b"A: b\nC: d", b"A: b\rC: d", b"A: b\r\n c", b"A : b", b": b", b"A", b"A: \0"),
                *(b"Host: api.test", b"Connection: close, Content-Length", b"Connection: host"),
            ]
        ),
        *(
            (CHUNKED + body, 400)
            for body in [
                *(b"1\na\r\n", b"1\r\nab\r\n", b"1\r\na\n", b"0x1\r\n", b" 1\r\n", b"1 \r\n", b"\r\n"),
                *(b"1;a\rb\r\n", b"f" * 16 + b"\r\n", b"1;" + b"a" * 1024, b"0\r\n\n"),
                *(b"0\r\nContent-Length: 1\r\n\r\n", b"0\r\nA : b\r\n\r\n"),
            ]
        ),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\nHost: a\n\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a@b\r\n\r\n", 400),
        (b"GET  / HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET /#a HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"GET / HTTP/1.2\r\nHost: a\r\n\r\n", 400),
        (b"GET http://b/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"POST / HTTP/1.0\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"\x16\x03\x01", 400),
        (b"CONNECT a:443 HTTP/1.1\r\nHost: a:443\r\n\r\n", 405),
        (POST + b"Expect: more\r\n\r\n", 417),
    ],
)
def test_doubtful_requests_are_refused_at_every_split(wire, status):
    assert {parse(*pieces) for pieces in splits(wire)} == {status}


def test_heads_and_trailers_are_bounded():
    def head(size):
        return (POST + b"A: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    assert len(parse(head(MAX_HEAD))) == 1
    assert parse(head(MAX_HEAD + 1)) == parse(b"a" * MAX_HEAD) == 431
    assert parse(POST + b"a:\r\n" * 1000 + b"\r\n") == parse(CHUNKED + b"0\r\n" + b"a" * MAX_HEAD) == 431


def test_an_absolute_target_for_the_same_host_becomes_a_path():
    [(head, _, _)] = parse(b"GET http://A.test:80?x HTTP/1.1\r\nHost: a.test\r\n\r\n")
    assert head.target == b"/?x"


def test_hop_by_hop_headers_are_left_out():
    [(head, _, _)] = parse(POST + b"Connection: X-Hop, close\r\nx-hop: 1\r\nKeep-Alive: 1\r\nB: 2\r\n\r\n")
    assert (head.headers, head.keep_alive) == ([(b"B", b"2")], False)


def test_bytes_after_a_request_to_upgrade_are_left_unparsed():
    parser = RequestParser()
    head, _ = parser.feed(GET[:-2] + b"Connection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n\x81\x00")
    assert (head.upgrade, parser.rest()) == ("websocket", b"\x81\x00")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(min_size=1)), st.integers(1, 50))
def test_any_chunks_give_their_bytes_back(chunks, step):
    wire = CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in chunks) + b"0\r\n\r\n"
    [(_, body, _)] = parse(*(wire[n : n + step] for n in range(0, len(wire), step)))
    assert body == b"".join(chunks)


def test_damaged_requests_have_one_outcome_however_they_are_split():
    chance = random.Random(1)
    for _ in range(3000):
        wire = bytearray(SEVERAL)
        at = chance.randrange(len(wire))
        wire[at : at + chance.randrange(3)] = bytes(chance.choices(b"\r\n :;0a\0\xff", k=chance.randrange(3)))
        cut = chance.randrange(len(wire))
        assert parse(wire[:cut], wire[cut:]) == parse(wire)
