"""What waits for `apply`: nothing that a run made escapes it, and nothing is lost in it."""

import os
from contextlib import closing

import pytest
from repositories import approve, commit, files, git, put, shell, succeeds, waiting

from fumehood import FumehoodError, Sandbox, Store
from fumehood.ipc.plan import GitAccess, Project
from fumehood.workspace.applying import apply as applying
from fumehood.workspace.git import branches
from fumehood.workspace.project.trust import VersionTrust

PLANT = "echo planted > .envrc; git add .envrc; git commit -qm Plant"


def test_a_version_that_a_staged_run_committed_needs_review(repo):
    staged = succeeds(f"git switch -qc side; {PLANT}; git switch -q main", repo, files(mode="staged"))
    assert approve(staged.sandbox_id) == 0
    assert waiting(succeeds("git switch side", repo).sandbox_id) == {".envrc"}
    assert not (repo / ".envrc").exists()


def test_it_needs_review_even_if_the_apply_was_cut_short(repo, monkeypatch):
    def apply_and_die(*arguments, apply=applying.apply):
        apply(*arguments)
        raise SystemExit

    staged = succeeds(f"git switch -qc side; {PLANT}; git switch -q main", repo, files(mode="staged"))
    monkeypatch.setattr(applying, "apply", apply_and_die)
    with pytest.raises(SystemExit):
        approve(staged.sandbox_id)
    assert waiting(succeeds("git switch side", repo).sandbox_id) == {".envrc"}


@pytest.mark.parametrize("is_listed", [True, False])
def test_no_commit_is_trusted_in_a_repository_whose_branches_could_not_be_listed(
    repo, fumehood_home, monkeypatch, is_listed
):
    shell(repo, f"git switch -qc side; {PLANT}; git switch -q main")
    monkeypatch.setattr(branches, "MAX_REFS", 100 if is_listed else 0)
    folder = str(repo / ".git")
    before = {folder: branches.Branches(tips=git(repo, "rev-parse", "main", "side").split())}
    with closing(
        VersionTrust(str(fumehood_home), GitAccess(readable=(folder.encode(),)), Project(), before)
    ) as trust:
        trust.note_commits([folder], 0)
    monkeypatch.setattr(branches, "MAX_REFS", 100)
    result = succeeds("git switch side", repo)
    assert (repo / ".envrc").exists() == is_listed, result.warnings


def test_a_killed_runs_damaged_record_is_reported(repo, fumehood_home):
    succeeds("true", repo)
    put(fumehood_home, {"running/killed/sb_0123456789abcdef/record": "\x00\x00"})
    assert "sb_0123456789abcdef was cut short and its record is damaged" in succeeds("true", repo).warnings[0]
    assert succeeds("true", repo).warnings == []


def test_a_version_committed_in_a_repository_that_the_run_made_needs_review(repo):
    succeeds(f"git clone -q . sub; cd sub; git switch -qc side; {PLANT}; git switch -q main", repo)
    assert waiting(succeeds("git -C sub switch side", repo).sandbox_id) == {"sub/.envrc"}


def test_a_version_that_a_run_only_tagged_needs_review(repo):
    succeeds(f"git switch -q --detach; {PLANT}; git tag v; git switch -q main", repo)
    git(repo, "branch", "side", "v")
    assert waiting(succeeds("git switch side", repo).sandbox_id) == {".envrc"}


def test_a_file_that_both_sides_changed_conflicts(repo):
    put(repo, {".husky/pre-commit": "old\n"})
    with Sandbox(workspace=repo) as box:
        box.run("echo inside >> .husky/pre-commit")
        put(repo, {".husky/pre-commit": "the host's\n"})
    with pytest.raises(FumehoodError, match="pre-commit"):
        approve(box.id)
    assert (repo / ".husky/pre-commit").read_text() == "the host's\n"


def test_a_key_that_both_sides_set_keeps_both(repo):
    with Sandbox(workspace=repo) as box:
        box.run("git config core.editor inside")
        git(repo, "config", "core.editor", "outside")
        box.run("true")
    assert git(repo, "config", "core.editor") == "outside"
    assert "inside" in Store().diff(box.id)["summary"]


def test_a_name_that_is_not_utf_8_is_held_and_reported(repo):
    result = succeeds("d=$(printf 'caf\\351'); mkdir $d; echo x > $d/.envrc; echo y > .envrc", repo)
    assert len(waiting(result.sandbox_id)) == 2
    assert "caf" in " ".join(result.warnings)
    assert os.listdir(os.fsencode(repo) + b"/caf\xe9") == []


def test_a_large_read_only_file_is_held_whole(repo):
    result = succeeds("mkdir .vscode; truncate -s 70M .vscode/db; chmod 444 .vscode/db", repo)
    assert not (repo / ".vscode/db").exists()
    approve(result.sandbox_id)
    assert (repo / ".vscode/db").stat().st_size == 70 << 20


def test_the_next_run_says_that_changes_still_wait(repo):
    first = succeeds("echo x > .envrc", repo).sandbox_id
    assert first in " ".join(succeeds("true", repo).warnings)
    approve(first)
    assert succeeds("true", repo).warnings == []


def test_a_paused_rebase_loses_only_its_commands(repo):
    for name in "abc":
        commit(repo, {name: name}, name)
    succeeds("GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi -x 'touch ran' @~3", repo)
    shell(repo, "git rebase --continue")
    assert git(repo, "log", "-3", "--format=%s").split() == ["c", "b", "a"]
    assert not (repo / "ran").exists()


def test_a_copy_of_the_workspace_has_a_config_of_its_own(repo):
    git(repo, "remote", "add", "origin", "https://example.test/a")
    script = "cp -r . /tmp/copy; (cd /tmp/copy; git config user.name Other; git remote rm origin); git remote"
    result = succeeds(script, repo)
    assert (result.stdout, waiting(result.sandbox_id)) == ("origin\n", set())
    assert git(repo, "config", "user.name") != "Other"


def test_switch_follows_a_submodule_with_submodule_recurse(repo):
    shell(repo, "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib")
    shell(repo, "git commit -qm Add; git config submodule.recurse true; git switch -qc side")
    commit(repo / "lib", {"new": "new\n"})
    shell(repo, "git commit -qam Bump")
    result = succeeds("git switch -q main && git status --short", repo)
    assert (result.stdout, waiting(result.sandbox_id), (repo / "lib/new").exists()) == ("", set(), False)
    assert git(repo, "status", "--short") == ""
