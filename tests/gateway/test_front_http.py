"""The front's HTTP, between real sockets and a supervisor's end of the link that each test plays."""

import asyncio
import json
import socket
import ssl
import threading
import time
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import pytest
import uvloop
from hyperframe.frame import GoAwayFrame

from fumehood.front import client, exchange, http, http2
from fumehood.ipc.gateway import messages
from fumehood.ipc.gateway.link import Link, StreamClosed
from fumehood.ipc.gateway.messages import Continue, End, Inspect, Refused, Response

GET = b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: api.test\r\nContent-Type: application/json\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
OK = Response(200, b"OK", [], 2, b"ok")
OK_BYTES = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAMED = Response(200, b"OK", [], None, None)


class Front:
    def __init__(self):
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        self.socks, self.served = [], []
        self.call(self.start())

    async def start(self):
        self.opened = asyncio.Queue()
        self.link = Link(messages.TO_FRONT, None, list)
        self.theirs = Link(messages.FROM_FRONT, lambda *both: self.opened.put_nowait(both), list)
        for link, sock in zip((self.link, self.theirs), socket.socketpair(), strict=True):
            await self.loop.connect_accepted_socket(lambda link=link: link, sock)

    def call(self, work, seconds=10):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, seconds), self.loop).result()

    def connect(self, data=b"", certificate=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sock = socket.create_connection(listener.getsockname(), timeout=10)
            accepted = listener.accept()[0]
        sock.sendall(data)
        self.socks.append(sock)
        serving = http.serve(self.link, messages.Serve(1, "http", "api.test", 443, certificate), accepted)
        self.served.append(asyncio.run_coroutine_threadsafe(serving, self.loop))
        return sock

    def next(self):
        return self.call(self.opened.get())

    def refusal(self):
        while not isinstance(first := self.next()[1], Refused):
            pass
        return first.code

    def send(self, stream, *items):
        async def send():
            for item in items:
                await stream.write(item) if isinstance(item, bytes) else stream.send(item)

        self.call(send())

    def receive(self, stream):
        return self.call(stream.receive())

    def body(self, stream):
        data = bytearray()
        while isinstance(item := self.receive(stream), bytes):
            data += item
        return data, item.trailers

    def close(self):
        try:
            for sock in self.socks:
                sock.close()
            self.loop.call_soon_threadsafe(self.theirs.transport.abort)
            for served in self.served:
                served.result(10)
        finally:
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()


@pytest.fixture
def front(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    front = Front()
    yield front
    front.close()
    assert exchange.Exchange.held_by_all == 0


def until(sock, ending=None):
    data = b""
    while not (ending and data.endswith(ending)) and (more := sock.recv(1 << 16)):
        data += more
    return data


def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def test_pipelined_requests_are_answered_in_order_after_a_half_close(front):
    sock = front.connect(GET + POST + b"Content-Length: 2\r\n\r\n{}")
    sock.shutdown(socket.SHUT_WR)
    stream, request = front.next()
    time.sleep(client.WATCH_SECONDS * 2.5)
    front.send(stream, STREAMED, b"a")
    front.send(stream, End([(b"Sum", b"1")]))
    stream, second = front.next()
    front.send(stream, OK)
    assert (request.body, second.body) == (b"", b"{}")
    first = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nSum: 1\r\n\r\n"
    assert until(sock) == first + OK_BYTES


@pytest.mark.parametrize(
    ("wire", "status", "length", "rest"),
    [
        (GET.replace(b"GET", b"HEAD"), 200, 7, b"Content-Length: 7\r\n\r\n"),
        (GET, 304, 7, b"Content-Length: 7\r\n\r\n"),
        (GET, 204, 0, b"\r\n"),
        (GET.replace(b"1.1", b"1.0"), 200, None, b"Connection: close\r\n\r\nbody"),
    ],
)
def test_a_response_is_framed_for_its_request_and_status(front, wire, status, length, rest):
    sock = front.connect(wire)
    front.send(front.next()[0], Response(status, b"X", [], length, None), b"body", End())
    sock.shutdown(socket.SHUT_WR)
    assert until(sock) == b"HTTP/1.1 %d X\r\n%s" % (status, rest)


def test_a_body_is_invited_and_sent_only_after_continue(front):
    sock = front.connect(CHUNKED[:-2] + b"Expect: 100-continue\r\n\r\n")
    stream, request = front.next()
    with pytest.raises(TimeoutError):
        sock.settimeout(0.1), sock.recv(1)
    sock.settimeout(10)
    front.send(stream, Continue())
    assert until(sock, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(b"1\r\na\r\n")
    assert (request.body, front.receive(stream)) == (None, b"a")
    sock.sendall(b"1\r\nb\r\n0\r\nSum: 1\r\n\r\n")
    assert front.body(stream) == (b"b", [(b"Sum", b"1")])


@pytest.mark.parametrize(("size", "most", "readable"), [(1, 128, True), (9, 128, False), (2, 1, False)])
def test_the_bytes_that_were_inspected_are_the_bytes_sent_on(front, monkeypatch, size, most, readable):
    monkeypatch.setattr(exchange, "MAX_HELD", most << 20)
    body = b'{"a": 1}' + b" " * (size << 20)
    sock = front.connect(CHUNKED)
    in_background(sock.sendall, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
    stream, _ = front.next()
    front.send(stream, Inspect(query=False, body=True))
    found = front.receive(stream)
    assert found.attributes["json"] == {"a": 1} if readable else "json" in found.unreadable
    front.send(stream, Continue())
    assert front.body(stream) == (body, [])


def test_a_denial_reaches_a_client_that_uploads_everything_first(front):
    sock = front.connect(POST + b"Content-Length: %d\r\n\r\n" % (32 << 20))
    stream, _ = front.next()
    front.send(stream, Response(403, b"No", [], 2, b"no"))
    sock.sendall(bytes(32 << 20))
    assert until(sock).endswith(b"Connection: close\r\n\r\nno")
    assert not stream.inbox


def test_a_side_that_does_not_read_holds_the_other_back(front):
    sock = front.connect(POST + b"Content-Length: %d\r\n\r\n" % (64 << 20))
    stream, _ = front.next()
    front.send(stream, Continue(), STREAMED)
    sock.settimeout(0.5)
    with pytest.raises(TimeoutError):
        sock.sendall(bytes(64 << 20))
    with pytest.raises(TimeoutError):
        front.call(stream.write(bytes(64 << 20)), 0.5)


def test_a_websocket_carries_early_bytes_and_each_direction_ends_alone(front):
    sock = front.connect(GET[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly")
    stream, request = front.next()
    assert request.upgrade == "websocket"
    front.send(stream, Response(101, b"Switching", [], None, None), b"welcome", End())
    assert until(sock).endswith(b"Upgrade: websocket\r\n\r\nwelcome")
    sock.sendall(b" late")
    sock.shutdown(socket.SHUT_WR)
    assert front.body(stream) == (b"early late", [])


def test_a_stream_that_closes_without_end_resets_the_client(front):
    sock = front.connect(GET.replace(b"1.1", b"1.0"))
    stream, _ = front.next()
    front.send(stream, STREAMED, b"partial")
    until(sock, b"partial")
    front.loop.call_soon_threadsafe(stream.close)
    with pytest.raises(ConnectionResetError):
        sock.recv(1)


@pytest.mark.parametrize("begun", [False, True])
def test_a_client_that_goes_away_closes_its_stream(front, begun):
    sock = front.connect(GET)
    stream, _ = front.next()
    if begun:
        front.send(stream, STREAMED, b"event")
        until(sock, b"event\r\n")
    sock.close()
    with pytest.raises(StreamClosed):
        front.receive(stream)


@pytest.mark.parametrize(
    ("wire", "status", "code"),
    [
        (CHUNKED[:-2] + b"Content-Length: 1\r\n\r\n" + GET, 400, "ambiguous_framing"),
        pytest.param(POST + b"A: " + b"a" * 70_000, 431, "head_too_large", id="large"),
        (POST, 408, "too_slow"),
    ],
)
def test_a_bad_head_gets_a_reason_a_report_and_a_closed_connection(front, monkeypatch, wire, status, code):
    if code == "too_slow":
        monkeypatch.setattr(client, "DEADLINE_SECONDS", 0.3)
    head, _, body = until(front.connect(wire)).partition(b"\r\n\r\n")
    assert (int(head.split()[1]), json.loads(body)["error"], front.next()[1].code) == (status, code, code)


def test_a_bad_chunk_aborts_the_upload(front):
    sock = front.connect(CHUNKED + b"1\r\nab\r\n0\r\n\r\n")
    stream, _ = front.next()
    front.send(stream, Continue())
    with pytest.raises(StreamClosed):
        front.body(stream)
    assert until(sock).startswith(b"HTTP/1.1 400 ")


def over_tls(front, ca, context, name="api.test"):
    sock = front.connect(certificate=Path(ca.issue("api.test")).read_bytes())
    front.socks.append(context.wrap_socket(sock, server_hostname=name, suppress_ragged_eofs=False))
    return front.socks[-1]


def test_tls_ends_with_close_notify_and_leaves_no_key_behind(front, ca, tmp_path):
    sock = over_tls(front, ca, ca.client_context())
    sock.sendall(GET[:-2] + b"Connection: close\r\n\r\n")
    front.send(front.next()[0], OK)
    assert until(sock).endswith(b"ok")
    assert not list(tmp_path.iterdir())


def test_failed_handshakes_are_reported_with_their_cause(front, ca, monkeypatch):
    with pytest.raises(ssl.SSLError):
        over_tls(front, ca, ca.client_context(), "other.test")
    assert front.refusal() == "sni_mismatch"
    with pytest.raises(ssl.SSLCertVerificationError):
        over_tls(front, ca, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    assert front.refusal() == "certificate_rejected"
    monkeypatch.setattr(client, "DEADLINE_SECONDS", 0.1)
    front.connect(b"\x16\x03", Path(ca.issue("api.test")).read_bytes())
    assert front.refusal() == "too_slow"


class Http2:
    def __init__(self, sock):
        self.sock, self.events = sock, []
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()

    def request(self, *headers, body=b"", end=True, path="/"):
        id = self.h2.get_next_available_stream_id()
        pseudo = [(":method", "POST"), (":scheme", "https"), (":authority", "api.test"), (":path", path)]
        self.h2.send_headers(id, [*pseudo, *headers])
        self.send(id, body, end)
        return id

    def send(self, id, data, end=False):
        self.h2.send_data(id, data, end_stream=end)
        self.flush()

    def flush(self):
        self.sock.sendall(self.h2.data_to_send())

    def wait(self, kind):
        while True:
            while self.events:
                if isinstance(event := self.events.pop(0), getattr(h2.events, kind)):
                    return event
            data = self.sock.recv(1 << 16)
            assert data
            self.events += self.h2.receive_data(data)


def test_http2_is_chosen_by_alpn_and_keeps_te_and_joins_cookies(front, ca):
    context = ca.client_context()
    context.set_alpn_protocols(["http/1.1", "h2"])
    peer = Http2(over_tls(front, ca, context))
    peer.request(("te", "trailers"), ("cookie", "a=1"), ("cookie", "b=2"), body=b"hi")
    stream, request = front.next()
    assert (request.headers, request.body) == ([(b"te", b"trailers"), (b"cookie", b"a=1; b=2")], b"hi")
    front.send(stream, OK)
    assert peer.wait("DataReceived").data == b"ok"


def test_http2_streams_are_full_duplex_and_end_with_trailers(front):
    peer = Http2(front.connect())
    id = peer.request(end=False)
    stream, _ = front.next()
    front.send(stream, Continue(), STREAMED)
    for _ in range(3):
        peer.send(id, b"ping")
        front.send(stream, front.receive(stream))
        assert peer.wait("DataReceived").data == b"ping"
    peer.send(id, b"", end=True)
    assert front.body(stream) == (b"", [])
    front.send(stream, End([(b"grpc-status", b"0")]))
    assert peer.wait("TrailersReceived").headers == [(b"grpc-status", b"0")]


@pytest.mark.parametrize("body", [b"", None])
def test_a_trailers_only_response_is_one_frame_and_stops_the_upload(front, body):
    peer = Http2(front.connect())
    peer.request(end=False)
    front.send(front.next()[0], Response(200, b"", [(b"grpc-status", b"7")], None, body), End())
    assert peer.wait("ResponseReceived").stream_ended
    assert peer.wait("StreamReset").error_code == 0


def test_an_http2_upload_that_ends_short_after_its_denial_spares_the_connection(front):
    peer = Http2(front.connect())
    id = peer.request(("content-length", "9"), end=False)
    front.send(front.next()[0], Response(403, b"", [], 2, b"no"))
    peer.wait("StreamEnded")
    peer.send(id, b"", end=True)
    peer.request(path="/next")
    assert front.next()[1].target == b"/next"


def test_a_refusal_that_is_still_coming_survives_an_http2_upload_that_ends_short(front):
    peer = Http2(front.connect())
    id = peer.request(("content-length", "9"), end=False)
    stream, _ = front.next()
    front.send(stream, Continue(), Response(413, b"", [], None, None))
    peer.wait("ResponseReceived")
    peer.send(id, b"", end=True)
    peer.request(path="/next")
    assert front.next()[1].target == b"/next"
    front.send(stream, b"too large", End())
    assert peer.wait("DataReceived").data == b"too large"
    peer.wait("StreamEnded")
    with pytest.raises(StreamClosed):  # and no End, which would make the body look whole
        front.receive(stream)


def test_a_client_that_ends_a_refused_http2_upload_is_woken(front, monkeypatch):
    """Without more input, libcurl 7.88 never sees that a response of unstated length has ended."""
    monkeypatch.setattr(http2, "LINGER_SECONDS", 60)
    peer = Http2(front.connect())
    id = peer.request(end=False)
    front.send(front.next()[0], Response(413, b"", [], None, None), b"no", End())
    peer.wait("StreamEnded")
    peer.send(id, b"", end=True)
    assert peer.wait("PingReceived")


def test_an_http2_client_that_says_goodbye_still_gets_its_responses(front):
    peer = Http2(front.connect())
    id = peer.request(end=False)
    stream, _ = front.next()
    peer.sock.sendall(GoAwayFrame().serialize())
    peer.send(id, b"rest", end=True)
    front.send(stream, Continue())
    assert front.body(stream) == (b"rest", [])
    front.send(stream, OK)
    assert peer.wait("DataReceived").data == b"ok"


def test_an_http2_upload_that_was_accepted_early_outlasts_its_connection(front):
    peer = Http2(front.connect())
    id = peer.request(end=False)
    stream, _ = front.next()
    front.send(stream, Continue(), OK)
    assert peer.wait("DataReceived").data == b"ok"
    peer.send(id, b"rest", end=True)
    peer.sock.shutdown(socket.SHUT_WR)
    until(peer.sock)
    front.connect(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    front.next()  # a close would have come before this, and have ended the call
    assert not stream.closed
    assert front.body(stream) == (b"rest", [])


def test_http2_windows_open_only_as_the_other_side_reads(front):
    peer = Http2(front.connect())
    id = peer.request(end=False)
    stream, _ = front.next()
    for _ in range(5):
        peer.send(id, bytes(65535 // 5))
    peer.h2.ping(bytes(8))
    peer.flush()
    peer.wait("PingAckReceived")
    assert peer.h2.local_flow_control_window(id) == 0
    front.send(stream, Continue(), STREAMED)
    assert peer.wait("WindowUpdated").stream_id == id
    with pytest.raises(TimeoutError):
        front.call(stream.write(bytes(1 << 20)), 0.3)


def test_an_abort_on_either_side_ends_only_its_own_http2_stream(front):
    peer = Http2(front.connect())
    ids = [peer.request() for _ in range(3)]
    streams = [front.next()[0] for _ in ids]
    front.loop.call_soon_threadsafe(streams[0].close)
    reset = peer.wait("StreamReset")
    assert (reset.stream_id, reset.error_code) == (ids[0], 2)
    peer.h2.reset_stream(ids[1])
    peer.flush()
    with pytest.raises(StreamClosed):
        front.receive(streams[1])
    front.send(streams[2], OK)
    assert peer.wait("StreamEnded").stream_id == ids[2]


@pytest.mark.parametrize(
    ("headers", "path", "code"),
    [
        ([], "/a b", "malformed_request"),
        ([("a(b", "c")], "/", "malformed_request"),
        ([("host", "other.test")], "/", "malformed_request"),
        ([("content-length", "1")], "/", "malformed_request"),
        ([("a", "a" * 3000)] * 30, "/", "head_too_large"),
    ],
)
def test_bad_http2_requests_are_refused(front, headers, path, code):
    Http2(front.connect()).request(*headers, path=path)
    assert front.next()[1].code == code


@pytest.mark.parametrize(("count", "code"), [(257, "malformed_request"), (1100, "too_many_resets")])
def test_too_many_http2_streams_or_resets_end_the_connection(front, count, code):
    peer = Http2(front.connect())
    for _ in range(count):
        id = peer.request(end=False)
        if code == "too_many_resets":
            peer.h2.reset_stream(id)
    assert front.refusal() == code
    assert peer.wait("ConnectionTerminated").error_code


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl_in_a_sandbox_is_inspected_streamed_and_denied_while_it_uploads(serve, sandbox, version):
    server = serve()
    allow = {"name": "a", "effect": "allow", "action": "http:POST", "when": {"json.a": 1}}
    box = sandbox(server, rules=[allow])
    for value, size in ((1, 3_000_000), (2, 3_000_000), (1, 30_000_000)):
        body = b'{"a": %d}' % value + b" " * size
        box.write_file("body", body)
        options = "-H Expect: --data-binary @body -o out -w '%{http_version} %{http_code}'"
        result = box.run(f"curl -sS --http{version} {options} {server.url}/echo")
        allowed = (value, size) == (1, 3_000_000)
        assert (result.stdout, result.stderr) == (f"{version} {200 if allowed else 403}", "")
        assert box.read_file("out") == body if allowed else json.loads(box.read_file("out"))["reason"]
    assert len(server.requests) == 1
