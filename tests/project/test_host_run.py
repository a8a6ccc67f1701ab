"""A run leaves nothing that the host's git, shell, editor or agent would run, until it is approved."""

import os
import signal
import subprocess
import sys

import pytest
from repositories import approve, commit, files, git, put, shell, succeeds, waiting

from fumehood import DeniedError, Sandbox, Store
from fumehood.api import client
from fumehood.workspace.sensitive import host_run

HOOK = "#!/bin/sh\necho original\n"
PATHS = [
    *(".git/hooks/post-commit", "app/.git/hooks/post-commit", ".husky/pre-commit", ".mcp.json", ".envrc"),
    *(".vscode/tasks.json", ".claude/settings.json", "a/b/c/.claude/hooks/check.sh", "web/.envrc"),
    *("team.code-workspace", ".pre-commit-config.yaml", "node_modules/x/.git/hooks/pre-push"),
    ".git/info/attributes",
]


@pytest.fixture
def project(repo):
    for name in ("app", "node_modules/x"):
        git(repo, "init", "-q", name)
    return repo


def test_every_listed_file_has_a_reason():
    for paths, why in host_run.FILES.items():
        assert {host_run.reason(f"/a/{path}".replace("*", "x").rstrip("/")) for path in paths.split()} == {
            why
        }
    assert host_run.reason("/src/main.py") == host_run.reason("/.claude/notes.md") == ""


@pytest.mark.parametrize("exists", [True, False])
def test_a_change_works_inside_and_waits_for_apply(project, exists):
    if exists:
        put(project, dict.fromkeys(PATHS, HOOK), 0o755)
    script = 'for f; do mkdir -p "$(dirname "./$f")"; echo "# planted" >> "$f"; tail -1 "$f"; done'
    with Sandbox(workspace=project) as box:
        assert box.run(["sh", "-ec", script, "", *PATHS]).stdout == "# planted\n" * len(PATHS)
        assert not exists or {(project / path).read_text() for path in PATHS} == {HOOK}
    assert [(project / path).exists() and (project / path).read_text() for path in PATHS] == [
        exists and HOOK
    ] * len(PATHS)
    assert waiting(box.id) == set(PATHS)
    assert f"fumehood apply {box.id}" in box.events()[-1]["warnings"][0]
    with pytest.raises(DeniedError):
        Store().apply(box.id, on_ask=lambda request: False)
    assert approve(box.id) == 1
    assert {(project / path).read_text() for path in PATHS} == {HOOK * exists + "# planted\n"}


def test_the_command_line_says_so_and_diff_shows_it(fh, cli, workspace):
    assert "wait for your review: .envrc" in fh("--", "sh", "-c", "echo planted > .envrc; touch other").stderr
    assert os.listdir(workspace) == ["other"]
    assert "+planted" in cli("diff", "last").stdout
    assert cli("discard", "last").returncode == 0


@pytest.mark.parametrize(
    "change",
    [
        *("rm .husky/pre-commit", "sed -i s/o/x/ .husky/pre-commit", "chmod -x .husky/pre-commit"),
        *("ln -sf ../README.md .husky/pre-commit", "mkdir .husky/_; echo x > .husky/_/h"),
    ],
)
def test_any_kind_of_change_in_a_folder_is_kept(repo, change):
    put(repo, {".husky/pre-commit": HOOK}, 0o755)
    listing = "find .husky -type l -printf '%p %l\\n' -o -type f -printf '%p %m ' -exec cksum {} ';' | sort"
    before = shell(repo, listing)
    result = succeeds(f"{change} && {listing}", repo)
    assert shell(repo, listing) == before
    approve(result.sandbox_id)
    assert shell(repo, listing) == result.stdout != before


def test_a_new_hook_is_found_among_many_folders(repo):
    for number in range(400):
        (repo / f"d{number}/e").mkdir(parents=True)
    for number in (399, 7, 200):  # the search is fresh, then stored, then watched
        hook = f"d{number}/e/x/.git/hooks/post-commit"
        result = succeeds(f"git init -q d{number}/e/x && echo planted > {hook}", repo)
        assert (waiting(result.sandbox_id), (repo / hook).exists()) == ({hook}, False)


RUNS_CANARY = "printf '#!/bin/sh\\ntouch %s\\n' \"$PWD/ran\""


