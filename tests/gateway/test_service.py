"""The broker's side of an exchange, with the test in the place of the front."""

import asyncio
import contextlib
import functools
import json
import socket
import threading

import h2.config
import h2.connection
import h2.events
import pytest
import uvloop
from gateways import gateway_for
from hyperframe.frame import GoAwayFrame

from fumehood.broker.front import Connection
from fumehood.broker.router import Router
from fumehood.ipc.gateway import messages
from fumehood.ipc.gateway.link import Link, StreamClosed
from fumehood.ipc.gateway.messages import Continue, End, Inspect, Inspected, Request

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
GRPC = {"method": "POST", "headers": [(b"content-type", b"application/grpc")], "http2": True}


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        uvloop.run(asyncio.wait_for(test(**fixtures), 30))

    return run


class Front:
    def __init__(self, policy):
        gateway = gateway_for(policy)
        gateway.journal.record = lambda *_, **__: 7
        self.router, self.denials = Router(gateway), gateway.denials

    async def __aenter__(self):
        await self.router.load()
        (place,) = self.router.services
        self.router.front.connections[1] = Connection(messages.Serve(1, "http", *place, None))
        self.link = Link(messages.TO_FRONT, None, list)
        self.far = Link(messages.FROM_FRONT, self.router.front.on_stream, list)
        for link, sock in zip((self.link, self.far), socket.socketpair(), strict=True):
            await asyncio.get_running_loop().create_connection(lambda link=link: link, sock=sock)
        return self

    async def __aexit__(self, *_):
        self.router.close()
        self.link.transport.abort()
        self.far.transport.abort()
        await asyncio.sleep(0.01)

    @property
    def codes(self):
        return [denial.code for denial in self.denials]

    def open(self, target=b"/", method="GET", authority="", headers=(), length=0, body=b"", **more):
        return self.link.open(Request(1, method, authority, target, list(headers), length, body, **more))

    async def call(self, *args, **options):
        return await response_on(self.open(*args, **options))


async def response_on(stream, pause=0):
    response, parts = await stream.receive(), []
    if response.body is None:
        while not isinstance(item := await stream.receive(), End):
            parts.append(item)
            await asyncio.sleep(pause)
        response.body = b"".join(parts)
    return response


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (byte := sock.recv(1)):
            raise EOFError
        head += byte
    return head


@pytest.fixture
def raw(tcp_server, ca):
    """A server that runs a function on each connection, or answers one request with these bytes."""

    def start(script, alpn=None):
        def handle(sock):
            with contextlib.ExitStack() as stack:
                if context:
                    sock = stack.enter_context(context.wrap_socket(sock, server_side=True))
                if callable(script):
                    return script(sock)
                read_head(sock)
                sock.sendall(script)

        context = alpn and ca.server_context("127.0.0.1", alpn=alpn)
        server = tcp_server(handle, host="127.0.0.1")
        server.url = f"{'https' if alpn else 'http'}://{server.authority}"
        return server

    return start


@on_a_loop
async def test_the_request_is_written_anew_with_the_credential(serve, policy_for, secret):
    server = serve()
    headers = [(b"Host", b"other.test"), (b"Transfer-Encoding", b"chunked"), (b"X-Kept", b"1")]
    async with Front(policy_for(server)) as front:
        for method in ("GET", "HEAD", "POST", "GET"):
            response = await front.call(b"/@scope%2fpkg", method, server.authority.upper(), headers)
            assert (response.status, response.body) == (200, b"" if method == "HEAD" else b"hello\n")
    assert server.targets == ["/@scope%2fpkg"] * 4 and server.connections == 1
    assert server.requests[0].headers == {
        "host": server.authority,
        "x-kept": "1",
        "accept-encoding": "identity",
        "authorization": f"Bearer {secret}",
    }


