"""The front, as the kernel sees it. Only this process's own descendants are looked at."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import fumehood


def fronts():
    def is_ours(pid):
        while pid not in (0, os.getpid()):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return pid != 0

    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            if is_ours(pid) and Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"fumehood-front"):
                found.add(pid)
    return found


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


def test_the_front_has_no_privileges_files_or_network(front):
    proc = Path(f"/proc/{front}")
    status = dict(line.split(":", 1) for line in (proc / "status").read_text().splitlines())
    assert [int(status[f"Cap{name}"], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")] == [0] * 5
    assert [int(status[name]) for name in ("NoNewPrivs", "Seccomp", "Threads")] == [1, 2, 1]
    for kind in ("user", "mnt", "net", "pid", "ipc", "uts", "cgroup"):
        assert os.readlink(proc / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert len((proc / "mountinfo").read_text().splitlines()) == 1
    assert os.listdir(proc / "root") == []
    assert not (proc / "net/route").read_text().splitlines()[1:]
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


def test_the_front_ends_with_its_sandbox(front, box, eventually):
    box.close()
    assert eventually(lambda: front not in fronts())
