"""Limits against the real kernel. test_systemd.py adds what only systemd can show."""

import json
import os
import resource
import subprocess
import sys

import pytest

from fumehood.errors import SetupError, UnsupportedError
from fumehood.kernel import namespaces
from fumehood.machine import delegation, limits
from fumehood.machine.cgroups import Enforcer, sweep
from fumehood.machine.limits import MIB, resolve_limits
from fumehood.model import Limit, new_id
from fumehood.policy.schema import Limits

ROOT = os.environ.get("FUMEHOOD_CGROUP")
HOG = "data = b'x' * (96 << 20)"
FORKS = """
import os, signal
children = []
try:
    while len(children) < 12:
        children.append(os.fork() or signal.pause())
except BlockingIOError:
    pass
print(len(children))
for pid in children:
    os.kill(pid, 9), os.waitpid(pid, 0)
"""


@pytest.fixture
def enforce():
    made = []

    def make(**stated):
        delegation.acquire(ROOT, [os.getpid()])  # under systemd, this moves the tests into a scope
        made.append(Enforcer(new_id("sb"), resolve_limits(Limits(**stated), ROOT), ROOT))
        return made[-1]

    yield make
    assert all([enforcer.remove() for enforcer in made])  # noqa: C419


@pytest.fixture
def no_cgroups(monkeypatch):
    monkeypatch.setattr(delegation, "_found", {ROOT: delegation.Delegation({}, "none here", "get one")})


def start(enforcer, code):
    """Joins as init does: from a new user namespace, through descriptors that were opened outside."""
    joins, uid, gid = enforcer.open_joins(), os.geteuid(), os.getegid()

    def join():
        namespaces.unshare(namespaces.FLAGS["user"])
        namespaces.map_ids(1000, 1000, uid, gid)
        for fd in joins:
            os.write(fd, b"0")
        for kind, value in enforcer.rlimits:
            resource.setrlimit(kind, (value, value))

    try:
        pipe = subprocess.PIPE
        return subprocess.Popen([sys.executable, "-Sc", code], preexec_fn=join, stdin=pipe, stdout=pipe)
    finally:
        for fd in joins:
            os.close(fd)


def run(enforcer, code):
    with start(enforcer, code) as process:
        output = process.communicate()[0]
    return process.returncode, output.decode().strip()


def test_defaults_fit_the_host():
    resolved = resolve_limits(Limits(), ROOT)
    assert list(resolved) == ["memory", "cpus", "processes", "scratch", "output", "timeout", "lifetime"]
    assert resolved["scratch"].value < resolved["memory"].value <= limits.available()[0] / 2
    assert resolved["output"] == Limit(16 * MIB, "supervisor")
    assert resolved["timeout"] == resolved["lifetime"] == Limit(None, "none")


def test_none_switches_a_default_off(enforce):
    enforcer = enforce(memory="none", cpus="none", processes="none")
    assert (enforcer.folders, enforcer.rlimits, enforcer.open_joins()) == ([], [], [])
    assert (enforcer.counters(), enforcer.peak_memory()) == ({}, None)


@pytest.mark.parametrize("stated", [{"memory": 1000}, {"cpus": 0.001}])
def test_a_limit_too_small_to_hold_is_refused(stated):
    with pytest.raises(UnsupportedError) as refusal:
        resolve_limits(Limits(**stated), ROOT)
    assert "or more" in refusal.value.remedy


@pytest.mark.cgroups
def test_a_memory_hog_is_killed_and_counted(enforce):
    roomy, tight = enforce(memory=256 * MIB), enforce(memory=48 * MIB)
    assert (run(roomy, HOG)[0], roomy.counters()["memory"]) == (0, 0)
    assert roomy.peak_memory() >= 96 * MIB
    assert (run(tight, HOG)[0], tight.counters()["memory"]) == (-9, 1)


@pytest.mark.cgroups
def test_the_process_limit_leaves_init_out_of_the_count(enforce):
    roomy, tight = enforce(), enforce(processes=5)
    assert (run(roomy, FORKS), roomy.counters()["processes"]) == ((0, "12"), 0)
    assert (run(tight, FORKS), tight.counters()["processes"]) == ((0, "5"), 1)


@pytest.mark.cgroups
def test_a_busy_loop_is_throttled_and_the_default_never_reports_it(enforce):
    enforcer = enforce(cpus=0.2)
    run(enforcer, "import time\nwhile time.process_time() < 0.1: pass")
    assert enforcer.counters()["cpus"] > 0
    assert "cpus" not in enforce().counters()