@on_a_loop
async def test_nothing_is_dialled_for_a_refused_request(serve, policy_for):
    server = serve()
    rules = [
        {"name": "all", "effect": "allow", "action": "http:*"},
        {"name": "admin", "effect": "deny", "action": "http:*", "resource": "api/admin/**"},
    ]
    refused = [
        *({"target": target} for target in b"/admin /%61dmin //admin /admin;x /a/../admin".split()),
        {"target": b"/ HTTP/1.1\r\nX: "},
        {"method": "TRACE"},
        {"method": "GET /admin"},
        {"authority": "other.test"},
        {"authority": "api.test:1"},
        {"headers": [(b"X", b"1\r\nHost: other.test")]},
        {"length": 1, "body": b"abc"},
        {"length": -1, "body": None},
        {"upgrade": "h2c"},
    ]
    async with Front(policy_for(server, rules=rules)) as front:
        for request in refused:
            response = await front.call(**request)
            assert response.status in (400, 403), request
            assert json.loads(response.body) | {"reason": ""} == {"error": "denied", "reason": "", "event": 7}
        assert (b"grpc-status", b"7") in (await front.call(b"/admin/Drop", **GRPC)).headers
        assert server.connections == 0
        assert (await front.call(b"/public")).status == 200


@on_a_loop
async def test_the_longest_base_path_picks_the_service(serve, policy_for):
    server = serve()
    services = {"open": {"protocol": "http", "url": server.url + "/v1/open"}}
    async with Front(policy_for(server, settings={"url": server.url + "/v1"}, services=services)) as front:
        statuses = [(await front.call(t)).status for t in (b"/v1/opener", b"/v1/%6fpen/a", b"/v10")]
    assert statuses == [200, 200, 403] and front.codes == ["outside_service"]
    assert ["authorization" in request.headers for request in server.requests] == [True, False]


@on_a_loop
async def test_attributes_that_the_front_leaves_out_deny(serve, policy_for):
    rules = [
        {"name": "all", "effect": "allow", "action": "http:*"},
        {"name": "drop", "effect": "deny", "action": "http:*", "when": {"json.op": "drop"}},
    ]
    async with Front(policy_for(serve(), rules=rules)) as front:
        for attributes, status in [
            ({"json": {"op": "add"}}, 200),
            ({"json": {"op": "drop"}}, 403),
            ({}, 403),
        ]:
            stream = front.open(method="POST")
            assert await stream.receive() == Inspect(query=False, body=True)
            stream.send(Inspected(attributes, {}))
            assert (await response_on(stream)).status == status


@pytest.mark.parametrize(
    ("data", "status"), [(b"abc", 200), (b"ab", 400), (b"abcGET / HTTP/1.1\r\n\r\n", 400)]
)
@on_a_loop
async def test_a_streamed_body_must_have_its_stated_length(serve, policy_for, data, status):
    server = serve()
    async with Front(policy_for(server)) as front:
        stream = front.open(b"/echo", "POST", length=3, body=None)
        assert await stream.receive() == Continue()
        await stream.write(data)
        stream.send(End())
        assert (await response_on(stream)).status == status
    assert sum(request.complete for request in server.requests) == (status == 200)


@pytest.mark.parametrize(
    "wire",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\nA: b\r\n\r\n",
        OK + b"HTTP/1.1 500 Unasked\r\nContent-Length: 0\r\n\r\n",
    ],
    ids=["informational", "until-close", "chunked", "extra"],
)
@on_a_loop
async def test_every_framing_of_a_response_is_read(raw, policy_for, wire):
    async with Front(policy_for(raw(wire))) as front:
        for _ in range(2):
            response = await front.call()
            assert (response.status, response.headers, response.body) == (200, [], b"ok")


