"""Only the owner's unconfined processes join a sandbox, or are taken for its supervisor."""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from fumehood import Policy, Sandbox, SetupError
from fumehood.ipc import joining
from fumehood.ipc.proof import Challenge, UnprovenError
from fumehood.supervisor import joins
from fumehood.supervisor.joins import MAX_HANDSHAKES
from fumehood.supervisor.reactor import Reactor

# Each follows the protocol as far as the kernel lets it, and guesses where it cannot.
PRELUDE = """
import os, socket, struct, sys
os.chdir(sys.argv[1])
def challenge(pid):
    return os.memfd_create(f"fumehood-proof:{pid}:{'0' * 32}")
def answer(pid, fd):
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}").split(":")[3][:32].encode()
    except OSError:
        return b"0" * 32
sock = socket.socket(socket.AF_UNIX)
"""
CLIENT = """
sock.connect(sys.argv[2])
print("connected")
_, fd = struct.unpack("<32sI", sock.recv(36))
sock.send(struct.pack("<32sI?", answer(sys.argv[3], fd), challenge(sys.argv[3]), False))
print("joined" if sock.recv(32) else "refused")
"""
SERVER = """
os.unlink(sys.argv[2])
sock.bind(sys.argv[2])
sock.listen()
print("listening", flush=True)
peer = sock.accept()[0]
peer.send(struct.pack("<32sI", sys.argv[4].encode(), challenge(sys.argv[3])))
if reply := peer.recv(37):
    peer.send(answer(sys.argv[3], struct.unpack("<32sI?", reply)[1]))
    peer.shutdown(socket.SHUT_WR)
print("replied" if reply else "left", peer.recv(4096))
"""


@pytest.fixture
def intruder(fumehood_home, tmp_path, monkeypatch):
    """Makes a sandbox of another state folder, which may write the folder of this one's sockets.

    A recent Landlock refuses a socket that is not also granted by name, before Fumehood can.
    """

    def make(*sockets, **settings):
        with monkeypatch.context() as patch:
            patch.setenv("FUMEHOOD_HOME", str(tmp_path / "other-state"))
            grants = {
                "filesystem": {"write": [str(fumehood_home / "sockets" / name) for name in ("", *sockets)]}
            }
            return Sandbox(Policy.from_dict(grants | settings))

    return make


@pytest.mark.parametrize(
    "settings", [{}, {"network": {"mode": "unmanaged"}}, {"isolation": "landlock"}], ids=str
)
def test_a_workload_with_the_sockets_folder_cannot_join(settings, dev, intruder, fumehood_home, need):
    arguments = ["-c", PRELUDE + CLIENT, str(fumehood_home / "sockets"), dev.id, str(dev.handle.link.pid)]
    control = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert control.stdout == "connected\njoined\n"
    with intruder(*[dev.id] * ("isolation" not in settings), **settings) as box:
        result = box.run([need("/usr/bin/python3"), *arguments])
    if "isolation" in settings:  # which has no sockets at all
        assert result.stdout == "" and "PermissionError" in result.stderr
    else:
        assert result.stdout == "connected\nrefused\n", result.stderr


def test_a_workload_cannot_pose_as_the_supervisor(dev, intruder, fumehood_home, need):
    version = joining.VERSION.rstrip(b"\0").decode()
    arguments = ["-c", PRELUDE + SERVER, str(fumehood_home / "sockets"), dev.id, str(os.getpid()), version]

    def shake_hands():
        with socket.socket(socket.AF_UNIX) as sock:
            joining.connect(sock, str(fumehood_home), dev.id)
            joining.shake_hands(sock, "dev", False)

    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as control:
        control.stdout.readline()
        shake_hands()
    with intruder() as box:
        impostor = box.start([need("/usr/bin/python3"), *arguments])
        next(impostor.stream())
        with pytest.raises(UnprovenError):
            shake_hands()
        assert impostor.wait().stdout.endswith("b''\n")


def test_a_secret_is_revealed_only_by_the_process_that_it_is_for():
    one, other = socket.socketpair()
    with one, other:
        challenge = Challenge(one)
        foreign = os.memfd_create(f"fumehood-proof:{os.getpid() + 1}:{'0' * 32}")
        assert challenge.answer(challenge.fd) == challenge.secret.encode()
        with pytest.raises(UnprovenError):
            challenge.answer(foreign)
        challenge.close()
        os.close(foreign)


