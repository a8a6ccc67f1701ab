"""One name in several projects, and for several runs of one."""

import pytest

from fumehood import FumehoodError, Policy, Sandbox, Store

CHECKPOINT = Policy.from_dict({"filesystem": {"checkpoint": True}})
STAGED = Policy.from_dict({"filesystem": {"mode": "staged"}})


@pytest.fixture
def projects(tmp_path):
    folders = [tmp_path / "code" / name for name in ("one", "two", "three")]
    for folder in folders:
        folder.mkdir(parents=True)
    return folders


def ran(policy, folder, script):
    with Sandbox(policy, folder, name="dev") as box:
        box.warnings = box.run(script).warnings
    return box


def test_a_name_means_this_projects_run_and_never_changes_anothers(projects, cli, monkeypatch):
    one, two, three = projects
    first, second = ran(CHECKPOINT, one, "touch junk"), ran(CHECKPOINT, two, "touch feature")
    for folder, problem in ((three, "no run in"), (one.parent, "several projects")):
        monkeypatch.chdir(folder)
        with pytest.raises(FumehoodError, match=f"{problem}.*{second.id} in {two}"):
            Store().undo("dev")
        assert Store().show("dev")["id"] == second.id
    monkeypatch.chdir(one)
    assert Store().show("dev")["id"] == Store().diff("dev")["id"] == first.id
    assert cli("undo", "dev", cwd=one).returncode == 0
    assert not (one / "junk").exists() and (two / "feature").exists()


def test_another_projects_stage_is_not_applied_discarded_or_continued_by_name(projects, cli, monkeypatch):
    one, two, _ = projects
    (one / ".git").mkdir()
    (inner := one / "vendored/.git").mkdir(parents=True)
    staged = [ran(STAGED, folder, "touch work") for folder in (inner.parent, two)]
    monkeypatch.chdir(one)
    for act in (Store().apply, Store().discard, lambda name: Sandbox(continues=name)):
        with pytest.raises(FumehoodError, match="no run in"):
            act("dev")
    assert "no run in" in cli("run", "--continue", "dev", "--", "true", cwd=one).stderr
    monkeypatch.chdir(inner.parent)
    assert Store().apply("dev")["id"] == staged[0].id and not (two / "work").exists()
    assert Store().apply(staged[1].id)["applied"] == ["work"]


def test_the_running_sandbox_is_reached_from_any_project(projects, cli):
    one, two, _ = projects
    ran(CHECKPOINT, one, "true")
    with Sandbox(CHECKPOINT, two, name="dev") as box:
        box.detach()
    assert cli("exec", "dev", "--", "touch", "made", cwd=one).returncode == 0 and (two / "made").exists()
    stopped = cli("stop", "dev", cwd=one).stderr
    assert "dev has ended" in stopped and f"fumehood undo {box.id}" in stopped


def test_reusing_a_name_does_not_hide_a_waiting_stage(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    older = ran(STAGED, workspace, "touch precious")
    assert older.id in str(ran(STAGED, workspace, "true").warnings)
    for act in (Store().apply, Store().discard):
        with pytest.raises(FumehoodError) as caught:
            act("dev")
        assert older.id in caught.value.remedy
    assert Store().apply(older.id)["applied"] == ["precious"]


def test_reusing_a_name_does_not_hide_an_undo(workspace, cli):
    older = ran(CHECKPOINT, workspace, "touch junk")
    hint = f"fumehood undo {older.id}"
    assert hint in str(ran(CHECKPOINT, workspace, "true").warnings)
    assert hint in cli("undo", "dev").stderr and (workspace / "junk").exists()
    Store().undo(older.id)
    assert hint not in str(ran(CHECKPOINT, workspace, "true").warnings)