@pytest.mark.parametrize(
    "wire",
    [
        b"",
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"x" * 200_000 + b"\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: compress\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    ],
    ids=["silent", "nonsense", "huge", "ambiguous", "coded-transfer", "unknown-coding", "unasked-upgrade"],
)
@on_a_loop
async def test_a_response_that_cannot_be_read_is_a_recorded_502(raw, policy_for, wire):
    async with Front(policy_for(raw(wire))) as front:
        assert (await front.call()).status == 502
        assert front.codes in (["upstream_failed"], ["unreadable_response"])


@on_a_loop
async def test_without_a_secret_the_bytes_pass_untouched(raw, policy_for):
    server = raw(b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\nContent-Length: 2\r\n\r\nok")
    async with Front(policy_for(server, settings=dict.fromkeys(["secret", "headers", "expose"]))) as front:
        response = await front.call()
    assert (response.headers, response.body) == ([(b"Content-Encoding", b"br")], b"ok")


@on_a_loop
async def test_status_line_headers_and_trailers_are_scrubbed(raw, policy_for, secret):
    wire = "HTTP/1.1 200 {0}\r\nA: {0}\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nB: {0}\r\n\r\n"
    hidden = b"*" * len(secret)
    async with Front(policy_for(raw(wire.format(secret).encode()))) as front:
        stream = front.open()
        response = await stream.receive()
        assert (response.reason, response.headers) == (hidden, [(b"A", hidden)])
        assert await stream.receive() == End([(b"B", hidden)])


@pytest.mark.parametrize(("method", "status", "arrivals"), [("GET", 200, 3), ("POST", 502, 2)])
@on_a_loop
async def test_only_a_safe_request_is_sent_again_after_a_stale_connection(
    raw, policy_for, method, status, arrivals
):
    heads = []

    def answer_once(sock):
        heads.append(read_head(sock))
        sock.sendall(OK)
        heads.append(read_head(sock))

    async with Front(policy_for(raw(answer_once))) as front:
        await front.call()
        assert ((await front.call(method=method)).status, len(heads)) == (status, arrivals)


@pytest.mark.parametrize("alpn", [None, ("http/1.1",)], ids=["plain", "tls"])
@on_a_loop
async def test_a_server_may_answer_and_close_during_an_upload(raw, policy_for, alpn):
    async def upload(stream):
        with contextlib.suppress(StreamClosed):
            while True:
                await stream.write(bytes(65536))

    server = raw(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\nConnection: close\r\n\r\nno", alpn)
    async with Front(policy_for(server)) as front:
        for _ in range(20):
            stream = front.open(method="PUT", length=None, body=None)
            await stream.receive()
            response, _ = await asyncio.gather(response_on(stream), upload(stream))
            assert (response.status, response.body) == (413, b"no")


@pytest.mark.parametrize("framing", [b"", b"Content-Length: 3000000\r\n"])
@on_a_loop
async def test_a_slow_reader_gets_all_that_came_before_the_server_closed(raw, policy_for, framing):
    server = raw(b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (framing, bytes(3_000_000)), ("http/1.1",))
    async with Front(policy_for(server)) as front:
        assert len((await response_on(front.open(), pause=0.01)).body) == 3_000_000


@on_a_loop
async def test_a_stalled_reader_stalls_the_server_and_leaving_closes_its_connection(raw, policy_for):
    stalled, closed = threading.Event(), threading.Event()

    def flood(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        sock.settimeout(0.3)
        with contextlib.suppress(TimeoutError):
            for _ in range(64):
                sock.sendall(bytes(1 << 20))
            return
        stalled.set()
        sock.settimeout(None)
        with contextlib.suppress(OSError):
            sock.recv(1)
        closed.set()

    async with Front(policy_for(raw(flood, ("http/1.1",)))) as front:
        stream = front.open()
        await until(stalled.is_set)
        assert not closed.is_set()
        stream.close()
        await until(closed.is_set)


@on_a_loop
async def test_a_websocket_carries_the_frame_that_came_with_its_101(serve, policy_for, secret):
    server = serve()
    offer = [(b"Sec-WebSocket-Key", b"a2V5"), (b"Sec-WebSocket-Extensions", b"permessage-deflate")]
    async with Front(policy_for(server)) as front:
        stream = front.open(headers=offer, upgrade="websocket")
        assert (await stream.receive()).status == 101
        assert await stream.receive() == b"\x81\x07welcome"
        await stream.write(b"\x81\x87\0\0\0\0headers")
        echo = await stream.receive()
    assert b"Bearer " + b"*" * len(secret) in echo and b"deflate" not in echo


def echo_http2(sock, retire=False):
    """Echoes each body as it comes. /missing gets trailers only, and /reset an abort."""
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    peer.initiate_connection()
    sock.sendall(peer.data_to_send())
    unsent, ended = {}, set()
    while data := sock.recv(65536):
        try:
            events = peer.receive_data(data)
        except h2.exceptions.ProtocolError:
            while sock.recv(65536):  # the client hangs up once it has read the settings
                pass
            return
        for event in events:
            if isinstance(event, h2.events.RequestReceived):
                path, head = dict(event.headers)[b":path"], [(":status", "200"), *GRPC["headers"]]
                if retire:
                    sock.sendall(GoAwayFrame(last_stream_id=event.stream_id).serialize())
                if path == b"/missing":
                    peer.send_headers(event.stream_id, [*head, ("grpc-status", "12")], end_stream=True)
                elif path == b"/reset":
                    peer.reset_stream(event.stream_id, 2)
                else:
                    peer.send_headers(event.stream_id, head)
                    unsent[event.stream_id] = b""
            elif isinstance(event, h2.events.DataReceived) and event.stream_id in unsent:
                unsent[event.stream_id] += event.data
            elif isinstance(event, h2.events.StreamEnded):
                ended.add(event.stream_id)
        for id in list(unsent):
            while part := unsent[id][: min(16384, peer.local_flow_control_window(id))]:
                peer.send_data(id, part)
                peer.acknowledge_received_data(len(part), id)
                unsent[id] = unsent[id][len(part) :]
            if id in ended and not unsent[id]:
                peer.send_headers(id, [("grpc-status", "0")], end_stream=True)
                del unsent[id]
        sock.sendall(peer.data_to_send())


def message(payload):
    return b"\0" + len(payload).to_bytes(4) + payload


@pytest.mark.parametrize("alpn", [None, ("h2",)], ids=["cleartext", "tls"])
@on_a_loop
async def test_grpc_is_full_duplex_and_keeps_its_trailers(raw, policy_for, secret, alpn):
    server = raw(echo_http2, alpn)
    async with Front(policy_for(server)) as front:
        stream = front.open(b"/chat", length=None, body=None, **GRPC)
        assert [await stream.receive(), (await stream.receive()).status] == [Continue(), 200]
        for said, heard in [(secret[:3].encode(),) * 2, (secret.encode(), b"*" * len(secret))]:
            await stream.write(message(said))
            assert await stream.receive() == message(heard)
        only = await front.open(b"/missing", **GRPC).receive()
        assert only.body == b"" and (b"grpc-status", b"12") in only.headers
        assert (b"grpc-status", b"14") in (await front.call(b"/reset", **GRPC)).headers
        stream.send(End())
        assert await stream.receive() == End([(b"grpc-status", b"0")])
    assert server.connections == 1


@on_a_loop
async def test_http2_bodies_outgrow_every_window(raw, policy_for):
    large, small = message(bytes(4_000_000)), message(bytes(60_000))

    async def upload(stream):
        await stream.write(large)
        stream.send(End())

    async with Front(policy_for(raw(echo_http2))) as front:
        stream = front.open(length=None, body=None, **GRPC)
        await stream.receive()
        whole = [front.call(length=None, body=small, **GRPC) for _ in range(5)]
        _, *responses = await asyncio.gather(upload(stream), response_on(stream), *whole)
    assert [response.body for response in responses] == [large, *[small] * 5]


@pytest.mark.parametrize("alpn", [None, ("h2",)], ids=["cleartext", "tls"])
@on_a_loop
async def test_a_server_that_insists_gets_http2(raw, policy_for, alpn):
    async with Front(policy_for(raw(echo_http2, alpn))) as front:
        response = await front.call(method="POST", length=6, body=message(b"x"))
    assert (response.status, response.body) == (200, message(b"x"))


@on_a_loop
async def test_a_retiring_http2_connection_finishes_its_streams(raw, policy_for):
    server = raw(functools.partial(echo_http2, retire=True))
    async with Front(policy_for(server)) as front:
        for _ in range(2):
            assert (await front.call(length=6, body=message(b"x"), **GRPC)).body == message(b"x")
    assert server.connections == 2
