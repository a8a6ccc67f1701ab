"""What the front reads of a connection that passes through: its opening, a ClientHello, HTTP/2 frames."""

import ssl
from contextlib import suppress

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.protocols.h2c import FrameReader
from fumehood.protocols.http1 import BadRequest
from fumehood.protocols.opening import MAX_LINE, PREFACE, classify
from fumehood.protocols.tls import MAX_HELLO, BadHello, HelloParser


def real_hello(name):
    context, out = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


def vector(prefix, data):
    return len(data).to_bytes(prefix) + data


def records(message, size=16384):
    return b"".join(b"\x16\x03\x01" + vector(2, message[n : n + size]) for n in range(0, len(message), size))


def sni(*names):
    return b"\0\0" + vector(2, vector(2, b"".join(b"\0" + vector(2, name) for name in names)))


def hello(extensions, after=b""):
    start = b"\x03\x03" + bytes(32) + vector(1, b"") + vector(2, b"\x13\x01") + vector(1, b"\0")
    return b"\x01" + vector(3, start + vector(2, extensions) + after)


def name_in(*pieces):
    parser = HelloParser()
    assert [parser.feed(piece) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    return parser.server_name


def test_the_name_is_found_at_every_split_into_segments_and_records():
    wire = real_hello("api.test")
    for n in range(1, len(wire)):
        assert name_in(wire[:n], wire[n:]) == b"api.test"
        assert name_in(records(wire[5:], n)) == b"api.test"


def test_a_hello_may_have_no_name():
    assert name_in(real_hello(None)) is None


@pytest.mark.parametrize(
    "wire",
    [
        records(hello(sni(b"a.test") + sni(b"b.test"))),
        records(hello(sni(b"a.test", b"b.test"))),
        records(hello(sni(b"a.test"), after=sni(b"b.test"))),
        records(hello(sni(b"a.test")[:-1])),
        records(hello(sni(b"a.test")) + hello(sni(b"b.test"))),
        b"\x15\x03\x01\0\x02\x01\0" + records(hello(sni(b"a.test"))),
        b"\x16\x03\x01\0\0",
        records(b"\x02\0\0\0"),
        records(b"\x01\xff\xff\xff" + bytes(MAX_HELLO)),
    ],
    ids=lambda wire: str(len(wire)),
)
def test_a_hello_that_could_be_read_two_ways_is_refused(wire):
    assert name_in(records(hello(sni(b"a.test")))) == b"a.test"
    with pytest.raises(BadHello):
        HelloParser().feed(wire)


@given(st.lists(st.tuples(st.integers(0, 66), st.integers(0, 255)), max_size=4))
def test_a_damaged_hello_gives_a_name_from_the_wire_or_a_refusal(changes):
    wire, parser = bytearray(records(hello(sni(b"api.test")))), HelloParser()
    for place, byte in changes:
        wire[place] = byte
    with suppress(BadHello):
        parser.feed(bytes(wire))
    assert (parser.server_name or b"") in wire


OPENINGS = {
    "tls": [real_hello("a.test"), b"\x15\x03\x01\0\x02\x01\0", b"\x16\0\0\0\x10\x01"],
    "http2": [PREFACE],
    "http1": [
        b"GET / HTTP/1.1\r\n",
        b"get / http/1.1\r\n",
        b"\r\n\r\n\nGET / HTTP/1.1\r\n",
        b" GET\t/\tHTTP/1.1\n",
        b"BREW /pot HTTP/1.1\r\n",
        b"CONNECT a.test:443 HTTP/1.1\r\n",
        b"GET http://a.test/\r\n",
        b"\r\n" * 200,
    ],
    "other": [
        b"SSH-2.0-OpenSSH_9.2\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"*1\r\n$4\r\nPING\r\n",
        b"GET key\r\n",
        b"EHLO a.test\r\n",
        b"ls /tmp\n",
        b"\x81\x85abcd",
    ],
}


@pytest.mark.parametrize(("kind", "wire"), [(k, w) for k in OPENINGS for w in OPENINGS[k]], ids=lambda _: "")
def test_no_split_changes_what_an_opening_is_taken_for(kind, wire):
    assert classify(wire) == kind
    assert {classify(wire[:n]) for n in range(len(wire))} <= {None, kind}


def test_a_first_line_is_read_only_so_far():
    assert classify(b"x" * MAX_LINE) == "other"
    assert classify(b"BREW /" + b"x" * MAX_LINE) == "http1"


@given(
    st.lists(st.sampled_from([b"GET", b" ", b"/", b"\r", b"\n", b"HTTP/1.1", b"x", b"\0", b"\x16", b"\x03"]))
)
def test_a_verdict_is_final(words):
    wire = b"".join(words)
    assert {classify(wire[:n]) for n in range(len(wire))} <= {None, classify(wire)}


def frame(kind, flags, stream, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def test_http2_hosts_are_found_at_every_split_and_the_frames_are_unchanged():
    encode = hpack.Encoder().encode
    first = encode([(":method", "POST"), (":authority", "a.test"), ("host", "b.test")])
    wire = PREFACE + frame(4, 0, 0, b"")
    wire += frame(1, 0x28, 1, b"\x02" + bytes(5) + first[:4] + bytes(2)) + frame(9, 4, 1, first[4:])
    wire += frame(0, 0, 1, b"body") + frame(1, 5, 1, encode([("trailer", "1")]))
    wire += frame(1, 5, 3, encode([(":authority", "a.test")]))
    for n in range(len(wire)):
        reader = FrameReader()
        pieces = [*reader.feed(wire[:n]), *reader.feed(wire[n:])]
        assert [host for hosts, _ in pieces for host in hosts] == [b"a.test", b"b.test", b"a.test"]
        assert b"".join(raw for _, raw in pieces) == wire


@pytest.mark.parametrize(
    "frames",
    [
        frame(1, 4, 1, hpack.Encoder().encode([(":method", "GET")])),
        frame(1, 4, 1, hpack.Encoder().encode([(":method", "CONNECT"), (":authority", "a.test")])),
        frame(1, 0, 1, b"") + frame(0, 0, 1, b""),
        frame(1, 0, 1, b"") + frame(9, 0, 1, b"") * 8000,
        frame(1, 0xC, 1, b"\x09"),
        frame(1, 4, 1, b"\xff\x7f"),
    ],
    ids=lambda frames: str(len(frames)),
)
def test_http2_headers_that_cannot_be_checked_are_refused(frames):
    with pytest.raises(BadRequest):
        list(FrameReader().feed(PREFACE + frames))


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 9]), st.integers(0, 63), st.just(1), st.binary(max_size=12)))
)
def test_any_http2_frames_pass_unchanged_or_are_refused(frames):
    wire, passed = PREFACE + b"".join(frame(*parts) for parts in frames), b""
    with suppress(BadRequest):
        for _, raw in FrameReader().feed(wire):
            passed += raw
    assert wire.startswith(passed)