@pytest.mark.cgroups
@pytest.mark.parametrize("size", [100_000_001, 1 << 70])
def test_odd_and_huge_limits_are_read_back(enforce, size):
    enforcer = enforce(memory=size, cpus=size / 3, processes=size)
    with start(enforcer, "import sys; sys.stdin.read()") as process:
        state = enforcer.verify(process.pid)
    assert json.loads(json.dumps(state)) == state
    assert set(state["cgroups"]) == {"memory", "cpu", "pids"}


@pytest.mark.cgroups
def test_read_back_refuses_an_outsider_and_a_changed_limit(enforce):
    enforcer = enforce(processes=7, memory="none", cpus="none")
    with start(enforcer, "import sys; sys.stdin.read()") as process:
        assert enforcer.verify(process.pid)["files"] == {"pids.max": "8"}
        with pytest.raises(SetupError, match="the processes cgroup is"):
            enforcer.verify(os.getpid())
        with open(f"{enforcer.folders[0]}/pids.max", "w") as file:
            file.write("max")
        with pytest.raises(SetupError, match="is max, not 8"):
            enforcer.verify(process.pid)


@pytest.mark.cgroups
def test_a_live_sandbox_holds_no_descriptor_and_is_removed_once_empty(enforce):
    before = len(os.listdir("/proc/self/fd"))
    enforcer = enforce()
    with start(enforcer, "import sys; sys.stdin.read()") as process:
        enforcer.verify(process.pid)
        enforcer.counters()
        assert len(os.listdir("/proc/self/fd")) == before + 2  # the child's two pipes
        assert not enforcer.remove()
    assert enforcer.remove()
    assert not any(map(os.path.exists, enforcer.folders))


@pytest.mark.cgroups
def test_a_failure_half_way_leaves_no_cgroup(enforce):
    first = enforce()
    broken = resolve_limits(Limits(), ROOT) | {"processes": Limit(-5, "cgroup-v1")}
    with pytest.raises(SetupError, match=r"pids\.max"):
        Enforcer("sb_broken", broken, ROOT)
    for folder in first.folders:
        assert not os.path.exists(f"{os.path.dirname(folder)}/fumehood-{os.getpid()}-sb_broken")


@pytest.mark.cgroups
def test_sweep_removes_only_what_a_dead_supervisor_left(enforce, monkeypatch):
    ours = enforce()
    ours._unlock()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1 << 23)  # beyond any process number
        in_another_pid_namespace, orphan, occupied = enforce(), enforce(), enforce()
    with start(occupied, "import sys; sys.stdin.read()"):
        for enforcer in (orphan, occupied):
            enforcer._unlock()  # as death does
        sweep(ROOT)
        assert not any(map(os.path.exists, orphan.folders))
        assert all(map(os.path.exists, ours.folders + in_another_pid_namespace.folders + occupied.folders))


@pytest.mark.parametrize("stated", [{"memory": 64 * MIB}, {"cpus": 1}])
def test_without_a_cgroup_a_stated_limit_is_refused(no_cgroups, stated):
    with pytest.raises(UnsupportedError, match="none here") as refusal:
        resolve_limits(Limits(**stated), ROOT)
    assert "get one" in refusal.value.remedy


def test_without_a_cgroup_default_memory_is_left_to_the_poll(no_cgroups, enforce, monkeypatch):
    monkeypatch.setattr(limits, "available", lambda: (128 * MIB, 1))
    resolved = resolve_limits(Limits(), ROOT)
    assert (resolved["memory"], resolved["cpus"]) == (Limit(64 * MIB, "polled"), Limit(None, "none"))
    assert resource.RLIMIT_DATA not in dict(enforce().rlimits)


@pytest.mark.unprivileged_only
def test_without_a_cgroup_an_rlimit_holds_an_ordinary_users_processes(no_cgroups, enforce):
    assert resolve_limits(Limits(processes=5), ROOT)["processes"] == Limit(5, "rlimit")
    assert run(enforce(), FORKS) == (0, "12")
    assert run(enforce(processes=5), FORKS) == (0, "5")


@pytest.mark.root_only
def test_without_a_cgroup_roots_process_limit_is_refused(no_cgroups):
    assert resolve_limits(Limits(), ROOT)["processes"] == Limit(None, "none")
    with pytest.raises(UnsupportedError, match="pids controller"):
        resolve_limits(Limits(processes=5), ROOT)


@pytest.mark.root_only
def test_root_under_another_number_is_still_exempt_from_the_rlimit(no_cgroups, enforce):
    code = (
        f"import sys; sys.path[:] = {sys.path!r}\n"
        "import os; from fumehood.machine.limits import _nproc_binds\n"
        "print(os.getuid(), _nproc_binds())"
    )
    command = f"import os; os.execv({sys.executable!r}, [{sys.executable!r}, '-c', {code!r}])"
    assert run(enforce(), command) == (0, "1000 False")
