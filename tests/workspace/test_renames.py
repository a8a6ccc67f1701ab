"""Folders can be renamed in a staged run, and what is large and ignored is not copied for that."""

import os
import shutil

import pytest
from stages import sh, tree

from fumehood import FumehoodError
from fumehood.api import staged
from fumehood.evidence.state import has_stage
from fumehood.workspace.staging import layers
from fumehood.workspace.staging import stage as stages

PROJECT = """mkdir -p pkg/a/deep pkg/a/node_modules/x node_modules/y untracked/in
for d in pkg/a pkg/a/deep pkg/a/node_modules/x node_modules/y untracked/in; do echo $d >$d/f; done
echo node_modules/ >.gitignore; git add .gitignore pkg; git commit -qm Project; git repack -dq"""
RENAMES = [
    "git mv pkg/a pkg/c",
    "git mv pkg lib; git commit -qm Moved",
    "python3 -c \"import os; os.rename('pkg/a', 'top'); os.rename('untracked', 'top/deep/u')\"",
    "python3 -c \"from os import rename as r; r('pkg', 't'); r('untracked', 'pkg'); r('t', 'untracked')\"",
    "node -e \"fs.renameSync('pkg/a/deep', 'node_modules/deep'); fs.renameSync('pkg', 'src')\"",
]


def files(top):
    return {path: found for path, found in tree(top).items() if ".git" not in path.parts}


@pytest.mark.parametrize("rename", RENAMES)
def test_a_folder_is_renamed_as_it_is_outside(rename, run, state, repo, tmp_path, need, all_is_large):
    need(rename.split()[0])
    sh(PROJECT, repo)
    sh(rename, outside := shutil.copytree(repo, tmp_path / "plain"))
    before, id = files(repo), run(rename, repo)
    assert files(repo) == before
    staged.apply(state, id)
    assert files(repo) == files(outside)
    look = "git status --short; git log --format=%T; git fsck --strict"
    assert sh(look, repo) == sh(look, outside)


def test_a_folder_is_renamed_with_no_git(run, state, workspace, all_is_large):
    sh("mkdir -p a/b node_modules/x; echo >a/b/f", workspace)
    staged.apply(state, run("python3 -c \"import os; os.rename('a', 'c')\""))
    assert sh("find . -type f", workspace) == "./c/b/f\n"


def test_a_small_ignored_folder_is_renamed_too(run, state, repo):
    sh(PROJECT, repo)
    staged.apply(state, run("python3 -c \"import os; os.rename('node_modules', 'old')\"", repo))
    assert (repo / "old/y/f").exists() and not (repo / "node_modules").exists()


def test_what_is_large_and_ignored_is_seen_and_changed_but_not_copied(
    run, state, repo, fumehood_home, all_is_large
):
    sh(f"{PROJECT}; echo 1 >node_modules/g; echo 1 >node_modules/h", repo)
    id = run("cat node_modules/y/f; git log -1 --format=%s; echo 2 >node_modules/g; rm node_modules/h", repo)
    assert run.result.stdout == "node_modules/y\nProject\n"
    stored = fumehood_home / "staged" / id / "files"
    assert (stored / "pkg/a/f").exists()
    assert not (stored / "node_modules/y").exists() and not (stored / ".git/objects/pack").exists()
    sh("touch node_modules/g", repo)
    assert staged.apply(state, id)["applied"] == ["node_modules/g", "node_modules/h"]


def test_a_vast_untracked_folder_is_not_copied_and_the_run_says_so(run, repo, monkeypatch, all_is_large):
    monkeypatch.setattr(layers, "VAST", (1, 1 << 30))
    sh(PROJECT, repo)
    run("cat untracked/in/f; git mv pkg lib", repo)
    assert [note.split()[0] for note in run.result.warnings if "too large" in note] == ["'untracked'"]


def test_an_unreadable_file_stays_where_it_is(run, state, workspace):
    sh("mkdir -p a/b; echo secret >a/shut; chmod 0 a/shut; echo >a/b/f", workspace)
    id = run("test -e a/shut; ! cat a/shut; python3 -c \"import os; os.rename('a/b', 'c')\"")
    assert staged.apply(state, id)["applied"] == ["a/b", "a/b/f", "c", "c/f"]


@pytest.mark.parametrize("staging", ["overlay", "copy"])
@pytest.mark.parametrize("setting", ["index.version 2", "index.version 4"])
def test_git_takes_no_copy_for_a_change_and_looking_stages_nothing(staging, setting, run, state, repo):
    sh(f"git config {setting}; rm .git/index; git reset -q; {PROJECT}", repo)
    sh("touch -d yesterday pkg/a/f; git status; : >.git/index.lock", repo)
    id = run("git diff-index --quiet HEAD; touch pkg/a/f; git status", repo, staging)
    assert not has_stage(state, id)


def test_copies_that_a_power_cut_may_have_emptied_are_not_applied(stage, state, workspace, monkeypatch):
    cut, flushed = stage("echo kept >f", ": >f"), stage("", "echo >g")
    stages.record_changes(state, flushed)
    monkeypatch.setattr(stages, "boot_id", lambda: "another")
    with pytest.raises(FumehoodError, match="machine stopped"):
        staged.apply(state, cut)
    assert staged.apply(state, flushed)["applied"] == ["g"]
    assert (workspace / "f").read_text() == "kept\n"


def test_a_stage_is_on_disk_before_its_list_is(stage, state, monkeypatch):
    id, flushed, fsync = stage("", "mkdir d; echo >d/f"), [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (flushed.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
    )
    assert stages.record_changes(state, id) == 2
    before = flushed[: flushed.index(f"{stage.files.parent}/changes.part")]
    assert {f"{stage.files}{name}" for name in ("", "/d", "/d/f")} | {f"{state}/staged"} <= set(before)
