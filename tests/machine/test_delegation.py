"""cgroup v2 on a folder tree that stands in for cgroupfs, and D-Bus against servers that the tests start."""

import os
import random
import socket
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

from fumehood.errors import SetupError, UnsupportedError
from fumehood.kernel import cgroup
from fumehood.machine import delegation, limits, systemd
from fumehood.machine.cgroups import Enforcer
from fumehood.machine.limits import MIB, resolve_limits
from fumehood.model import Limit
from fumehood.policy.schema import Limits

UID = os.geteuid()
MANAGER = f"user.slice/user-{UID}.slice/user@{UID}.service"
FILES = {
    "cgroup.controllers": "cpu io memory pids\n",
    "cgroup.subtree_control": "",
    "cgroup.procs": "",
    "cgroup.type": "domain\n",
    "memory.max": "max\n",
    "memory.swap.max": "max\n",
    "memory.peak": "12288\n",
    "memory.events": "low 0\nhigh 0\nmax 9\noom 3\noom_kill 2\noom_group_kill 0\n",
    "pids.max": "max\n",
    "pids.events": "max 4\n",
    "cpu.max": "max 100000\n",
    "cpu.stat": "usage_usec 1\nnr_periods 8\nnr_throttled 6\nthrottled_usec 5\n",
}


def message(kind, body=b"", order="<"):
    """With a body, which is one string, it has the header field that says so."""
    fields = b"\x08\x01g\0\x01s\0" if body else b""
    head = struct.pack(f"{order}BBBIII", kind, 0, 1, len(body), 1, len(fields))
    return (b"l" if order == "<" else b"B") + head + fields + bytes(-len(fields) % 8) + body


DENIED = message(3, b"\x06\0\0\0Denied\0")


class Host:
    """A v2-only host whose caller is in /shell."""

    def __init__(self, top):
        self.top, self.fs = top, top / "cg"
        for folder in ("cg/shell", "cg/given", f"cg/{MANAGER}", "proc/self", "proc/7", "proc/8"):
            os.makedirs(top / folder)
        (self.fs / "cgroup.type").unlink()
        (top / "proc/self/mountinfo").write_text(f"1 0 0:1 / {self.fs} rw - cgroup2 cgroup2 rw,nsdelegate\n")
        self.move("/shell", "self", 7, 8)
        self.socket = top / (f"user/{UID}/systemd/private" if UID else "systemd/private")
        self.requests, self.threads = [], []

    def move(self, path, *pids):
        for pid in pids:
            (self.top / f"proc/{pid}/cgroup").write_text(f"0::{path}\n")

    def start_scope(self, request):
        unit = request[request.index(b"fumehood-") :].partition(b"\0")[0].decode()
        self.scope = self.fs / unit
        os.mkdir(self.scope)
        self.move(f"/{unit}", "self", 7, 8)
        return message(4, b"\0\0\0\x08a signal\0", ">") + message(2)

    def serve(self, answer):
        """Stands in for systemd on its own socket, for one call."""
        self.socket.parent.mkdir(parents=True, exist_ok=True)
        self.socket.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.socket))
        listener.listen()
        listener.settimeout(5)

        def once():
            with listener, listener.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(b"OK 0123\r\n")
                self.requests.append(peer.recv(4096))
                peer.sendall(answer(self.requests[-1]))

        self.threads.append(threading.Thread(target=once))
        self.threads[-1].start()


@pytest.fixture
def host(monkeypatch):
    def forget():
        delegation.origin.cache_clear()
        limits.available.cache_clear()

    def mkdir(path, mode=0o777, real=os.mkdir):
        real(path, mode)
        if str(path).startswith(f"{top}/cg"):
            for name, content in FILES.items():
                Path(path, name).write_text(content)

    with tempfile.TemporaryDirectory(prefix="fh", dir="/tmp") as top:  # short, for a socket's address
        monkeypatch.setattr(os, "mkdir", mkdir)
        monkeypatch.setattr(cgroup, "PROC", f"{top}/proc")
        monkeypatch.setattr(delegation, "RUN", top)
        monkeypatch.setattr(delegation, "_found", {})
        forget()
        yield (made := Host(Path(top)))
        forget()
        for thread in made.threads:
            thread.join()