def test_an_answer_counts_only_from_the_process_that_connected():
    one, other = socket.socketpair()
    with one, other:
        one.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        challenge = Challenge(one)
        other.send(b"ours")
        assert challenge.receive(4) == b"ours"
        subprocess.run(["printf", "them"], stdout=other, check=True)
        with pytest.raises(UnprovenError):
            challenge.receive(4)
        challenge.close()


def test_a_name_that_leads_to_another_sandbox_is_refused(dev, fumehood_home):
    with Sandbox(name="other") as other:
        (fumehood_home / "names/dev").write_text(f"1 {other.id}\n")
        with pytest.raises(SetupError, match="leads to another sandbox"):
            Sandbox.attach("dev")


def test_silent_workloads_and_junk_keep_nobody_out(dev, intruder, fumehood_home, need):
    crowd = f"""
held = [socket.socket(socket.AF_UNIX) for _ in range({3 * MAX_HANDSHAKES})]
for sock in held:
    sock.connect(sys.argv[2])
print("holding", flush=True)
input()
"""
    with intruder(dev.id) as box, ExitStack() as stack:
        argv = [need("/usr/bin/python3"), "-c", PRELUDE + crowd, str(fumehood_home / "sockets"), dev.id]
        holder = box.start(argv, stdin=True)
        stack.callback(holder.stdin.close)
        assert next(holder.stream())[0] == "stdout"
        for junk in (b"x", b"x" * joining.REPLY.size, b"\xff" * 5000):
            sock = stack.enter_context(socket.socket(socket.AF_UNIX))
            joining.connect(sock, str(fumehood_home), dev.id)
            sock.send(junk)
        with Sandbox.attach("dev") as joined:
            assert joined.run("true").exit_code == 0


@pytest.mark.parametrize("before", [b"", b"x" * joining.REPLY.size], ids=["when read", "when left unread"])
def test_a_descriptor_that_is_slow_to_close_holds_no_join_up(before, tmp_path, monkeypatch):
    monkeypatch.setattr(joins, "SO_PASSRIGHTS", 9999)  # as before Linux 6.16
    reactor, joined = Reactor(), []
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stranger, owner = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        stack.callback(reactor.epoll.close)
        run, is_sent = joins.JoinListener.run, threading.Event()
        monkeypatch.setattr(joins.JoinListener, "run", lambda self: is_sent.wait() and run(self))
        stack.callback(signal.signal, signal.SIGURG, signal.SIG_DFL)
        listener = joins.JoinListener(reactor, str(tmp_path), "sb_1", joined.append)
        stack.callback(listener.thread.join)
        stack.callback(listener.close)
        with socket.create_connection(server.getsockname()) as slow:
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 50))
            with suppress(BlockingIOError):
                while True:
                    slow.send(bytes(1 << 16), socket.MSG_DONTWAIT)
            joining.connect(stranger, str(tmp_path), "sb_1")
            stranger.send(before)
            socket.send_fds(stranger, [b"x"], [slow.fileno()])
        is_sent.set()
        joining.connect(owner, str(tmp_path), "sb_1")
        with ThreadPoolExecutor() as threads:
            shaking = threads.submit(joining.shake_hands, owner, "dev", False)
            while not joined:
                reactor.step(min(reactor.delay(), 0.1))
                assert not (shaking.done() and shaking.exception())
        joined[0].sock.close()


def test_another_version_gets_a_clear_error(dev, monkeypatch):
    monkeypatch.setattr(joining, "VERSION", b"0.0.1".ljust(32, b"\0"))
    with pytest.raises(SetupError, match="dev was started by Fumehood") as raised:
        Sandbox.attach("dev")
    assert "fumehood stop dev" in raised.value.remedy


@pytest.mark.root_only
def test_another_user_is_refused_even_if_the_modes_let_it_connect(dev, fumehood_home, need):
    (folder := fumehood_home / "sockets").chmod(0o755)
    (folder / dev.id).chmod(0o777)
    script = PRELUDE + "os.setuid(65534); sock.connect(sys.argv[2]); print(sock.recv(36))"
    done = subprocess.run([sys.executable, "-c", script, folder, dev.id], capture_output=True, text=True)
    assert done.stdout == "b''\n", done.stderr
