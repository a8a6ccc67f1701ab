"""Connections that pass through, from a real sandbox; and the relay by itself."""

import asyncio
import hashlib
import os
import random
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import uvloop

from fumehood.broker import relay
from fumehood.broker.relay import Relay
from fumehood.ipc.gateway.sockets import reset

pytestmark = pytest.mark.usefixtures("own_python")

# Sends each piece and waits for the echo of those marked True; then ends, and prints how the other side did.
CLIENT = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 20) as sock:
    try:
        for piece, echoed in eval(sys.argv[3]):
            sock.sendall(piece)
            if echoed:
                assert sock.makefile("rb").read(len(piece)) == piece
        sock.shutdown(socket.SHUT_WR)
        sock.makefile("rb").read()
        print("ended")
    except TimeoutError:
        raise
    except OSError:
        print("reset")
"""
GOOD = b"GET / HTTP/1.1\r\nHost: RAW.test.:80\r\n\r\n"
BAD = b"GET / HTTP/1.1\r\nHost: other.test\r\n\r\n"
UPGRADE = GOOD[:-2] + b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n"


@pytest.fixture
def talk(sandbox, tcp_server):
    server = tcp_server(host="raw.test")
    box = sandbox(allow=[server])

    def run(*pieces):
        result = box.run(["python3", "-c", CLIENT, server.host, str(server.port), repr(pieces)])
        assert result.stderr == ""
        return result.stdout.strip(), [denial.code for denial in result.denials], bytes(server.received)

    return run


@pytest.mark.parametrize(
    "pieces",
    [
        [],
        [b"ping", b"pong"],
        [b"SSH-2.0-test\r\n", BAD],
        [b"\0\0\0\x08\x04\xd2\x16\x2f"],
        [b"*1\r\n$4\r\nPING\r\n"],
        [GOOD, GOOD + GOOD],
        [GOOD[:1], GOOD[1:]],
        [GOOD[:-2] + b"Content-Length: %d\r\n\r\n" % len(BAD), BAD],
        [UPGRADE, b"\x81\x80mask", b"anything"],
    ],
)
def test_what_names_no_other_host_passes_unchanged(talk, pieces):
    assert talk(*((piece, True) for piece in pieces)) == ("ended", [], b"".join(pieces))


@pytest.mark.parametrize(
    ("before", "request_", "code"),
    [
        (b"", BAD, "host_mismatch"),
        (GOOD, BAD, "host_mismatch"),
        (UPGRADE, BAD, "host_mismatch"),
        (b"G", BAD[1:], "host_mismatch"),
        (b"", BAD.replace(b"GET", b"get"), "host_mismatch"),
        (b"", b"\r\n" + BAD, "host_mismatch"),
        (b"", b"\r\n\r\n" + BAD, "malformed_request"),
        (b"", GOOD.replace(b" / ", b" http://other.test/ "), "ambiguous_host"),
        (b"", GOOD.replace(b"GET /", b"CONNECT other.test:80"), "connect_refused"),
        (b"", b"\x16\x03\x01\0\0", "malformed_tls"),
    ],
)
def test_a_request_for_another_host_does_not_go_on(talk, before, request_, code):
    assert talk((before, True), (request_, False)) == ("reset", [code], before)


def test_tls_must_name_the_allowed_host(sandbox, serve):
    server = serve()
    box = sandbox(allow=[server])
    assert box.run(["curl", "-sSk", server.url]).stdout == "hello\n"
    for name in ("other.test", "192.0.2.1"):  # for an address, curl sends no name
        result = box.run(["curl", "-sSk", "--connect-to", f"::{server.authority}", f"https://{name}/"])
        assert result.exit_code
        assert [denial.code for denial in result.denials] == ["sni_mismatch"]
    assert len(server.requests) == 1


def test_tls_to_localhost_needs_no_name(sandbox, serve):
    port = serve().port
    box = sandbox(allow=[f"localhost:{port}"])
    for host in ("127.0.0.1", "localhost"):
        assert box.run(["curl", "-sSk", f"https://{host}:{port}/"]).stdout == "hello\n"


def test_cleartext_http2_must_name_the_allowed_host(sandbox, tcp_server, eventually):
    server = tcp_server(lambda sock: seen.append(sock.recv(14, socket.MSG_WAITALL)), host="raw.test")
    box, seen = sandbox(allow=[server]), []
    curl = ["curl", "--http2-prior-knowledge", f"http://{server.authority}/"]
    assert [denial.code for denial in box.run([*curl, "-H", "Host: other.test"]).denials] == ["host_mismatch"]
    assert box.run(curl, timeout=20).denials == []
    assert eventually(lambda: any(seen)) and [data for data in seen if data] == [b"PRI * HTTP/2.0"]


def test_a_server_may_speak_first(sandbox, tcp_server):
    server = tcp_server(banner=b"220 ready\n", host="raw.test")
    script = f"head -1 </dev/tcp/raw.test/{server.port}"
    assert sandbox(allow=[server]).run(["bash", "-c", script]).stdout == "220 ready\n"


def test_a_server_that_is_down_is_explained(sandbox):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"localhost:{unused.getsockname()[1]}"
        result = sandbox(allow=[place]).run(["curl", "-sS", place])
    assert [(denial.resource, denial.code) for denial in result.denials] == [(place, "unreachable")]


def test_an_abort_gets_through_while_the_front_checks_the_host(sandbox, tcp_server):
    def abort(sock):
        sock.recv(1000)
        sock.sendall(b"HTTP/1.0 200 OK\r\n\r\npartial")
        reset(sock)

    server = tcp_server(abort, host="raw.test")
    result = sandbox(allow=[server]).run(["curl", "-sm20", server.authority])
    assert (result.exit_code, result.stdout) == (56, "partial")


def own_fronts():
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    family = [os.getpid()]
    for pid in family:
        family += [child for child, parent in parents.items() if parent == pid]
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"fumehood-front"):
                yield pid


@pytest.mark.parametrize(("first", "outcome"), [(GOOD, "reset\n"), (b"raw\n", "ended\n")])
def test_the_death_of_the_front_resets_what_it_has_not_cleared(
    sandbox, tcp_server, eventually, first, outcome
):
    def handle(sock):
        sock.sendall(sock.recv(1000))
        # The front reads no more of what it clears, so a second piece comes only after its report.
        seen.append(sock.recv(1000))
        killed.wait(20)
        try:
            sock.sendall(BAD)
            seen.append(drain(sock))
        except OSError:
            seen.append("reset\n")

    seen, killed, others = [], threading.Event(), set(own_fronts())
    server = tcp_server(handle, host="raw.test")
    pieces = repr([(first, True), (first, False)])
    script = CLIENT.replace("sock.shutdown(", "sock.recv(1000); sock.shutdown(")
    command = sandbox(allow=[server]).start(["python3", "-c", script, server.host, str(server.port), pieces])
    assert eventually(lambda: seen) == [first]
    (front,) = set(own_fronts()) - others
    os.kill(front, signal.SIGKILL)
    if outcome == "ended\n":
        killed.set()
    assert command.wait().stdout == outcome
    killed.set()
    assert eventually(lambda: seen[1:]) == [b"" if outcome == "ended\n" else outcome]


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        far = socket.create_connection(listener.getsockname(), 20)
        near = listener.accept()[0]
    near.setblocking(False)
    return far, near


@pytest.fixture(params=[relay.MAX_PIPES, 0], ids=["spliced", "copied"])
def ends(request, monkeypatch):
    """A client and a server, with a relay between that must end and leave no descriptor."""
    monkeypatch.setattr(relay, "MAX_PIPES", request.param)
    (client, one), (server, other) = tcp_pair(), tcp_pair()
    thread = threading.Thread(target=uvloop.run, args=[Relay(one, other).run()], daemon=True)
    thread.start()
    with client, server:
        yield client, server
    thread.join(20)
    assert (thread.is_alive(), relay.POLLERS, one.fileno(), other.fileno()) == (False, {}, -1, -1)


def drain(sock):
    with sock.makefile("rb") as file:
        return file.read()


def test_bulk_data_arrives_whole_and_a_half_close_leaves_the_other_way_open(ends):
    data = random.Random(1).randbytes(24 << 20)
    for sender, receiver in (ends, ends[::-1]):
        thread = threading.Thread(target=lambda s=sender: (s.sendall(data), s.shutdown(socket.SHUT_WR)))
        thread.start()
        assert hashlib.sha256(drain(receiver)).digest() == hashlib.sha256(data).digest()
        thread.join()


def test_a_reader_that_stalls_stops_the_writer(ends):
    ends[0].settimeout(0.3)
    with pytest.raises(TimeoutError):
        ends[0].sendall(bytes(128 << 20))


@pytest.mark.parametrize("way", [1, -1])
def test_an_abort_stays_an_abort_and_follows_the_data(ends, way):
    sender, receiver = ends[::way]
    sender.sendall(b"partial")
    reset(sender)
    assert receiver.recv(100) == b"partial"
    with pytest.raises(ConnectionResetError):
        receiver.recv(100)


def test_urgent_data_does_not_stall_the_stream(ends):
    client, server = ends
    client.send(b"before!", socket.MSG_OOB)
    client.sendall(b"after")
    client.shutdown(socket.SHUT_WR)
    assert drain(server) == b"beforeafter"


def test_idle_relays_hold_only_their_sockets():
    async def main():
        pairs = [(tcp_pair(), tcp_pair()) for _ in range(100)]
        before = len(os.listdir("/proc/self/fd"))
        tasks = [asyncio.create_task(Relay(a[1], b[1]).run()) for a, b in pairs]
        for (client, _), (server, _) in pairs:
            client.sendall(b"x")
            server.setblocking(False)
            assert await asyncio.get_running_loop().sock_recv(server, 1) == b"x"
        assert len(os.listdir("/proc/self/fd")) <= before + 3
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for (client, _), (server, _) in pairs:
            with client, server, pytest.raises(ConnectionResetError):
                client.recv(1)

    uvloop.run(main())
