import subprocess

import pytest


def git(folder, *args):
    command = ["git", "-c", "protocol.file.allow=always", "-c", "init.defaultBranch=main", *map(str, args)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def _hooks_folder(repo):
    (repo / ".git/hooks").mkdir(exist_ok=True)


def test_hooks_and_config_are_copied_unless_granted(plan, repo, touch):
    touch(repo, ".git/hooks/pre-commit")
    planned = plan(repo)
    assert planned.of_kind("shadow") == {repo / ".git" / name for name in ("hooks", "config", "info")}
    assert planned.of_kind("pin") == {repo / ".git"}
    assert planned.plan.git_dirs == (str(repo / ".git"),)
    assert plan(repo, write=[".git/hooks"]).of_kind("shadow") == {repo / ".git/config", repo / ".git/info"}


def test_a_linked_worktree_gets_its_git_folder(plan, repo, tmp_path):
    tree = tmp_path / "tree"
    git(repo, "worktree", "add", tree)
    planned = plan(tree)
    assert (planned.access(repo / ".git/objects"), planned.access(repo / "README.md")) == ("write", None)
    assert repo / ".git/config" in planned.of_kind("shadow")
    assert tree / ".git" in planned.of_kind("shadow")
    assert planned.access(repo / ".git/worktrees/tree/commondir") == "read"
    assert plan(tree, mode="read-only").access(repo / ".git/objects") == "read"


@pytest.mark.parametrize("way", ["pointer", "worktree", "symlink", "commondir"])
def test_a_planted_pointer_earns_no_grant(plan, repo, workspace, tmp_path, way):
    git(repo, "worktree", "add", tmp_path / "tree")
    if way == "symlink":
        (workspace / ".git").symlink_to(repo / ".git")
    elif way == "commondir":
        git(workspace, "init")
        (workspace / ".git/commondir").write_text(f"{repo}/.git\n")
    else:
        (workspace / ".git").write_text(f"gitdir: {repo}/.git{'/worktrees/tree' * (way == 'worktree')}\n")
    planned = plan()
    assert planned.access(repo / ".git/objects") is None
    assert "git will not work" in planned.plan.notes[0]


def test_a_submodule_works_alone_and_is_protected_in_its_parent(plan, repo, workspace):
    git(workspace, "init")
    git(workspace, "submodule", "add", repo, "libs/one")
    folder = workspace / ".git/modules/libs/one"
    alone = plan(workspace / "libs/one")
    assert (alone.access(folder), alone.access(workspace / ".git")) == ("write", None)
    assert folder / "config" in alone.of_kind("shadow") & plan().of_kind("shadow")
    assert workspace / "libs/one/.git" in plan().of_kind("shadow")


def test_a_subfolder_gets_the_git_folder_and_the_tracked_files(plan, repo):
    (repo / "sub").mkdir()
    planned = plan(repo / "sub")
    assert (planned.access(repo / ".git"), planned.of_kind("tracked")) == ("write", {repo})
    assert "the state folder is in it" in plan(repo / "sub", state=repo / "state").plan.notes[0]


def test_a_repository_at_the_home_folder_is_not_granted(plan, home):
    git(home, "init")
    (home / "project").mkdir()
    assert plan(home / "project").access(home / ".git") is None


def test_the_identity_gets_in_and_no_credential(plan, home, tmp_path):
    assert b"Sandbox" in plan().files["/etc/gitconfig"]
    name = 'Zoë "Z" \\ #1'
    git(home, "config", "--global", "user.name", name)
    git(home, "config", "--global", "http.extraHeader", "fake-token")
    (tmp_path / "inside").write_bytes(content := plan().files["/etc/gitconfig"])
    assert git(home, "config", "--file", tmp_path / "inside", "user.name") == name + "\n"
    assert b"fake-token" not in content