def test_a_named_cgroup_gets_one_child_with_every_limit_and_no_swap(host):
    root = str(host.fs / "given")
    resolved = resolve_limits(Limits(memory=64 * MIB, cpus=0.5, processes=9), root)
    assert resolved["memory"] == Limit(64 * MIB, "cgroup-v2")
    assert (host.fs / "given/cgroup.subtree_control").read_text() == ""  # resolving changes nothing
    delegation.acquire(root, [7, 8])
    assert (host.fs / "given/cgroup.subtree_control").read_text() == "+memory +pids +cpu"

    enforcer = Enforcer("sb_1", resolved, root)
    name = f"fumehood-{os.getpid()}-sb_1"
    assert enforcer.folders == [f"{root}/{name}"]
    [join] = enforcer.open_joins()
    assert os.readlink(f"/proc/self/fd/{join}") == f"{root}/{name}/cgroup.procs"
    os.close(join)
    with pytest.raises(SetupError, match="did not take hold"):
        enforcer.verify(8)
    host.move(f"/given/{name}", 8)
    files = {"memory.max": "67108864", "memory.swap.max": "0", "cpu.max": "50000 100000", "pids.max": "10"}
    assert enforcer.verify(8)["files"] == files
    assert enforcer.counters() == {"memory": 2, "processes": 4, "cpus": 6}
    assert enforcer.peak_memory() == 12288


@pytest.mark.parametrize("root", ["cg/given", "{top}/proc", "{top}/cg/absent", "{top}/cg/../proc", "/a\0b"])
def test_a_name_that_is_no_cgroup_is_an_error_even_with_no_limit_stated(host, root):
    with pytest.raises(SetupError, match="FUMEHOOD_CGROUP"):
        resolve_limits(Limits(), root.format(top=host.top))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("given/cgroup.procs", "12\n", "holds processes"),
        ("given/cgroup.controllers", "io\n", "offers none"),
        ("cgroup.procs", None, "may not move"),
    ],
)
def test_an_unusable_named_cgroup_says_why(host, file, content, cause):
    (host.fs / file).write_text(content) if content else (host.fs / file).unlink()
    with pytest.raises(SetupError, match=cause):
        delegation.acquire(str(host.fs / "given"), [7, 8])


def test_a_missing_controller_refuses_only_its_own_limit(host):
    (host.fs / "given/cgroup.controllers").write_text("memory pids\n")
    root = str(host.fs / "given")
    assert resolve_limits(Limits(memory=64 * MIB), root)["cpus"] == Limit(None, "none")
    with pytest.raises(UnsupportedError, match="cpu controller"):
        resolve_limits(Limits(cpus=1), root)


def test_a_memory_limit_that_swap_would_get_round_is_refused(host):
    root, swaps = str(host.fs / "given"), host.top / "proc/swaps"
    (host.fs / "given/memory.swap.max").unlink()
    swaps.write_text("Filename Type\n")
    assert resolve_limits(Limits(memory=64 * MIB), root)["memory"].value == 64 * MIB
    swaps.write_text("Filename Type\n/swap file\n")
    with pytest.raises(UnsupportedError, match="swap"):
        resolve_limits(Limits(memory=64 * MIB), root)


def test_defaults_follow_the_callers_own_cgroup(host):
    (host.fs / "memory.max").write_text(f"{512 * MIB}\n")
    (host.fs / "shell/cpu.max").write_text("25000 50000\n")
    resolved = resolve_limits(Limits(), str(host.fs / "given"))
    assert [resolved[name].value for name in ("memory", "scratch", "cpus")] == [256 * MIB, 128 * MIB, 0.5]


def test_without_systemd_the_remedy_names_the_variable(host):
    delegation.acquire(None, [7, 8])
    with pytest.raises(UnsupportedError) as refusal:
        resolve_limits(Limits(cpus=1), None)
    assert "FUMEHOOD_CGROUP" in refusal.value.remedy


