"""A start from a snapshot is never silently wider than its source, and leaves no needless stage."""

import os

import images
import pytest

import fumehood
from fumehood import FumehoodError, Policy, PolicyError, Pool, Sandbox, Store
from fumehood.api import staged
from fumehood.evidence.state import log_path, stage_path

CANARY = "canary-7d41c0e9"
STAGED = Policy.from_dict({"filesystem": {"mode": "staged"}})


def snapshot_of(workspace, command="true", **files):
    with Sandbox(Policy.from_dict({"filesystem": files}), workspace) as box:
        box.run(command)
        return box.snapshot()


def test_read_only_source_keeps_its_workspace_mode_and_hidden_files(workspace, tmp_path, cli):
    (workspace / "private").write_text(CANARY)
    (workspace / "public").write_text("seen\n")
    (other := tmp_path / "other").mkdir()
    snapshot, command = snapshot_of(workspace, mode="read-only", hide=["private"]), "cat p*; touch wrote"
    assert cli("run", "--from", snapshot.id, "--", "sh", "-c", command, cwd=other).stdout == "seen\n"
    assert fumehood.run(command, workspace=workspace, snapshot=snapshot).stdout == "seen\n"
    with Pool(size=1, snapshot=snapshot) as pool:
        assert pool.run(command).stdout == "seen\n"
    assert not (workspace / "wrote").exists() and not (other / "wrote").exists()

    writing = Policy.from_dict({"filesystem": {"mode": "workspace-write"}})
    result = fumehood.run(command, writing, snapshot=snapshot)
    assert result.stdout == "seen\n" and (workspace / "wrote").exists()
    assert "was read-only; this one is workspace-write" in " ".join(result.warnings)
    moved = cli("run", "--from", snapshot.id, "--workspace", ".", "--", "pwd", cwd=other)
    assert moved.stdout == f"{other}\n" and "had the workspace" in moved.stderr


@pytest.mark.parametrize("mode", ["workspace-write", "staged"])
def test_protected_files_and_the_policys_own_stay_masked(workspace, mode):
    for name in ("guarded", "free", "gone"):
        (workspace / name).write_text("old\n")
    (workspace / "pass").write_text(CANARY)
    (policy := workspace / "policy.toml").write_text(
        f'[filesystem]\nmode = "{mode}"\nprotect = ["guarded", "gone", "pass"]\n'
        f'[services.api]\nurl = "https://api.test"\nsecret = {{ file = "{workspace}/pass" }}\n'
    )
    with Sandbox(policy, workspace) as box:
        snapshot = box.snapshot()
    if mode != "staged":
        (workspace / "gone").unlink()
    command = "cat pass; for f in guarded policy.toml free; do echo new >> $f && echo $f; done"
    result = fumehood.run(command, snapshot=snapshot)
    assert result.stdout == "free\n"
    assert ("protected 'gone'" in " ".join(result.warnings)) == (mode != "staged")


def test_workspace_that_became_a_symlink_is_refused(tmp_path):
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    snapshot = snapshot_of(project := tmp_path / "project")
    project.rmdir()
    project.symlink_to("elsewhere")
    with pytest.raises(PolicyError, match="has gone or moved"):
        Sandbox(snapshot=snapshot)


def test_one_shot_run_leaves_a_stage_only_if_it_changed_something(repo, fumehood_home):
    snapshot = snapshot_of(repo, "echo 1 > a; echo 1 > b", mode="staged")
    before = set(os.listdir(fumehood_home / "staged"))
    assert fumehood.run("cat a", snapshot=snapshot).stdout == "1\n"
    with Pool(size=0, snapshot=snapshot) as pool:
        assert pool.run("cat a").stdout == "1\n"
        kept = {pool.run("echo 2 > a").sandbox_id, fumehood.run("rm b", snapshot=snapshot).sandbox_id}
    assert set(os.listdir(fumehood_home / "staged")) - before == kept


def test_only_a_later_stage_with_no_log_makes_last_unknown(workspace, fumehood_home):
    state = str(fumehood_home)
    orphan, logged = (fumehood.run(f"touch {name}", STAGED, workspace).sandbox_id for name in "ab")
    os.unlink(log_path(state, orphan))
    os.utime(header := f"{stage_path(state, orphan)}/stage", (1, 1))
    assert staged.prefer_near(state, "last", str(workspace)) == staged.resolve(state, "last") == logged
    os.utime(header)
    with pytest.raises(FumehoodError, match=f"when {orphan} ran") as refusal:
        Store().apply("last")
    assert f"discard {orphan}" in refusal.value.remedy
    assert not (workspace / "b").exists()


def test_fork_of_an_image_warns_that_saved_hard_links_split(tmp_path):
    with Sandbox(Policy.from_dict({"environment": {"image": images.busybox(tmp_path / "image")}})) as box:
        box.run("echo 1 > a; echo 1 > other")
        before = box.snapshot()
        box.run("ln a b")
        linked = box.snapshot()
        assert "Hard links" not in " ".join(fumehood.run("true", snapshot=before).warnings)
        with box.fork() as other:
            result = other.run("echo 2 >> a; cat b")
        assert result.stdout == "1\n" and "such as '/workspace/a'" in " ".join(result.warnings)
        box.run("rm a b")
        box.restore(linked)
        assert box.run("echo 2 >> a; cat b").stdout == "1\n2\n"
