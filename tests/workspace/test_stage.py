"""The life of a stage: who may open it, and when it goes."""

import os
import subprocess
import sys

import msgspec
import pytest

import fumehood
from fumehood import FumehoodError, Policy, Sandbox, Store
from fumehood.evidence.state import has_stage
from fumehood.workspace.staging.stage import Stage, remove_abandoned

STAGED = Policy.from_dict({"filesystem": {"mode": "staged"}})


def test_a_stage_opens_after_the_run_and_for_one_holder(workspace, state):
    with Sandbox(STAGED, workspace) as box:
        box.run("touch new")
        with pytest.raises(FumehoodError, match="still running"):
            Stage.open(state, box.id)
    with Stage.open(state, box.id) as stage:
        assert stage.workspace == str(workspace)
        with pytest.raises(FumehoodError, match="in use"):
            Stage.open(state, box.id)
        assert Stage.open(state, box.id, lock=False).changes() == stage.changes()
        stage.discard()
    with pytest.raises(FumehoodError, match="no staged changes"):
        Stage.open(state, box.id)


def test_a_closed_stage_is_free_though_a_forked_child_still_has_its_descriptor(workspace, state):
    run = fumehood.run("touch new", STAGED, workspace).sandbox_id
    with Stage.open(state, run) as stage:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[stage._lock])
    with child:
        Store().apply(run)
    assert (workspace / "new").exists()


def test_the_stored_policy_has_missing_protected_paths_and_no_values(workspace, state):
    (workspace / "link").symlink_to("absent")
    policy = STAGED.merged(
        {"filesystem": {"protect": ["infra", "link"]}, "env": {"set": {"K": "fake-value"}}}
    )
    run = fumehood.run("mkdir infra absent", policy, workspace).sandbox_id
    with Stage.open(state, run) as stage:
        assert stage.policy.filesystem.protect == (*policy.filesystem.protect, str(workspace / "absent"))
        assert stage.policy.env.set == {"K": ""}


@pytest.mark.parametrize(
    ("content", "words"), [(msgspec.msgpack.encode({"version": 3}), "newer"), (b"\xc1", "cannot read")]
)
def test_a_newer_or_damaged_stage_is_refused(workspace, fumehood_home, state, content, words):
    run = fumehood.run("touch new", STAGED, workspace).sandbox_id
    (fumehood_home / "staged" / run / "stage").write_bytes(content)
    with pytest.raises(FumehoodError, match=words):
        Stage.open(state, run)


@pytest.mark.parametrize("keep", ["never", "failures", "1h"])
def test_unapplied_changes_and_their_log_outlast_any_pruning(workspace, state, keep):
    run = fumehood.run("touch new", STAGED.merged({"audit": {"keep": keep}}), workspace).sandbox_id
    store = Store()
    assert store.prune() == store.prune(0) == []
    assert store.show(run)["staged"]
    with Stage.open(state, run) as stage:
        stage.discard()
    assert store.prune(0) == [run]


def test_a_refused_launch_leaves_no_stage(workspace, fumehood_home, monkeypatch, eventually):
    monkeypatch.setenv("FUMEHOOD_CGROUP", str(workspace / "no-cgroup"))
    with pytest.raises(FumehoodError):
        Sandbox(STAGED.merged({"limits": {"memory": "256MB"}}), workspace)
    eventually(lambda: not os.listdir(fumehood_home / "staged"))


def test_changes_survive_a_killed_supervisor(workspace, state, eventually):
    program = (
        "import fumehood, os, sys\n"
        "box = fumehood.Sandbox(fumehood.Policy.from_dict({'filesystem': {'mode': 'staged'}}), '.')\n"
        "box.run('touch new')\n"
        "for child in open(f'/proc/self/task/{os.getpid()}/children').read().split():\n"
        "    os.kill(int(child), 9)\n"
        "print(box.id, flush=True)\n"
        "os._exit(0)\n"
    )
    run = subprocess.check_output([sys.executable, "-c", program], cwd=workspace, text=True).strip()
    eventually(lambda: Store().show(run)["status"] == "lost")
    with Stage.open(state, run) as stage:
        assert [change.path for change in stage.changes()] == ["new"]


def test_only_abandoned_halves_of_stages_are_swept(workspace, fumehood_home, state):
    run = fumehood.run("touch new", STAGED, workspace).sandbox_id
    staged = fumehood_home / "staged"
    for name in ("sb_old", "sb_fresh"):
        (staged / name / "files").mkdir(parents=True)
    for name in ("sb_old", run):
        os.utime(staged / name, (0, 0))
    remove_abandoned(state)
    assert set(os.listdir(staged)) == {run, "sb_fresh"}
    assert has_stage(state, run)
