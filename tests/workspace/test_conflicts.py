"""Only a real conflict stops an apply, and the repository is sound afterwards."""

import shutil

import pytest
from stages import sh, tree

from fumehood import ConflictError, FumehoodError, Policy, Sandbox
from fumehood.api import staged
from fumehood.workspace.applying import apply, finishing

pytestmark = pytest.mark.unprivileged_only  # too slow to run twice

PROJECT = """for f in a b c; do echo $f >$f; done; git add .; git commit -qm Files; git repack -dq
git branch other; git branch old/one; git tag -am v1 v1
git clone -q --bare . ../origin; git remote add origin $PWD/../origin; git fetch -q
git -C ../origin -c user.name=U -c user.email=u@example.test commit-tree -p main -m Up main^{tree} >../up
git -C ../origin update-ref refs/heads/main $(cat ../up)"""
RUN = {
    "edit": "echo run >a; git status",
    "add": "echo run >a; git add a",
    "commit": "echo run >a; git commit -qm Run a",
    "gc": "echo run >a; git commit -qm Run a; git branch -D old/one; git branch old; git gc -q --prune=now",
}
HOST = {
    "status": "touch a b; git status",
    "add": "echo host >b; git add b",
    "gc": "git gc -q --prune=now",
    "pack-refs": "git pack-refs --all",
    "fetch": "git fetch -q",
    "branch": "git switch -q other; echo host >b; git commit -qam Host; git switch -q main; git gc -q",
    "worktree": "git worktree add ../tree other; cd ../tree; echo >c; git commit -am W; echo >b; git add b",
}
# All that must not depend on which side went first. Commits are named by tree and subject, having times.
LOOK = """git fsck --strict --no-dangling 2>&1; git status --short; git ls-files -s; git symbolic-ref HEAD
git for-each-ref --format='%(refname) %(tree) %(subject)'; git log -g --all --format='%gs %T' | sort
find .git -name '*.lock' -o -name '.fumehood*'; cat a b c; ! test -d ../tree || git -C ../tree status -s"""


def prepared(repo, folder):
    folder.mkdir()
    sh(PROJECT, top := shutil.copytree(repo, folder / "repo"))
    return top


@pytest.mark.parametrize("host", HOST)
@pytest.mark.parametrize("inside", RUN)
def test_the_hosts_git_work_and_the_runs_are_both_kept(inside, host, stage, state, repo, tmp_path):
    plain, top = prepared(repo, tmp_path / "plain"), prepared(repo, tmp_path / "staged")
    sh(f"({HOST[host]}); {RUN[inside]}", plain)
    id = stage("", RUN[inside], top=top)
    sh(HOST[host], top)
    assert staged.diff(state, id)["conflicts"] == []
    staged.apply(state, id)
    assert sh(LOOK, top) == sh(LOOK, plain)


@pytest.mark.parametrize("large", [False, True])
def test_a_real_run_and_the_host_both_commit_and_collect(large, run, state, repo, tmp_path, request):
    large and request.getfixturevalue("all_is_large")
    plain, top = prepared(repo, tmp_path / "plain"), prepared(repo, tmp_path / "staged")
    meanwhile = f"{HOST['branch']}; {HOST['fetch']}"
    sh(f"{meanwhile}; {RUN['gc']}", plain)
    id = run(RUN["gc"], top)
    sh(meanwhile, top)
    staged.apply(state, id)
    assert sh(LOOK, top) == sh(LOOK, plain)


@pytest.mark.parametrize(
    "setup",
    [
        "git init -q --object-format=sha256",
        "git init -q; git config index.version 4",
        "git init -q; git config core.splitIndex true",
    ],
)
def test_both_sides_entries_are_kept_in_every_kind_of_index(setup, stage, state, workspace):
    before = f"{setup}; mkdir d; for f in a b c d/e; do echo >$f; done; git add ."
    id = stage(before, "echo run >a; git add a; git rm -qf c; echo >n; git add -N n")
    sh("echo host >b; git add b; git update-index --skip-worktree d/e", workspace)
    staged.apply(state, id)
    look = "git fsck --no-dangling; git ls-files -t; git show :a :b; git diff --name-status"
    assert sh(look, workspace).split() == ["H", "a", "H", "b", "S", "d/e", "H", "n", "run", "host", "A", "n"]