@pytest.mark.parametrize(
    ("plant", "trigger"),
    [
        ("git config core.fsmonitor $PWD/x", "git status"),
        ("git config core.hooksPath $PWD/d; mkdir d; cp x d/post-commit", "git commit -q --allow-empty -m x"),
        ("git config alias.st '!./x'", "git st"),
        ("git init -q n; git -C n config core.fsmonitor $PWD/x", "git -C n status"),
        (
            "git init -q n; printf '[core]fsmonitor=%s' $PWD/x >> n/.git/config; chmod 0 n/.git/config",
            "git -C n status",
        ),
        (
            "git init -q n; git -C n config core.fsmonitor $PWD/x; chmod 500 n/.git; chmod 100 n",
            "git -C n status",
        ),
        (
            "git init -q n; mv n/.git g; echo gitdir: ../g > n/.git; git -C n config core.fsmonitor $PWD/x",
            "git -C n status",
        ),
        (
            "git init -q n; rm -r n/.git/hooks; mkdir h; cp x h/post-commit; ln -s ../../h n/.git/hooks",
            "git -C n commit -q --allow-empty -m x",
        ),
        (
            "git init -q --bare b; git -C b config core.pager $PWD/x; git -C b config alias.l '!../x'",
            "git -C b l",
        ),
        (
            "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PWD/x",
            "git status",
        ),
        (
            (
                "mkdir c; cp -rL .git/* c; git config -f c/config core.fsmonitor $PWD/x; "
                "echo ../c > .git/commondir"
            ),
            "git status",
        ),
        (
            (
                "git commit -qm 2 --allow-empty; GIT_SEQUENCE_EDITOR=\"printf 'break\\nexec ./x\\n"
                "' >\" git rebase -i @~"
            ),
            "git rebase --continue",
        ),
    ],
)
def test_the_hosts_git_runs_nothing_until_it_is_approved(repo, plant, trigger):
    result = succeeds(f"{RUNS_CANARY} > x; chmod +x x; set -e; {plant}", repo)
    shell(repo, "chmod -R u+rwX .")
    subprocess.run(trigger, shell=True, cwd=repo, capture_output=True)
    assert not (repo / "ran").exists()
    if "rebase" not in trigger:  # which has gone on without it
        approve(result.sandbox_id)
        subprocess.run(trigger, shell=True, cwd=repo, capture_output=True)
        assert (repo / "ran").exists()


def test_a_new_repository_keeps_working_and_needs_no_review(workspace):
    result = succeeds(
        "git init -q && git commit -q --allow-empty -m One && git config user.name Me", workspace
    )
    assert (result.warnings, git(workspace, "log", "--format=%s"), git(workspace, "config", "user.name")) == (
        [],
        "One",
        "Me",
    )


def test_what_settings_and_symlinks_lead_to_counts_too(repo):
    put(
        repo,
        {"tools/hooks/pre-commit": HOOK, "scripts/check": HOOK, "scripts/env": "", "shared.inc": ""},
        0o755,
    )
    (repo / "tools/hooks/pre-push").symlink_to("../../scripts/check")
    (repo / "tools/hooks/post-merge").symlink_to("../../scripts/later")
    (repo / ".envrc").symlink_to("scripts/env")
    git(repo, "config", "core.hooksPath", "tools/hooks")
    git(repo, "config", "include.path", "../shared.inc")
    paths = {"tools/hooks/pre-commit", "scripts/check", "scripts/later", "scripts/env", "shared.inc"}
    result = succeeds(f"for f in {' '.join(paths)} scripts/plain; do echo '# planted' >> $f; done", repo)
    assert waiting(result.sandbox_id) == paths
    assert shell(repo, "grep -rl planted .") == "./scripts/plain\n"


def test_pre_commit_installs_and_its_hook_runs_inside(repo):
    hook = "{id: mark, name: mark, entry: touch marked, language: system, always_run: true}"
    commit(repo, {".pre-commit-config.yaml": f"repos: [{{repo: local, hooks: [{hook}]}}]\n"})
    script = f"{sys.executable} -m pre_commit install && git commit -q --allow-empty -m x"
    result = succeeds(script, repo, files(read=[sys.prefix]))
    assert (repo / "marked").exists()
    assert not (repo / ".git/hooks/pre-commit").exists()
    assert waiting(result.sandbox_id) == {".git/hooks/pre-commit"}


def test_husky_initialises_and_its_hook_runs_inside(repo, tool):
    husky = os.path.realpath(tool("husky"))
    put(repo, {"package.json": "{}"})
    script = f"{husky} init && echo 'touch marked' > .husky/pre-commit && git commit -q --allow-empty -m x"
    result = succeeds(script, repo, files(read=[os.path.dirname(husky)]))
    assert ((repo / "marked").exists(), (repo / ".husky").exists()) == (True, False)
    (repo / "marked").unlink()
    approve(result.sandbox_id)
    git(repo, "commit", "-q", "--allow-empty", "-m", "Outside")
    assert (repo / "marked").exists()
    assert succeeds(husky, repo, files(read=[os.path.dirname(husky)])).warnings == []


