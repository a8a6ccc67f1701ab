"""What a command has sent reaches its server after it has gone, and what it leaves starts nothing new."""

import hashlib
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import fumehood

DATA = random.Random(1).randbytes(1 << 20)
# Arguments: host, port and the way to speak. It reads the data from its input, and waits for no answer.
SEND = """
import socket, ssl, sys
host, port, *how = sys.argv[1:]
data = sys.stdin.buffer.read()
if "listen" in how:
    listener = socket.create_server(("127.0.0.1", int(port)))
    print(flush=True)
    sock = listener.accept()[0]
else:
    sock = socket.create_connection((host, port))
if "tls" in how:
    sock = ssl.create_default_context().wrap_socket(sock, server_hostname=host)
if "http" in how:
    head = f"POST / HTTP/1.1\\r\\nHost: {host}:{port}\\r\\nContent-Length: {len(data)}\\r\\n\\r\\n"
    data = head.encode() + data
sock.sendall(data if "http" in how else b"\\0" + data)
sock.close()
"""


class SlowReader:
    """Reads nothing for a while, and then all. `got` is the end of what came, and how it ended."""

    def __init__(self, seconds, context=None, size=1 << 20):
        self.seconds, self.context, self.size = seconds, context, size
        self.go, self.done = threading.Event(), threading.Event()

    def __call__(self, sock):
        if self.context:
            self.context.num_tickets = 0  # to close on unread ones is an abort, outside too
            sock = self.context.wrap_socket(sock, server_side=True)
        self.go.wait(self.seconds)
        received, ending = b"", "reset"
        with sock, suppress(ConnectionResetError):
            while piece := sock.recv(1 << 16):
                received += piece
            ending = "end"
        if received:  # the gateway may open a connection only to learn what the server speaks
            self.got = digest(received[-self.size :]), ending
            self.done.set()

    def outcome(self):
        self.go.set()
        assert self.done.wait(20)
        return self.got


def digest(data):
    return hashlib.sha256(data).hexdigest()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def send(tcp_server, policy_for, ca):
    """Sends by one of the ways out, to a server that waits before it reads. Gives the result and it."""

    def send(way, seconds, data=DATA, script=SEND, **options):
        how = way.split()
        reader = SlowReader(seconds, ca.server_context("api.test") if "tls" in how else None, len(data))
        if "listen" in how:
            port = free_port()
            with fumehood.Sandbox(policy_for(network={"publish": [port]})) as box:
                process = box.start(["python3", "-c", script, "", str(port), *how], input=data, last=True)
                next(process.stream())
                visitor = socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=reader, args=[visitor], daemon=True).start()
                return process.wait(), reader
        server = tcp_server(reader, host="localhost" if "localhost" in how else "api.test")
        server.url = f"{'https' if 'tls' in how else 'http'}://{server.authority}"
        policy = policy_for(server) if "service" in how else policy_for(allow=[server])
        command = ["python3", "-c", script, server.host, str(server.port), *how]
        return fumehood.run(command, policy, input=data, **options), reader

    return send


def at_once(work, ways):
    """Their waits overlap."""
    with ThreadPoolExecutor(len(ways)) as threads:
        return dict(zip(ways, threads.map(work, ways), strict=True))


def test_a_megabyte_reaches_a_slow_server_by_every_way_out(send):
    def outcome(way):
        result, reader = send(way, 3)
        return result.exit_code, result.stderr, result.warnings, result.denials, reader.outcome()

    ways = ["raw", "localhost", "tls", "http", "service http", "service http tls", "listen"]
    assert at_once(outcome, ways) == dict.fromkeys(ways, (0, "", [], [], (digest(DATA), "end")))


@pytest.mark.parametrize("way", ["raw", "http", "service http"])
def test_a_few_bytes_arrive_though_the_client_aborts_at_once(send, way):
    abort = "sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + [0] * 7)); sock.close()"
    _, reader = send(way, 0, b"last words", SEND.replace("sock.close()", abort))
    assert reader.outcome()[0] == digest(b"last words")


def test_the_wait_for_a_server_that_never_reads_ends_and_is_reported(send):
    """The time-out makes the wait a short one."""

    def outcome(way):
        script = SEND.replace("sock.sendall(", "sock.setblocking(False); sock.send(")
        script += "print(flush=True); __import__('time').sleep(60)"
        for timeout in (1.5, 5, 20):
            result, reader = send(way, 60, script=script, timeout=timeout)
            if result.stdout:
                break
        reader.go.set()
        return result.status, [text.split(":")[0] for text in result.warnings]

    ways = ["raw", "service http"]
    expected = "timeout", ["not all that was sent to api.test"]
    assert at_once(outcome, ways) == dict.fromkeys(ways, expected)


