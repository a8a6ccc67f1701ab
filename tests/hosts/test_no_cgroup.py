"""Without a cgroup, a default limit names what it got instead, and a stated one is held or refused."""

import os

import pytest

ROOT = os.geteuid() == 0
KINDS = pytest.mark.parametrize(
    "lacks",
    [
        "writable-cgroups",
        pytest.param("delegation", marks=pytest.mark.root_only),
        pytest.param("cgroup-mounts", marks=pytest.mark.root_only),
    ],
)


@KINDS
def test_default_limits_name_what_holds_them(without, lacks):
    result = without(lacks).run("--", "bash", "-c", "ulimit -Hd")
    mechanisms = [result["limits"][name]["mechanism"] for name in ("memory", "cpus", "processes")]
    assert mechanisms == ["polled", "none", "none" if ROOT else "rlimit"]
    assert (result["stdout"], result["limits"]["disk"]["mechanism"]) == ("unlimited\n", "polled")


@KINDS
@pytest.mark.parametrize(("name", "value"), [("memory", "256MiB"), ("cpus", "0.5")])
def test_a_stated_limit_is_refused_with_a_remedy(without, workspace, lacks, name, value):
    result = without(lacks).run(f"--{name}", value, "--", "touch", "ran")
    assert (result["status"], result["exit_code"]) == ("refused", 125)
    assert f"cannot limit {name}" in result["error"]
    assert "cgroup" in result["remedy"]
    assert not (workspace / "ran").exists()


@pytest.mark.cgroups
def test_the_same_limits_are_held_with_a_cgroup(fh, workspace):
    assert fh("--memory=256MiB", "--cpus=0.5", "--processes=8", "--", "touch", "ran").returncode == 0
    assert (workspace / "ran").exists()


def test_a_process_limit_holds_for_an_ordinary_user_and_is_refused_for_root(without, workspace):
    script = "for n in $(seq 20); do sleep 30 & touch $n; done"
    result = without("writable-cgroups").run("--processes", "8", "--", "sh", "-c", script)
    started = len(list(workspace.iterdir()))
    if ROOT:
        assert (result["status"], started) == ("refused", 0)
    else:
        assert result["limits"]["processes"]["mechanism"] == "rlimit"
        assert 0 < started < 8


@KINDS
def test_doctor_passes_and_says_what_is_missing(without, lacks):
    ok, checks = without(lacks).doctor()
    assert ok
    assert "memory by polled, cpus by none" in checks["launch"]["reason"]
    for name in ("limits.memory", "limits.cpus"):
        assert checks[name]["status"] == "missing"
        assert "cgroup" in checks[name]["remedy"]


def test_capabilities_withdraws_only_the_limits(without):
    features = without("writable-cgroups").features()
    assert features["limits.memory"]["status"] == features["limits.cpus"]["status"] == "unsupported"
    assert features["limits.processes"]["status"] == ("unsupported" if ROOT else "supported")
    assert features["network.proxy"]["status"] == features["limits.timeout"]["status"] == "supported"
