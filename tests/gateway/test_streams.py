"""What crosses the gateway arrives as it was sent, and when it was sent."""

import json
import threading

import pytest
from routes import pattern_sha256
from servers import accept_early
from ways import both_ways, credential, credentials_seen, output, python, reaching

pytestmark = pytest.mark.usefixtures("own_python")

# The way through, whether the server has TLS, whether it has HTTP/2, and the client's version.
PATHS = {
    "service": ("service", True, False, "--http1.1"),
    "service-http2": ("service", True, True, "--http2"),
    "service-http2-to-1": ("service", True, False, "--http2"),
    "passed": ("passed", True, True, "--http2"),
    "passed-plain": ("passed", False, False, "--http1.1"),
}


@pytest.fixture(params=PATHS)
def path(request, serve, sandbox):
    way, tls, http2, version = PATHS[request.param]
    server = serve(tls=tls, http2=http2)
    return server, sandbox(**reaching(way, server)), f"curl -sSN {version}"


def test_each_event_arrives_before_the_next_is_sent(path):
    server, box, curl = path
    process = box.start(f"{curl} {server.url}/sse?count=3", timeout=20)
    seen, sent = b"", 1
    for _, chunk in process.stream():
        seen += chunk
        if seen.count(b"\n\n") == sent:
            server.gate.release()
            sent += 1
    assert seen == b"data: 0\n\ndata: 1\n\ndata: 2\n\n"
    assert process.wait().exit_code == 0


@pytest.mark.once
def test_long_silence_ends_a_half_sent_head_but_no_stream(serve, sandbox):
    """One test, so that the wait for the gateway's 30 s deadlines is spent once."""
    client = """
        import socket, ssl, sys
        sock = socket.create_connection(("api.test", int(sys.argv[1])))
        sock = ssl.create_default_context().wrap_socket(sock, server_hostname="api.test")
        sock.sendall(b"GET / HTTP/1.1\\r\\n")
        print(sock.recv(12).decode())
    """
    unreached = serve()
    stalled = sandbox(unreached).start(python(client, unreached.port), timeout=100)
    running = []
    for way, tls, http2, version in PATHS.values():
        server = serve(tls=tls, http2=http2)
        command = ["curl", "-sS", version, f"{server.url}/pause?seconds=32"]
        running.append(sandbox(**reaching(way, server)).start(command, timeout=100))
    assert [process.wait().stdout for process in running] == ["before\nafter\n"] * len(PATHS)
    assert stalled.wait().stdout == "HTTP/1.1 408\n"
    assert unreached.requests == []


@pytest.mark.parametrize("query", ["", "&length=100"], ids=["no length", "length"])
def test_an_abort_stays_an_abort(path, query):
    server, box, curl = path
    process = box.start(f"{curl} '{server.url}/abort?gated=1{query}'", timeout=20)
    for _ in process.stream():  # curl may drop data that comes in one read with the abort
        server.gate.release()
    result = process.wait()
    assert (result.status, result.stdout) == ("exited", "partial\n")
    assert result.exit_code != 0


def test_an_upload_that_is_cut_short_does_not_look_whole(path, eventually):
    server, box, curl = path
    endless = "mkfifo /tmp/body; exec <>/tmp/body; echo part >&0"  # curl itself keeps it open for writing
    process = box.start(f"{endless}; {curl} -H Expect: -T . {server.url}/upload")
    eventually(lambda: server.requests and server.requests[0].size)
    process.cancel()
    box.close()
    eventually(lambda: not server.open_connections)
    assert not server.requests[0].complete


def test_a_server_that_reports_success_first_still_gets_the_whole_body(tcp_server, sandbox, eventually):
    client = """
        import socket, sys
        sock = socket.create_connection(("api.test", int(sys.argv[1])))
        sock.sendall(b"PUT / HTTP/1.1\\r\\nHost: api.test\\r\\nContent-Length: 3000000\\r\\n\\r\\n")
        answer = b""
        while not answer.endswith(b"ok"):
            answer += sock.recv(1000)
        sock.sendall(b"abc" * 1_000_000)
    """
    bodies = []
    server = tcp_server(accept_early(bodies, 3_000_000))
    server.url = f"http://{server.authority}"
    output(sandbox(server), python(client, server.port))
    assert eventually(lambda: bodies)[0].count(b"abc") == 1_000_000


def test_a_client_that_leaves_ends_the_servers_stream(serve, sandbox, eventually):
    ended = threading.Event()

    def endless(_):
        def body():
            try:
                while True:
                    yield from (b"more\n", None)
            finally:
                ended.set()

        return 200, [], body()

    server = serve(routes={"/endless": endless})
    assert output(sandbox(server), f"curl -sN {server.url}/endless | head -1") == "more\n"
    eventually(ended.is_set)


def test_a_target_reaches_the_server_unchanged(path):
    server, box, curl = path
    targets = ["/@scope%2fpkg", "/a%2Fb/%7e/%C3%A9;v=1?q=a+b%20c&q=%2f&empty"]
    output(box, [*curl.split(), *(server.url + target for target in targets)])
    assert server.targets == targets


def test_large_bodies_arrive_with_the_same_bytes(path):
    server, box, curl = path
    size = 5_000_001
    script = f"""
        {curl} -o file {server.url}/download?size={size}
        {curl} -T file {server.url}/upload; echo
        {curl} -T - {server.url}/upload < file
    """
    receipts = [json.loads(line) for line in output(box, script).splitlines()]
    assert receipts == [{"size": size, "sha256": pattern_sha256(size)}] * 2


@both_ways
@pytest.mark.parametrize("tls", [True, False])
def test_a_websocket_keeps_the_frame_that_came_with_the_101(way, tls, serve, sandbox, secret):
    server = serve(tls=tls, http2=tls)
    client = """
        import os, sys
        from websockets.sync.client import connect
        with connect(sys.argv[1]) as socket:
            print(socket.recv(10))
            for message in ("text", "ends like a token: fake-", os.urandom(300_000)):
                socket.send(message)
                print(socket.recv(10) == message)
            print(socket.ping().wait(10))
        print(socket.close_code)
    """
    answers = output(sandbox(**reaching(way, server)), python(client, server.url.replace("http", "ws")))
    assert answers.split() == ["welcome", "True", "True", "True", "True", "1000"]
    assert credentials_seen(server) == {credential(way, secret)}