def test_an_upload_goes_on_in_a_sandbox_that_outlives_its_client(tcp_server, sandbox):
    server = tcp_server(reader := SlowReader(60))
    server.url = f"http://{server.authority}"
    data = DATA[:300_000]
    reader.size = len(data)
    box = sandbox(server)
    assert box.run(["python3", "-c", SEND, server.host, str(server.port), "http"], input=data).exit_code == 0
    time.sleep(0.6)  # for the front to notice that the client has gone; the test holds without it too
    assert reader.outcome() == (digest(data), "end")


LEFTOVER = """
import http.client, os, socket, sys, time
def get(connection, path):
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        response.read()
        return response.status
    except OSError:
        return "failed"
def resolves(name):
    try:
        return bool(socket.gethostbyname(name))
    except OSError:
        return False
kept = [http.client.HTTPConnection(place) for place in sys.argv[1:]]
print([get(connection, "/before") for connection in kept], flush=True)
address = kept[0].sock.getpeername()
if os.fork():
    os._exit(0)
while resolves(kept[0].host):
    pass
for connection in kept:
    while get(connection, "/meanwhile") == 200:
        pass
print([get(connection, "/after") for connection in (*kept, http.client.HTTPConnection(*address))])
"""


def test_what_a_command_leaves_running_starts_nothing_new(serve, policy_for):
    service, passed = serve(tls=False), serve(tls=False, host="raw.test")
    command = ["python3", "-c", LEFTOVER, service.authority, passed.authority]
    result = fumehood.run(command, policy_for(service, allow=[passed]))
    assert result.stdout == "[200, 200]\n[403, 'failed', 'failed']\n", result
    assert "/after" not in service.targets + passed.targets
    assert {denial.code for denial in result.denials} == {"command_ended"}
    expected = {"api.test", "api/after", service.authority, passed.authority}
    assert {denial.resource for denial in result.denials} >= expected


@pytest.mark.parametrize("way", ["service", "allow"])
def test_a_leftover_gets_the_answer_that_it_waits_for(serve, policy_for, workspace, way):
    def slow(_):
        (workspace / "asked").touch()
        time.sleep(0.5)
        return 200, [], b"answer"

    server = serve(routes={"/": slow})
    policy = policy_for(server) if way == "service" else policy_for(allow=[server])
    script = f"curl -s {server.url} >got 2>&1 & until [ -e asked ]; do sleep 0.01; done"
    assert fumehood.run(script, policy, workspace).warnings == []
    assert (workspace / "got").read_text() == "answer"


def test_a_leftover_with_a_silent_connection_is_idle(tcp_server, policy_for):
    server = tcp_server()
    script = f"exec 3<>/dev/tcp/{server.host}/{server.port}; (sleep 600 >/dev/null 2>&1 &)"
    (warning,) = fumehood.run(["bash", "-c", script], policy_for(allow=[server])).warnings
    assert "as it was idle" in warning


def test_pipelined_requests_that_were_dropped_are_reported(serve, policy_for):
    server = serve(tls=False)
    script = SEND.replace("head.encode() + data", "(head.encode() + data) * 3").replace(
        "sock.close()", "sock.recv(1); sock.close()"
    )
    command = [
        "python3",
        "-c",
        script.replace("POST /", "POST /pause?seconds=0.3"),
        "api.test",
        str(server.port),
        "http",
    ]
    result = fumehood.run(command, policy_for(server), input=b"x")
    assert (len(server.requests), [denial.code for denial in result.denials]) == (1, ["not_sent"])


def test_a_look_up_of_an_allowed_hosts_srv_record_is_no_denial(serve, sandbox):
    box = sandbox(allow=[serve()])
    assert box.run(["getent", "hosts", "_http._tcp.api.test", "_http._tcp.localhost"]).denials == []
    assert [one.resource for one in box.run(["getent", "hosts", "_http._tcp.no.test"]).denials] == ["no.test"]


SQL = """
import os, socket, time
def connect():
    sock = socket.create_connection(("db.fumehood.internal", 5432))
    sock.sendall(bytes([0, 0, 0, 18, 0, 3, 0, 0]) + b"user\\0app\\0\\0")
    answer(sock)
    return sock
def answer(sock, got=b""):
    while not got.endswith(b"Z\\0\\0\\0\\5I"):
        got += sock.recv(9999)
    return got
def insert(sock, text):
    query = f"INSERT INTO t VALUES ('{text}')\\0".encode()
    sock.sendall(b"Q" + (len(query) + 4).to_bytes(4, "big") + query)
kept, closed = connect(), connect()
insert(closed, "x" * 300_000)
closed.close()
if not os.fork():
    while insert(kept, "meanwhile") or b"has ended" not in answer(kept):
        pass
    insert(kept, "after")
    print(b"has ended" in answer(kept))
"""


@pytest.mark.once
def test_a_statement_sent_in_time_runs_and_a_later_one_does_not(database):
    database.sql("CREATE TABLE t (v text)")
    result = fumehood.run(["python3", "-c", SQL], database.policy())
    assert result.stdout == "True\n", result
    assert database.sql("SELECT length(v) FROM t WHERE v <> 'meanwhile'") == [(300_000,)], result.denials