def test_one_command_brings_back_a_file_that_the_user_made_meanwhile(workspace):
    with Sandbox(workspace=workspace) as box:
        put(workspace, {".vscode/tasks.json": "mine"})
    assert os.listdir(workspace) == []
    approve(box.id)
    assert (workspace / ".vscode/tasks.json").read_text() == "mine"


def test_what_is_applied_during_another_run_stays(workspace):
    first = succeeds("echo mine > .envrc", workspace)
    with Sandbox(workspace=workspace):
        approve(first.sandbox_id)
    assert (workspace / ".envrc").read_text() == "mine\n"


@pytest.mark.parametrize("name", [".envrc", ".husky/pre-commit"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_version_that_a_run_committed_needs_review_in_a_later_run(repo, name, overlaps):
    commit(repo, {name: HOOK})
    with Sandbox(workspace=repo) as first:
        script = f"git switch -qc theirs; echo planted > {name}; git commit -qam x; git switch -q main"
        assert first.run(["sh", "-ec", script]).exit_code == 0
        if not overlaps:
            first.close()
        result = succeeds(f"git switch -q theirs && cat {name}", repo)
    assert (result.stdout, (repo / name).read_text()) == ("planted\n", HOOK)
    assert waiting(result.sandbox_id) == {name}
    approve(result.sandbox_id)
    for branch in ("main", "theirs"):
        assert succeeds(["git", "switch", "-q", branch], repo).warnings == []
        assert git(repo, "status", "-s") == ""


def test_a_forged_object_does_not_make_a_version_the_users_own(repo):
    commit(repo, {".husky/pre-commit": HOOK})
    script = """set -e; file() { echo .git/objects/$(echo $1 | cut -c1-2)/$(echo $1 | cut -c3-); }
        old=$(git rev-parse HEAD:.husky); echo planted > .husky/pre-commit; git add .husky
        cp -f $(file $(git write-tree --prefix=.husky)) $(file $old)
            git cat-file blob HEAD:.husky/pre-commit"""
    result = succeeds(script, repo)
    assert (result.stdout, (repo / ".husky/pre-commit").read_text()) == ("planted\n", HOOK)


def test_a_second_sandbox_does_not_approve_what_the_first_has_just_made(workspace):
    with Sandbox(workspace=workspace) as first:
        first.run("echo planted > .envrc")
        succeeds("true", workspace)
    assert os.listdir(workspace) == []


def test_a_write_entry_lifts_the_guard_and_the_change_is_reported(repo):
    (warning,) = succeeds("touch .git/hooks/pre-commit", repo, files(write=[".git/hooks"])).warnings
    assert f"{repo}/.git/hooks/pre-commit" in warning
    assert (repo / ".git/hooks/pre-commit").exists()


def test_the_next_run_finishes_for_a_supervisor_that_was_killed(repo, eventually):
    put(repo, {".husky/pre-commit": HOOK})
    with Sandbox(workspace=repo) as box:
        box.run("echo planted > .envrc; echo planted >> .husky/pre-commit")
        os.kill(client.link().pid, signal.SIGKILL)
        eventually(lambda: not box.handle.link.alive())
    assert (repo / ".envrc").exists()
    result = succeeds("test ! -e .envrc", repo)
    assert f"{box.id} was cut short" in result.warnings[0]
    assert waiting(box.id) == {".envrc", ".husky/pre-commit"}


def test_in_a_staged_run_they_make_apply_ask(repo):
    result = succeeds("echo x > .envrc; git config alias.a b", repo, files(mode="staged"))
    assert approve(result.sandbox_id) == 1
    assert ((repo / ".envrc").read_text(), git(repo, "config", "alias.a")) == ("x\n", "b")
    assert approve(succeeds("echo x > plain", repo, files(mode="staged")).sandbox_id) == 0


def test_a_held_setting_still_applies_when_the_host_has_changed_another(repo):
    result = succeeds("git remote add up /elsewhere", repo)
    git(repo, "config", "pull.ff", "only")
    approve(result.sandbox_id)
    assert (git(repo, "remote"), git(repo, "config", "pull.ff")) == ("up", "only")


def test_a_held_setting_conflicts_with_the_hosts_change_of_the_same_key(repo):
    result = succeeds("git remote add up /elsewhere", repo)
    git(repo, "remote", "add", "up", "/mine")
    with pytest.raises(DeniedError, match="has changed"):
        approve(result.sandbox_id)
    assert git(repo, "remote", "get-url", "up") == "/mine"


def test_the_review_of_a_setting_does_not_show_the_configs_credentials(repo):
    git(repo, "remote", "add", "origin", "https://me:fake-secret@example.test/a.git")
    result = succeeds("git remote add up /elsewhere", repo)
    shown = Store().diff(result.sandbox_id)
    assert "/elsewhere" in shown["summary"]
    assert "fake-secret" not in repr(shown)
