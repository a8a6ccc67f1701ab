import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.supervisor.planning import gitconfig
from fumehood.supervisor.planning.git import control_files


def git(folder, *args):
    command = ["git", "-c", "protocol.file.allow=always", "-c", "init.defaultBranch=main", *map(str, args)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def _hooks_folder(repo):
    (repo / ".git/hooks").mkdir(exist_ok=True)


def test_hooks_and_config_are_protected_unless_granted(plan, repo, touch):
    touch(repo, ".git/hooks/pre-commit")
    planned = plan(repo)
    assert planned.of_kind("protect") == {repo / ".git/hooks", repo / ".git/config"}
    assert planned.of_kind("pin") == {repo / ".git"}
    assert planned.plan.git_dirs == (str(repo / ".git"),)
    assert plan(repo, write=[".git/hooks"]).of_kind("protect") == {repo / ".git/config"}


def test_what_the_config_and_hooks_point_to_is_protected(plan, repo, touch):
    touch(repo, "githooks/pre-commit", "shared.config", "scripts/check")
    (repo / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    git(repo, "config", "core.hooksPath", "githooks")
    git(repo, "config", "include.path", "../shared.config")
    assert plan(repo).of_kind("protect") >= {repo / n for n in ("githooks", "shared.config", "scripts/check")}


def test_a_linked_worktree_gets_its_git_folder(plan, repo, tmp_path):
    tree = tmp_path / "tree"
    git(repo, "worktree", "add", tree)
    planned = plan(tree)
    assert (planned.access(repo / ".git/objects"), planned.access(repo / "README.md")) == ("write", None)
    for path in (tree / ".git", repo / ".git/config", repo / ".git/worktrees/tree/commondir"):
        assert planned.access(path) == "read"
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
    assert [alone.access(p) for p in (folder, folder / "config", workspace / ".git")] == [
        "write",
        "read",
        None,
    ]
    assert plan().of_kind("protect") >= {folder / "config", workspace / "libs/one/.git"}


def test_a_subfolder_gets_the_git_folder_but_no_siblings(plan, repo):
    (repo / "sub").mkdir()
    planned = plan(repo / "sub")
    assert [planned.access(repo / n) for n in (".git", ".git/config", "README.md")] == ["write", "read", None]
    assert "deleted" in planned.plan.notes[0]


def test_a_repository_at_the_home_folder_is_not_granted(plan, home):
    git(home, "init")
    (home / "project").mkdir()
    assert plan(home / "project").access(home / ".git") is None


def test_only_the_identity_of_the_global_config_gets_in(plan, home, tmp_path):
    assert b"Sandbox" in plan().files["/etc/gitconfig"]
    name = 'Zoë "Z" \\ #1'
    git(home, "config", "--global", "user.name", name)
    git(home, "config", "--global", "http.extraHeader", "fake-token")
    (tmp_path / "inside").write_bytes(content := plan().files["/etc/gitconfig"])
    assert git(home, "config", "--file", tmp_path / "inside", "user.name") == name + "\n"
    assert b"fake-token" not in content


def test_the_parser_agrees_with_git(tmp_path):
    text = b'\xef\xbb\xbf[A] k = " x " y ; c\r\n# c\n[b "S\\"]"]\n flag\n v = one\\\ntwo\\t#\n[c.d]\nE=\n'
    (tmp_path / "config").write_bytes(text)
    listed = git(tmp_path, "config", "--file", "config", "--list", "-z").split("\0")[:-1]
    assert list(gitconfig.parse(text)) == [(*item.split("\n"), "true")[:2] for item in listed]


@given(st.text('[]"\\\n\r #;=ab\t').map(str.encode) | st.binary())
def test_the_parser_takes_any_bytes(content):
    assert all(isinstance(value, str) for _, value in gitconfig.parse(content))


def test_new_control_files_show_in_a_snapshot_and_commits_do_not(repo, touch):
    (repo / ".git/hooks/pre-push").symlink_to("../../later")
    os.mkfifo(repo / ".git/config.worktree")
    before = control_files([str(repo / ".git")], str(repo))
    git(repo, "commit", "--allow-empty", "-m", "Nothing")
    assert control_files([str(repo / ".git")], str(repo)) == before
    made = (".git/hooks/post-commit", ".git/info/attributes", "later", "a/b/.git/config")
    touch(repo, *made)
    assert set(control_files([str(repo / ".git")], str(repo))) - set(before) == {str(repo / n) for n in made}