def test_a_systemd_scope_is_forecast_then_acquired_once(host):
    host.serve(host.start_scope)
    forecast = resolve_limits(Limits(cpus=1), None)
    assert (forecast["cpus"], host.requests) == (Limit(1, "cgroup-v2"), [])
    for _ in range(2):
        delegation.acquire(None, [7, 8])
    assert len(host.requests) == 1
    assert resolve_limits(Limits(cpus=1), None) == forecast
    assert (host.scope / "supervisor/cgroup.procs").read_text() == "8"  # the stand-in keeps the last write
    assert (host.scope / "cgroup.subtree_control").read_text() == "+memory +pids +cpu"
    enforcer = Enforcer("sb_1", forecast, None)
    enforcer.remove()
    assert Path(enforcer.folders[0]).parent == host.scope


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (DENIED, "Denied"),
        (message(2), "timed out"),  # the job never runs
        (b"", "closed the connection"),
        (b"l\2\0\1" + b"\xff" * 12, "sane size"),
    ],
)
def test_when_systemd_fails_stated_limits_are_refused_and_defaults_say_so(host, monkeypatch, reply, cause):
    monkeypatch.setattr(delegation, "SCOPE_TIMEOUT", 0.5)
    host.serve(lambda _: reply)
    delegation.acquire(None, [7, 8])
    assert resolve_limits(Limits(), None)["memory"].mechanism == "polled"
    with pytest.raises(UnsupportedError, match=cause):
        resolve_limits(Limits(memory=64 * MIB), None)


def test_a_server_that_never_answers_times_out(host):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(path := f"{host.top}/silent")
        silent.listen()
        with pytest.raises(TimeoutError):
            systemd.start_scope(path, "a.scope", [7], time.monotonic() + 0.1)


def test_a_damaged_error_reply_is_only_ever_an_os_error(host):
    chance = random.Random(2)
    for _ in range(100):
        reply = bytearray(DENIED)
        reply[chance.choice([0, *range(2, len(reply))])] = chance.randrange(256)
        del reply[chance.randint(10, 48) :]
        host.serve(lambda _, wire=reply: wire)
        with pytest.raises(OSError):
            systemd.start_scope(str(host.socket), "a.scope", [7], time.monotonic() + 5)


@pytest.mark.once  # dbus-daemon turns away a user who has no passwd entry, as in the second pass
@pytest.mark.parametrize("pids", [[7], [7, 8], [7, 8, 9]])
def test_a_real_bus_reads_the_call_as_it_was_meant(host, need, eventually, pids):
    path, log = f"{host.top}/bus", host.top / "log"
    allow = '<allow send_destination="*" eavesdrop="true"/><allow eavesdrop="true"/><allow own="*"/>'
    (config := host.top / "bus.conf").write_text(
        f'<busconfig><listen>unix:path={path}</listen><policy context="default">{allow}</policy></busconfig>'
    )
    daemon = [need("dbus-daemon"), f"--config-file={config}", "--nofork", "--print-address"]
    monitor = [need("dbus-monitor"), "--address", f"unix:path={path}"]
    with subprocess.Popen(daemon, stdout=subprocess.PIPE) as bus, log.open("w") as output:
        try:
            bus.stdout.readline()
            watcher = subprocess.Popen(monitor, stdout=output)
            eventually(lambda: "NameLost" in log.read_text())
            with pytest.raises(OSError, match=r"org\.freedesktop\.systemd1"):  # nobody has that name here
                systemd.start_scope(path, "a" * len(pids) + ".scope", pids, time.monotonic() + 5)
            eventually(lambda: "error_name" in log.read_text())
        finally:
            bus.terminate()
    watcher.wait()
    seen = " ".join(log.read_text().split())
    assert "path=/org/freedesktop/systemd1; interface=org.freedesktop.systemd1.Manager;" in seen
    assert f'member=StartTransientUnit string "{"a" * len(pids)}.scope" string "fail"' in seen
    assert f'"PIDs" variant array [ {" ".join(f"uint32 {pid}" for pid in pids)} ]' in seen
    assert '"Delegate" variant boolean true' in seen
    assert f'"TasksMax" variant uint64 {2**64 - 1}' in seen
