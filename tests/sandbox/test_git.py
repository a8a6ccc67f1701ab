"""Git works inside, and a run cannot quietly change what the host's git will execute."""

import subprocess
import sys

import pytest

import fumehood
from fumehood import Policy, Sandbox

COMMIT = "echo new > new && git add . && git commit -qm Inside"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return folder


def git(folder, *args):
    return subprocess.check_output(["git", *map(str, args)], cwd=folder, text=True).strip()


def succeeds(command, folder, policy=None):
    result = fumehood.run(command, policy, folder)
    assert result.exit_code == 0, result.stderr
    return result


def test_everyday_git_works_and_raises_no_warning(repo):
    rest = (
        "git switch -qc topic && git mv new moved && git stash -q && git stash pop -q && git commit -qam Next"
    )
    result = succeeds(f"{COMMIT} && {rest} && git rebase -q main && git tag v1 && git gc -q", repo)
    assert (result.warnings, result.stderr) == ([], "")
    assert git(repo, "log", "--format=%s").split() == ["Next", "Inside", "Start"]
    assert git(repo, "status", "--porcelain") == ""


def test_commits_carry_the_callers_name_and_no_other_setting(workspace, home):
    (home / ".gitconfig").write_text(
        "[user]\nname = Zoë\nemail = z@example.test\n[http]\nextraHeader = fake-token\n"
    )
    assert "fake-token" not in succeeds(f"git init -q && {COMMIT} && git config -l", workspace).stdout
    assert git(workspace, "log", "--format=%an") == "Zoë"


def test_a_commit_works_in_a_linked_worktree(repo, tmp_path):
    git(repo, "worktree", "add", "-q", tmp_path / "linked")
    succeeds(f"{COMMIT} && ! test -e {repo}/README.md && ! rm -f .git", tmp_path / "linked")
    assert git(repo, "log", "-1", "--format=%s", "linked") == "Inside"


def test_a_commit_works_in_a_subfolder(repo):
    (repo / "sub").mkdir()
    succeeds(f"{COMMIT} && ! test -e ../README.md && ! touch ../.git/hooks/pre-commit", repo / "sub")
    assert git(repo, "ls-tree", "-r", "--name-only", "HEAD").split() == ["README.md", "sub/new"]


@pytest.mark.parametrize("pointer", ["echo gitdir: {}/.git > .git", "ln -s {}/.git .git"])
def test_a_git_pointer_left_by_a_run_earns_no_grant(workspace, repo, pointer):
    assert any(".git" in warning for warning in succeeds(pointer.format(repo), workspace).warnings)
    result = fumehood.run(f"cat {repo}/.git/HEAD; {COMMIT}", workspace=workspace)
    assert result.stdout == ""
    assert any("git will not work" in warning for warning in result.warnings)
    assert git(repo, "log", "--format=%s") == "Start"


def test_mounts_leave_no_litter_during_a_run_or_after_a_kill(repo):
    before = sorted(repo.rglob("*"))
    flags = ["--hide", ".env", "--hide", "keys/**", "--protect", "README.md"]
    script = "git --no-optional-locks status --porcelain -uall; echo ready; exec sleep 60"
    command = [sys.executable, "-P", "-m", "fumehood", "run", *flags, "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=repo, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as caller:
        try:
            assert caller.stdout.readline() == b"ready\n"
            assert sorted(repo.rglob("*")) == before
        finally:
            caller.kill()
    assert sorted(repo.rglob("*")) == before
    assert git(repo, "status", "--porcelain", "-uall") == ""


@pytest.mark.parametrize(
    "change",
    [
        *("git config a.b c", "echo >> .git/config", "touch .git/hooks/pre-commit", "rm -r .git/hooks"),
        *("mv .git other", "touch shared-hooks/pre-commit", "echo >> included"),
    ],
)
def test_existing_hooks_and_config_are_protected(repo, change):
    (repo / "shared-hooks").mkdir()
    (repo / "included").write_text("[core]\nhooksPath = shared-hooks\n")
    git(repo, "config", "include.path", "../included")

    def state():
        paths = [repo / ".git/config", repo / "included", *repo.glob(".git/hooks/*"), *repo.glob("shared*/*")]
        return {path: path.exists() and path.read_text() for path in paths}

    before = state()
    assert fumehood.run(change, workspace=repo).exit_code != 0
    assert state() == before
    subprocess.run(change, shell=True, cwd=repo, check=True)
    assert state() != before


def test_an_existing_hook_runs_inside(repo):
    (repo / ".git/hooks/pre-commit").write_text("#!/bin/sh\nwhoami > hooked\n")
    (repo / ".git/hooks/pre-commit").chmod(0o755)
    succeeds(COMMIT, repo)
    assert (repo / "hooked").read_text() == "sandbox\n"


def test_a_write_grant_lifts_the_protection_and_the_change_is_reported(repo):
    policy = Policy.from_dict({"filesystem": {"write": [".git/hooks"]}})
    (warning,) = succeeds("touch .git/hooks/pre-commit", repo, policy).warnings
    assert f"{repo}/.git/hooks/pre-commit" in warning


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("touch .git/config.worktree", ".git/config.worktree"),
        ("echo . > .git/commondir", ".git/commondir"),
        ("touch .git/info/attributes", ".git/info/attributes"),
    ],
)
def test_a_new_control_file_is_reported_once(repo, command, path):
    with Sandbox(workspace=repo) as box:
        assert any(f"{repo}/{path} " in warning for warning in box.run(command).warnings)
        assert box.run(["true"]).warnings == []


@pytest.mark.parametrize("path", ["a/b/.git/config", "a/b/.git/hooks/post-checkout"])
def test_a_nested_repository_is_reported_when_the_sandbox_ends(repo, path):
    command = "git init -q a/b && touch a/b/.git/hooks/post-checkout"
    assert any(f"{repo}/{path} " in warning for warning in succeeds(command, repo).warnings)
    succeeds("rm -rf a", repo)
    with Sandbox(workspace=repo) as box:
        box.run(command)
    assert any(f"{repo}/{path} " in warning for warning in box.events()[-1]["warnings"])


def test_the_command_line_shows_the_report(fh, workspace):
    assert f"{workspace}/.git/config" in fh("--", "git", "init", "-q").stderr.replace("\n", "")


def test_read_only_mode_reads_history_and_commits_nothing(repo):
    policy = Policy.from_dict({"filesystem": {"mode": "read-only"}})
    assert succeeds("git status -s && git log --format=%s", repo, policy).stdout == "Start\n"
    assert fumehood.run("git commit --allow-empty -m No", policy, repo).exit_code != 0
    assert git(repo, "log", "--format=%s") == "Start"


def test_a_flood_of_git_files_gives_a_bounded_warning(workspace):
    script = "git init -q . && cd .git/hooks && for i in $(seq 300); do : > h$i; done"
    assert len(fumehood.run(script, workspace=workspace).warnings) == 51
    (workspace / ".git").rename(workspace / "old")
    result = fumehood.run(
        "git init -q . && yes '# filler' | head -c 900000 >> .git/config", workspace=workspace
    )
    assert "too many git files" in result.warnings[-1]
