"""Runs that write to one workspace at the same time."""

import subprocess

import pytest
from projects import shell

import fumehood
from fumehood.errors import ConflictError

CHECKPOINT = fumehood.Policy.from_dict({"filesystem": {"checkpoint": True}})
COMMIT = "git -c user.name=t -c user.email=t@example.test commit -q"


def head(repo):
    return subprocess.check_output(["git", "-C", repo, "log", "-1", "--format=%s"], text=True).strip()


@pytest.fixture
def nested(repo, run):
    """The IDs of a long run, and of one that began and ended during it."""
    with fumehood.Sandbox(CHECKPOINT, repo) as box:
        box.run("echo 1 > early; echo 1 > both")
        inner = run(repo, f"echo 2 > second; echo 2 >> both; git add second; {COMMIT} -m inner")
        box.run("echo 3 > late")
    return box.id, inner


def test_undo_takes_back_what_may_be_another_runs_only_when_told_to(repo, nested, store, cli):
    outer, inner = nested
    for paths in ([], ["."]):
        with pytest.raises(ConflictError, match=rf"\.git, both, second changed while {inner}") as caught:
            store.undo(outer, paths)
    assert "--shared keep" in caught.value.remedy and (repo / "early").exists()
    assert cli("undo", outer, "--yes", cwd=repo).returncode == 1

    kept = cli("undo", outer, "--shared", "keep", cwd=repo)
    assert kept.returncode == 0 and f"second  (it may be the work of {inner})" in kept.stderr
    assert not (repo / "early").exists() and not (repo / "late").exists()
    assert (repo / "both").read_text() == "1\n2\n" and (repo / "second").exists() and head(repo) == "inner"

    store.undo(outer, "both")
    assert not (repo / "both").exists() and (repo / "second").exists()
    store.undo(outer, shared="undo")
    assert not (repo / "second").exists() and head(repo) != "inner"
    with pytest.raises(fumehood.PolicyError):
        store.undo(outer, shared=True)


def test_diff_sets_apart_what_may_be_another_runs(repo, nested, store):
    outer, inner = nested
    found = store.diff(outer)
    files = {row["path"]: row["shared_with"] for row in found["changes"] if not row["git"]}
    assert files == {"early": [], "late": [], "both": [inner], "second": [inner]}
    for text in (found["summary"], found["patch"].decode()):
        own, _, shared = text.partition(f"changed while {inner}")
        assert "late" in own and "second" not in own and "refs/" not in own and "second" in shared
    assert "2 added, 3 that another run may have changed" in found["summary"]
    subprocess.run(["git", "apply", "--check", "-R"], input=found["patch"], cwd=repo, check=True)


def test_the_shorter_run_is_told_at_its_start_and_does_not_undo_the_longer_ones_work(workspace, store):
    with fumehood.Sandbox(CHECKPOINT, workspace) as first:
        with fumehood.Sandbox(CHECKPOINT, workspace) as second:
            assert f"is writing here: {first.id}" in str(second.run("true").warnings)
            assert "writing here" not in str(first.run("touch firsts").warnings)
        assert store.diff(first.id)["changes"][0]["shared_with"] == [second.id]
        with pytest.raises(ConflictError, match=first.id):
            store.undo(second.id)
    assert (workspace / "firsts").exists()


@pytest.mark.parametrize("mode", ["workspace-write", "staged"])
def test_an_apply_or_a_run_with_no_checkpoint_counts_too(workspace, store, mode):
    with fumehood.Sandbox(CHECKPOINT, workspace) as box:
        policy = fumehood.Policy.from_dict({"filesystem": {"mode": mode}})
        other = fumehood.run(["touch", "theirs"], policy, workspace)
        if mode == "staged":
            store.apply(other.sandbox_id)
    with pytest.raises(ConflictError, match="theirs changed while"):
        store.undo(box.id)
    assert (workspace / "theirs").exists()


def test_a_run_that_only_looked_or_wrote_elsewhere_or_was_undone_is_no_obstacle(repo, run, store):
    shell(repo, "mkdir one two; touch one/a two/a")
    with fumehood.Sandbox(CHECKPOINT, repo / "one") as box:
        with fumehood.Sandbox(CHECKPOINT, repo / "two") as beside:
            beside.run("touch theirs")
            box.run("touch ours")
        run(repo, "touch README.md; git status")
        store.undo(run(repo / "one", "touch brief"), shared="undo")
    store.undo(box.id)
    assert not (repo / "one/ours").exists() and (repo / "two/theirs").exists()
