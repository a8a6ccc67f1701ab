"""Landlock is a required layer: without it nothing runs, and every command names the cause."""

import pytest

KINDS = pytest.mark.parametrize(
    ("lacks", "remedy"), [("landlock", "landlock"), ("landlock-in-lsm-list", "lsm= boot parameter")]
)


@KINDS
def test_a_run_is_refused_before_the_command_starts(without, workspace, lacks, remedy):
    done = without(lacks).cli("run", "--", "touch", "ran")
    assert done.returncode == 125
    assert "Landlock" in done.stderr
    assert remedy in done.stderr
    assert "Traceback" not in done.stderr
    assert not (workspace / "ran").exists()


def test_the_same_run_works_with_landlock(without, workspace):
    assert without("nothing").cli("run", "--", "touch", "ran").returncode == 0
    assert (workspace / "ran").exists()


@pytest.mark.parametrize(
    "option", ["--network=proxy", "--network=unmanaged", "--mode=staged", "--isolation=landlock"]
)
def test_no_mode_goes_on_without_it(without, option):
    result = without("landlock-in-lsm-list").run(option, "--", "echo", "ran")
    assert result["status"] == "refused"
    assert "landlock" in result["error"].lower()


@KINDS
def test_doctor_fails_and_blames_landlock_alone(without, lacks, remedy):
    ok, checks = without(lacks).doctor()
    assert not ok
    assert (checks["landlock"]["status"], checks["launch"]["status"]) == ("missing", "failed")
    assert remedy in checks["launch"]["remedy"]
    assert {checks[layer]["status"] for layer in ("namespaces", "mounts", "seccomp")} == {"ok"}


def test_capabilities_offers_no_way_to_run(without):
    features = without("landlock").features()
    kinds = ("landlock", "isolation.", "mode.", "network.")
    assert {row["status"] for name, row in features.items() if name.startswith(kinds)} == {"unsupported"}
    assert "Landlock" in features["isolation.namespaces"]["reason"]