@pytest.mark.parametrize(
    ("inside", "host", "path"),
    [
        (RUN["commit"], "echo host >b; git commit -qam Host", "refs/heads/main"),
        (RUN["gc"], "echo host >b; git commit -qam Host; git gc -q", "refs/heads/main"),
        ("echo 1 >a; git add a; echo a >a", "echo 2 >a; git add a", "index"),
        ("echo >n; git add n; rm n", "mkdir n; echo >n/f; git add n", "index"),
        ("git branch -D other", "git commit -qm x --allow-empty; git branch -f other", "refs/heads/other"),
        ("git branch new", "git branch new/one; git pack-refs --all", "refs/heads/new"),
        ("git branch -D other", "git switch -q other", "refs/heads/other"),
        ("git switch -q other", "git branch -D other", "HEAD"),
        (RUN["commit"], "git switch -q other; git worktree add -q ../tree main", "refs/heads/main"),
    ],
)
def test_a_real_conflict_in_git_applies_nothing(inside, host, path, stage, state, repo):
    id = stage(PROJECT, inside, top=repo)
    sh(host, repo)
    before = tree(repo)
    assert f".git/{path}" in staged.diff(state, id)["conflicts"]
    with pytest.raises(ConflictError):
        staged.apply(state, id)
    assert tree(repo) == before


@pytest.mark.parametrize(
    "host",
    [
        "touch a gone d",
        "cp a t; mv t a; cat gone >t; mv t gone; ln -sf a link",
        "echo new >a; rm gone; mkdir n; echo >n/f",
        "mkdir n; echo >n/own",
        "echo host >__pycache__/a.pyc; mkdir d/__pycache__; echo >d/__pycache__/f.pyc",
    ],
)
def test_the_same_bytes_or_a_cache_on_the_host_is_no_conflict(host, stage, state, workspace):
    before = "mkdir d __pycache__; echo old | tee a gone d/f; ln -s a link"
    id = stage(
        before, "echo new >a; rm -r gone d; ln -sf n link; mkdir n; echo >n/f; echo >__pycache__/a.pyc"
    )
    sh(host, workspace)
    staged.apply(state, id)
    assert sh("cat a link/f; ls", workspace).split() == ["new", "__pycache__", "a", "link", "n"]


@pytest.mark.parametrize("host", ["cp -p a t; echo own >a; touch -r t a", "rm moved"])
def test_an_edit_that_hides_its_time_or_a_removal_of_what_was_moved_conflicts(host, stage, state, workspace):
    id = stage("echo old | tee a moved", "echo new >a; mv moved there")
    sh(host, workspace)
    with pytest.raises(ConflictError):
        staged.apply(state, id)


def test_a_touch_during_the_run_is_no_conflict(stage, state, workspace):
    id = stage("echo old | tee a b", "")
    sh("touch a; echo host >b", workspace)
    sh("echo new >a; echo old >b", stage.files)
    assert staged.apply(state, id)["applied"] == ["a"]
    assert sh("cat a b", workspace) == "new\nhost\n"


def test_pruning_inside_spares_other_worktrees(run, state, repo, tmp_path):
    sh(f"{PROJECT}; git worktree add -q --detach ../tree; cd ../tree; echo w >c; git commit -qam W", repo)
    sh("echo staged >b; git add b", tmp_path / "tree")
    id = run("rm -rf .git/worktrees; git reflog expire --expire=now --all; git gc -q --prune=now", repo)
    staged.apply(state, id)
    assert sh("git fsck --no-dangling; git show HEAD:c :b", tmp_path / "tree") == "w\nstaged\n"


@pytest.mark.parametrize("host", ["", "git branch revived $(cat ../lost)"])
def test_the_runs_pruning_holds_only_where_the_host_has_been_idle(host, stage, state, repo):
    id = stage("git commit-tree -m Lost HEAD^{tree} >../lost", "git gc -q --prune=now", top=repo)
    sh(host, repo)
    staged.apply(state, id)
    sh(f"git fsck; {'' if host else '!'} git cat-file -e $(cat ../lost) || exit 1", repo)


