"""Limits through the real systemd, on cgroup v2. `make test-vm` has both."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fumehood.kernel import cgroup
from fumehood.machine import delegation

pytestmark = pytest.mark.systemd

UID = os.geteuid()
MANAGER = "--user" if UID else "--system"
FUMEHOOD = [sys.executable, "-P", "-m", "fumehood"]
HOG = ["dd", "if=/dev/zero", "of=/dev/null", "bs=96M", "count=1"]


def units():
    command = ["systemctl", MANAGER, "list-units", "--all", "--plain", "--no-legend", "fumehood-*"]
    return {line.split()[0] for line in subprocess.check_output(command, text=True).splitlines()}


def in_scope(workspace, *command):
    """`command` may start with options for systemd-run."""
    start = ["systemd-run", MANAGER, "--scope", "--quiet", "--collect"]
    return subprocess.run([*start, *command], cwd=workspace, capture_output=True, text=True, input="")


@pytest.fixture
def running(workspace):
    """A `fumehood run` whose command has started, and the folder of its scope."""
    before, pipe = units(), subprocess.PIPE
    command = [*FUMEHOOD, "run", "--memory", "64MiB", "--", "sh", "-c", "echo up; exec cat"]
    with subprocess.Popen(command, cwd=workspace, stdin=pipe, stdout=pipe) as caller:
        assert caller.stdout.readline() == b"up\n"
        [unit] = units() - before
        show = ["systemctl", MANAGER, "show", "--value", "--property=ControlGroup", unit]
        yield caller, Path("/sys/fs/cgroup" + subprocess.check_output(show, text=True).strip())


def test_every_limit_is_held_by_cgroup_v2_with_no_set_up(fh):
    stated = ["--memory", "32MiB", "--cpus", "0.9", "--processes", "9"]
    result = json.loads(fh("--json", *stated, "--", *HOG).stdout)
    assert result["status"] == "out_of_memory"
    assert {result["limits"][name]["mechanism"] for name in ("memory", "cpus", "processes")} == {"cgroup-v2"}


def test_the_caller_stays_where_it_was_and_the_scope_goes_with_the_run(running, eventually):
    caller, scope = running
    assert cgroup.membership(caller.pid) == cgroup.membership()
    [sandbox] = scope.glob("fumehood-*")
    assert (sandbox / "memory.max").read_text() == f"{64 << 20}\n"
    caller.stdin.close()
    assert caller.wait() == 0
    eventually(lambda: not scope.exists() and scope.name not in units())


def test_a_killed_supervisor_leaves_no_scope(running, eventually):
    _, scope = running
    os.kill(int(scope.name.split("-")[1]), signal.SIGKILL)
    eventually(lambda: not scope.exists() and scope.name not in units())


def test_stopping_the_scope_ends_the_sandbox(running):
    caller, scope = running
    subprocess.run(["systemctl", MANAGER, "stop", scope.name], check=True)
    assert caller.wait() != 0
    assert not scope.exists()


@pytest.mark.parametrize("socket", ["private", "bus"])
def test_either_of_systemds_sockets_gives_a_scope(socket):
    code = (
        "import os; from fumehood.machine import delegation as d\n"
        f"sockets = [path for path in d._systemd_sockets() if {socket!r} in path]\n"
        "d._systemd_sockets = lambda: sockets\n"
        "d.acquire(None, [os.getpid()])\n"
        "print(*d.find(None).parents or [d.find(None).cause])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == list(delegation.CONTROLLERS)


def test_a_delegated_unit_can_keep_its_sandboxes(workspace):
    script = """
        export FUMEHOOD_CGROUP=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        "$@" && exit 1  # it still holds this shell
        mkdir "$FUMEHOOD_CGROUP/main" && echo 0 > "$FUMEHOOD_CGROUP/main/cgroup.procs"
        "$@"
        grep 'oom_kill ' "$FUMEHOOD_CGROUP/memory.events"
    """
    (workspace / "script").write_text(script)
    run = [*FUMEHOOD, "run", "--json", "--memory", "32MiB", "--", *HOG]
    output = in_scope(workspace, "--property=Delegate=yes", "sh", "script", *run).stdout
    refused, end = json.JSONDecoder().raw_decode(output)
    assert "it holds processes" in refused["error"]
    assert json.JSONDecoder().raw_decode(output[end:].lstrip())[0]["status"] == "out_of_memory"
    assert output.endswith("oom_kill 1\n")


def test_defaults_follow_the_callers_unit(workspace):
    done = in_scope(workspace, "--property=MemoryMax=512M", *FUMEHOOD, "run", "--json", "--", "true")
    memory = json.loads(done.stdout)["limits"]["memory"]
    assert (memory["value"], memory["mechanism"]) == (256 << 20, "cgroup-v2")
