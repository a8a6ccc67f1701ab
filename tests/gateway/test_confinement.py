"""The gateway's processes, as the kernel sees them. Only this process's own descendants are looked at."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from policies import document

import fumehood
from fumehood.supervisor import parts


def running(title):
    def is_ours(pid):
        while pid not in (0, os.getpid()):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return pid != 0

    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            if is_ours(pid) and Path(f"/proc/{pid}/cmdline").read_bytes().startswith(
                f"fumehood-{title}".encode()
            ):
                found.add(pid)
    return found


def fronts():
    return running("front")


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def memory(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            start, end = (int(edge, 16) for edge in span.split("-"))
            if rights.startswith("rw"):
                yield os.pread(file.fileno(), end - start, start)


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def box(server, policy_for):
    rules = [
        {"name": "read", "effect": "allow", "action": "http:GET"},
        {"name": "small", "effect": "allow", "action": "http:POST", "when": {"json.count": {"max": 3}}},
    ]
    with fumehood.Sandbox(policy_for(server, rules=rules)) as sandbox:
        yield sandbox


@pytest.fixture
def front(box, server):
    """Its process number, once it has carried a request whose answer repeats the secret."""
    others = fronts()
    result = box.run(f'curl -fsS -H "Authorization: Bearer $API_TOKEN" {server.url}/headers')
    assert result.exit_code == 0, result.stderr
    [pid] = fronts() - others
    return pid


@pytest.mark.parametrize("part", ["front", "broker", "dns"])
def test_a_part_has_no_privileges_or_files_and_only_the_broker_has_a_network(front, part):
    (pid,) = running(part)
    proc = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())
    assert [int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")] == [0] * 5
    assert [int(status[name]) for name in ("NoNewPrivs", "Seccomp")] == [1, 2]
    for kind in ("user", "mnt", "net", "pid", "ipc", "uts", "cgroup"):
        is_shared = os.readlink(proc / "ns" / kind) == os.readlink(f"/proc/self/ns/{kind}")
        assert is_shared == ((part, kind) == ("broker", "net"))
    assert len((proc / "mountinfo").read_text().splitlines()) == 1
    assert os.listdir(proc / "root") == []
    assert b"TEST_SECRET" not in (proc / "environ").read_bytes()
    for link in (proc / "fd").iterdir():
        with suppress(FileNotFoundError):
            assert os.readlink(link).startswith(("socket:", "pipe:", "anon_inode:", "/dev/null"))


def test_the_fronts_memory_holds_no_secret(front, box, server, secret, eventually):
    stand_in = box.run("printenv API_TOKEN").stdout.strip()
    box.run(f"curl --compressed {server.url}/gzip {server.url}/trickle")
    # A request in flight, so that the stand-in is sure to be in memory still.
    box.start(f'curl -sSN -H "X-Note: $API_TOKEN" {server.url}/sse')
    eventually(lambda: server.targets[-1] == "/sse")
    regions = list(memory(front))
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {secret}"] * 4
    assert any(stand_in.encode() in region for region in regions)
    assert not any(secret.encode() in region for region in regions)


def test_killing_the_front_mid_request_lets_nothing_through(front, box, server, eventually):
    # The start of the body would pass the rule, and the whole would not.
    upload = box.start(
        """{ printf '{"count": 1'; until [ -e go ]; do sleep 0.02; done; printf '000}'; } |"""
        f" curl -fsS -X POST -T - -H Expect: -H 'Content-Type: application/json' --trace-ascii trace"
        f" {server.url}/cut"
    )
    eventually(lambda: box.run("grep -q count trace").exit_code == 0)
    os.kill(front, signal.SIGKILL)
    eventually(lambda: front not in fronts())
    box.write_file("go", "")
    assert upload.wait().exit_code != 0

    post = ["curl", "-fsS", "-H", "Content-Type: application/json", "-d"]
    assert box.run([*post, '{"count": 1000}', f"{server.url}/large"]).exit_code != 0
    assert box.run([*post, '{"count": 1}', f"{server.url}/small"]).stdout == "hello\n"
    assert server.targets == ["/headers", "/small"]


def test_killing_the_front_aborts_a_response_in_flight(front, box, server, eventually):
    stream = box.start(f"curl -sSN -o events {server.url}/sse")
    eventually(lambda: box.run("test -s events").exit_code == 0)
    os.kill(front, signal.SIGKILL)
    assert stream.wait().exit_code != 0
    eventually(lambda: server.gate.release() or server.open_connections == 0)


def test_every_part_ends_with_its_sandbox(front, box):
    pids = {pid for part in ("front", "broker", "dns") for pid in running(part)}
    box.close()
    assert len(pids) == 3 and not any(running(part) for part in ("front", "broker", "dns"))


def test_killing_the_broker_ends_the_sandbox_with_a_sealed_log(front, box, server, cli):
    waiting = box.start(f"sleep 60; curl {server.url}/late")
    os.kill(*running("broker"), signal.SIGKILL)
    result = waiting.wait()
    assert result.exit_code != 0 and "the gateway's broker has ended" in result.warnings[-1]
    box.close()
    assert cli("verify", result.audit_log).returncode == 0
    assert server.targets == ["/headers"]


@pytest.mark.parametrize("source", ["env", "file", "command"])
def test_only_its_own_broker_holds_a_secret(serve, ca, tmp_path, outside, workspace, eventually, source):
    """Through the command line, whose supervisor is a fork of the caller and starts with its environment."""
    secret, other = (f"fake-{os.urandom(12).hex()}" for _ in "12")
    server = serve()
    (outside / "token").write_text(secret)
    where = {"env": "TEST_SECRET", "file": str(outside / "token"), "command": ["cat", str(outside / "token")]}
    policy = document(ca.file, server, settings={"secret": {source: where[source]}})
    (tmp_path / "p.json").write_text(json.dumps(policy))
    env = {**os.environ, "TEST_SECRET": secret if source == "env" else "", "UNRELATED": other}
    script = f"curl -sS {server.url}/headers && touch called && cat"
    argv = [
        sys.executable,
        "-m",
        "fumehood",
        "run",
        "--policy",
        tmp_path / "p.json",
        "--",
        "sh",
        "-c",
        script,
    ]
    with subprocess.Popen(
        argv, cwd=workspace, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as run:
        eventually((workspace / "called").exists, 30)
        (broker,) = running("broker")
        supervisor = parent_of(parent_of(broker))
        held = {
            name: {text for region in memory(pid) for text in (secret, other) if text.encode() in region}
            for name, pid in (
                ("broker", broker),
                ("fork server", parent_of(broker)),
                ("supervisor", supervisor),
            )
        }
        assert parent_of(supervisor) == run.pid
    assert server.requests[0].headers["authorization"] == f"Bearer {secret}"
    if source == "command":  # which the supervisor gave the caller's environment
        held["supervisor"].discard(other)
    assert held == {"broker": {secret}, "fork server": set(), "supervisor": set()}


@pytest.mark.once
@pytest.mark.parametrize(
    ("title", "call", "complaint"),
    [
        ("front", "ruleset.restrict_self()", "front is not confined: Landlock"),
        ("broker", "ruleset.restrict_self()", "broker is not confined: Landlock"),
        ("dns", "ruleset.restrict_self()", "DNS parser is not confined: Landlock"),
        (
            "broker",
            "seccomp.install(seccomp.build(rules, seccomp.ENOSYS))",
            "broker is not confined: seccomp",
        ),
    ],
)
def test_a_part_that_lacks_a_layer_is_given_nothing(serve, ca, secret, tmp_path, title, call, complaint):
    """Fumehood has no switch for a layer, so it is patched out of a temporary copy of the package."""
    server, package = serve(), tmp_path / "copy/fumehood"
    shutil.copytree(Path(fumehood.__file__).parent, package)
    text = (package / "ipc/part.py").read_text()
    assert text.count(call) == 1
    (package / "ipc/part.py").write_text(text.replace(call, f'title == b"fumehood-{title}" or {call}'))
    (tmp_path / "p.json").write_text(json.dumps(document(ca.file, server)))
    (tmp_path / "work").mkdir()
    argv = [
        sys.executable,
        "-m",
        "fumehood",
        "run",
        "--policy",
        tmp_path / "p.json",
        "--",
        "curl",
        server.url,
    ]
    env = {**os.environ, "PYTHONPATH": str(package.parent)}
    done = subprocess.run(argv, cwd=tmp_path / "work", env=env, capture_output=True, text=True, input="")
    assert done.returncode != 0 and complaint in done.stderr
    assert server.requests == []


def start_killing(monkeypatch, most):
    """Starts a part, whose first few fork servers are killed."""
    server, started = parts.ForkServer("ipc.part", site=False), []

    def start_and_kill(start=server.start):
        sock = start()
        started.append(server.pid)
        if len(started) <= most:
            os.kill(server.pid, signal.SIGKILL)  # our own child, and not yet reaped
            os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
        return sock

    monkeypatch.setattr(server, "start", start_and_kill)
    try:
        part = parts.start(parts.DNS_PARSER._replace(server=server))
        part.sock.close()
        os.close(part.pidfd)
        return len(started)
    finally:
        server.reap()


def test_a_fork_server_that_is_killed_is_replaced(monkeypatch):
    assert start_killing(monkeypatch, 1) == 2


def test_one_that_keeps_dying_refuses_the_launch(monkeypatch):
    with pytest.raises(fumehood.SetupError, match="its process has ended"):
        start_killing(monkeypatch, 100)