@pytest.mark.parametrize("large", [False, True])
def test_objects_that_the_host_pruned_come_back_or_conflict(large, run, state, repo, request):
    large and request.getfixturevalue("all_is_large")
    sh("git switch -qc side; echo s >s; git add s; git commit -qm Side; git switch -q main; git gc", repo)
    id = run("git update-ref refs/heads/main side", repo)
    sh("git branch -qD side; git reflog expire --expire=now --all; git gc -q --prune=now", repo)
    if large:
        with pytest.raises(ConflictError, match="objects"):
            staged.apply(state, id)
    else:
        staged.apply(state, id)
    assert ("Side" in sh("git fsck --strict; git log --format=%s", repo)) != large


def test_a_submodule_is_merged_too(stage, state, repo):
    add = (
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule add -q ../lib; git commit -qm Lib"
    )
    commit = "git -c user.name=U -c user.email=u@example.test commit -qm"
    id = stage(add, f"cd lib; echo >n; git add n; {commit} Run", top=repo)
    sh("git status; cd lib; echo >h; git add h; git gc -q", repo)
    staged.apply(state, id)
    assert sh("git fsck --no-dangling; git log -1 --format=%s; git status -s", repo / "lib") == "Run\nA  h\n"


def test_a_packed_ref_cannot_name_a_path(stage, state, repo):
    id = stage("", 'echo "$(git rev-parse HEAD) refs/../hooks/x" >.git/packed-refs', top=repo)
    sh("git branch more; git pack-refs --all", repo)
    with pytest.raises(ConflictError):
        staged.apply(state, id)
    assert not (repo / ".git/hooks/x").exists()


def test_history_is_applied_whole_or_not_at_all(stage, state, repo):
    id = stage(PROJECT, RUN["commit"], top=repo)
    with pytest.raises(FumehoodError, match="only be applied together"):
        staged.apply(state, id, paths=[repo / ".git/refs"])
    staged.apply(state, id, paths=[repo / "a"])
    sh("git status; git add a", repo)
    staged.apply(state, id, paths=[repo / ".git"])
    assert sh("git fsck --no-dangling; git status -s; git log -1 --format=%s", repo) == "Run\n"


def test_apply_waits_for_the_hosts_git_and_leaves_its_lock_alone(stage, state, repo, monkeypatch):
    id = stage(PROJECT, RUN["add"], top=repo)
    (lock := repo / ".git/index.lock").touch()
    before = tree(repo)
    with monkeypatch.context() as patched, pytest.raises(ConflictError, match="git is at work"):
        quick = f"import {finishing.__name__} as f; f.LOCK_WAIT_S = 0; finish("
        patched.setattr(apply, "FINISHER", apply.FINISHER.replace("finish(", quick))
        staged.apply(state, id)
    assert tree(repo) == before
    lock.unlink()
    staged.apply(state, id)
    assert sh("git show :a", repo) == "run\n"


def test_an_index_that_the_host_rewrites_during_the_apply_is_merged_again(stage, state, repo, monkeypatch):
    id, prepare, scripts = stage(PROJECT, RUN["add"], top=repo), apply._prepare, [HOST["add"]]
    monkeypatch.setattr(apply, "_prepare", lambda *a: (prepare(*a), scripts and sh(scripts.pop(), repo)))
    staged.apply(state, id)
    assert sh("git show :a :b", repo) == "run\nhost\n"


@pytest.mark.parametrize("large", [False, True])
def test_git_works_inside_while_the_hosts_git_is_at_work(large, state, repo, request):
    large and request.getfixturevalue("all_is_large")
    sh(f"{PROJECT}; for n in $(seq 300); do echo $n | git hash-object -w --stdin; done", repo)
    with Sandbox(Policy.from_dict({"filesystem": {"mode": "staged"}}), repo) as box:
        for script in (
            "touch .git/index.lock; git rev-parse v1^0 >.git/MERGE_HEAD",
            f"rm .git/*.lock .git/MERGE_HEAD; {HOST['branch']} --prune=now",
        ):
            sh(script, repo)
            result = box.run("set -e; date +%N >a; git commit -qm Run a; git fsck --no-dangling")
            assert result.exit_code == 0, result.stderr
    staged.apply(state, box.id)
    assert sh("git fsck --no-dangling; git status -s; git log -2 --format=%s", repo) == "Run\nRun\n"
