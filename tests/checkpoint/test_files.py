"""What a checkpoint covers, and what undo does with files."""

import os
import struct
import subprocess

import pytest
from projects import history, picture, shell

import fumehood
from fumehood import ConflictError, FumehoodError

EVERYTHING = "find . -mindepth 1 -delete 2>/dev/null || true"
SCRIPTS = {
    "removes everything": EVERYTHING,
    "edits, adds and renames": "echo x >> a.txt; echo n > new; mkdir -p x/y; echo z > x/y/z; mv sub moved",
    "changes modes": "chmod 700 a.txt; chmod 644 tool; chmod 555 sub",
    "swaps kinds": "rm a.txt link; mkdir a.txt link; touch a.txt/in link/in; rm -r sub; ln -s /etc sub",
    "keeps the size and the time": "cp -p a.txt was; echo b > a.txt; touch -r was a.txt; rm was",
    "leaves pipes, odd names": "mkfifo pipe; rm a.txt; mkfifo a.txt; touch \"$(printf 'n\\377\\n')\"",
    "closes files": "mkdir -p n/m; echo s > n/m/s; echo x > sub/b.txt; chmod 0 n/m/s n/m n sub/b.txt sub",
    "closes the workspace": "echo x > a.txt; chmod 0 .",
    "leaves a vast sparse file": "truncate -s 1T vast; echo x >> vast",
    "sets a time that fits nothing": "touch -d 2400-01-01 a.txt new; echo x > sub/b.txt",
}


@pytest.fixture
def folder(workspace):
    """With no git."""
    shell(
        workspace, "mkdir sub hollow; echo a > a.txt; echo b > sub/b.txt; ln -s nowhere link; cp a.txt tool"
    )
    (workspace / "tool").chmod(0o751)
    (workspace / os.fsdecode(b"caf\xe9")).write_text("not UTF-8")
    return workspace


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_undo_brings_back_a_folder_with_no_git(folder, run, store, script):
    before, mode = picture(folder), folder.stat().st_mode
    ran = run(folder, script)
    assert store.diff(ran)["changes"]
    assert store.undo(ran)["status"] == "undone"
    assert (picture(folder), folder.stat().st_mode) == (before, mode)
    assert store.undo(ran)["status"] == "unchanged"


def test_undo_brings_back_files_and_history_and_says_what_is_left_out(project, run, store):
    before, known = picture(project, without=["node_modules"]), history(project)
    ran = run(project, EVERYTHING)
    assert not (project / "README.md").exists() and not (project / ".git/objects").exists()
    outcome = store.undo(ran)
    assert picture(project) == before and history(project) == known
    assert outcome["left_out"] == [{"path": "node_modules/", "reason": "ignored", "status": "deleted"}]
    assert "cannot be brought back: node_modules/ was deleted" in outcome["summary"]


def test_an_undo_can_be_undone_and_that_too(project, run, store):
    before = picture(project, without=[".git"]), history(project)
    ran = run(project, "echo x >> README.md; rm -r pkg/a; echo n > new; git add -A; git commit -qm Run")
    after = picture(project, without=[".git"]), history(project)
    undone = store.undo(ran)["undo_id"]
    assert (picture(project, without=[".git"]), history(project)) == before != after
    assert store.undo("last")["id"] == undone
    assert (picture(project, without=[".git"]), history(project)) == after
    store.undo("last")
    assert (picture(project, without=[".git"]), history(project)) == before


def test_runs_are_undone_from_the_latest_back(folder, run, store):
    before = picture(folder)
    first, second = run(folder, "echo 1 >> a.txt; echo 1 > new"), run(folder, "echo 2 >> a.txt; rm new")
    with pytest.raises(ConflictError, match=r"a\.txt"):
        store.undo(first)
    store.undo(second)
    store.undo(first)
    assert picture(folder) == before


@pytest.mark.parametrize(
    "later", ["echo mine >> a.txt", "echo mine > sub/b.txt", "echo mine >> new", "rm a.txt"]
)
def test_undo_never_overwrites_what_the_host_changed_afterwards(folder, run, store, later):
    ran = run(folder, "echo x >> a.txt; rm sub/b.txt tool; echo x > new")
    shell(folder, later)
    now = picture(folder)
    with pytest.raises(ConflictError, match="nothing was undone: the host has changed"):
        store.undo(ran)
    assert picture(folder) == now
    store.undo(ran, ["tool"])
    assert picture(folder).keys() - now.keys() == {"tool"}


def test_the_hosts_later_work_elsewhere_neither_blocks_undo_nor_goes(folder, run, store):
    ran = run(folder, "echo x >> a.txt; mkdir out; echo x > out/made")
    shell(folder, "touch a.txt; echo mine > out/mine; echo mine > sub/b.txt")
    store.undo(ran)
    assert shell(folder, "cat a.txt sub/b.txt; ls out") == "a\nmine\nmine\n"


def test_an_edit_while_the_question_is_open_is_not_overwritten(folder, run, store):
    ran = run(folder, "echo x >> a.txt; rm tool")
    with pytest.raises(ConflictError, match="nothing was undone"):
        store.undo(ran, confirm=lambda _: (folder / "a.txt").write_text("mine"))
    assert (folder / "a.txt").read_text() == "mine" and not (folder / "tool").exists()
    assert store.diff("last")["id"] == ran and not any(row["staged"] for row in store.list())


def test_named_paths_are_taken_back_alone_with_the_folders_that_they_need(folder, run, store):
    before, ran = picture(folder), run(folder, "rm -r sub; echo x >> a.txt")
    assert [row["path"] for row in store.undo(ran, "sub/b.txt")["changes"]] == ["sub", "sub/b.txt"]
    assert (folder / "a.txt").read_text() == "a\nx\n"
    store.undo(ran)
    assert picture(folder) == before


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("run.sh", "was not changed"),
        ("node_modules/left", "left out"),
        ("/etc", "outside"),
        ("", "not a path"),
    ],
)
def test_a_path_with_nothing_to_take_back_is_refused(project, run, store, path, words):
    ran = run(project, "rm -r README.md node_modules/left")
    with pytest.raises(FumehoodError, match=words):
        store.undo(ran, ["README.md", path])
    assert not (project / "README.md").exists()


@pytest.mark.parametrize(
    "hiding", ["echo '*' > .gitignore", "echo '*' > .git/info/exclude", "echo '*' > pkg/.gitignore"]
)
def test_a_run_cannot_hide_its_changes_by_ignoring_them(project, run, store, hiding):
    before = picture(project, without=["index"])
    ran = run(project, f"{hiding}; rm .git/index; echo x > pkg/a/a.txt; mkdir pkg/new; echo x > pkg/new/x")
    assert "pkg/new" in store.diff(ran)["summary"] and b"+x" in store.diff(ran)["patch"]
    store.undo(ran)
    assert picture(project, without=["index"]) == before


def test_an_ignored_folder_stays_left_out_when_the_run_drops_the_rule_or_moves_it(project, run, store):
    store.undo(run(project, "rm .gitignore; echo x > node_modules/new.js"))
    assert (project / "node_modules/new.js").exists()
    outcome = store.undo(run(project, "mv node_modules elsewhere; rm README.md"))
    assert (project / "elsewhere/left/pad.js").exists() and "elsewhere/" in outcome["summary"]


def test_a_new_ignored_folder_is_left_alone_unless_it_is_in_the_way(project, run, store):
    (project / "pkg/node_modules").write_text("a file")
    script = "rm pkg/no*; for d in pkg new; do mkdir -p $d/node_modules; touch $d/x $d/node_modules/y; done"
    assert "new/node_modules/" in store.undo(run(project, script))["summary"]
    assert (
        shell(project, "cat pkg/node_modules; find new")
        == "a filenew\nnew/node_modules\nnew/node_modules/y\n"
    )


def test_large_files_are_covered_unless_they_are_ignored(project, run, store):
    shell(project, "for f in big.dat big.bin kept.bin; do yes | head -c 11M > $f; done; git add -f kept.bin")
    outcome = store.undo(run(project, "rm big.dat big.bin kept.bin"))
    assert shell(project, "ls big.* kept.bin") == "big.dat\nkept.bin\n"
    assert "cannot be brought back: big.bin was deleted" in outcome["summary"]


def test_a_tracked_file_in_an_ignored_folder_is_covered(project, run, store):
    shell(project, "git add -f node_modules/left/pad.js")
    store.undo(run(project, "rm -r node_modules"))
    assert (project / "node_modules/left/pad.js").read_text() == "pad\n"


def test_a_gitignore_counts_with_no_repository_and_in_a_nested_one(folder, run, store):
    shell(
        folder,
        "echo build > .gitignore; git init -q in; echo out > in/.gitignore; mkdir build in/out in/build",
    )
    shell(folder, "truncate -s 11M build/x in/out/x in/build/x")
    assert [row["path"] for row in store.diff(run(folder, "true"))["left_out"]] == ["build/", "in/out/"]


def test_a_workspace_that_its_repository_ignores_is_covered(project, run, store):
    shell(project, "mkdir -p node_modules/left/src; echo x > node_modules/left/src/x")
    before = picture(project / "node_modules")
    store.undo(run(project / "node_modules/left", "rm -r src pad.js"))
    assert picture(project / "node_modules") == before


def test_undo_follows_no_symlink_that_the_run_or_the_host_left(folder, outside, run, store):
    (outside / "b.txt").write_text("theirs")
    untouched, before = picture(outside), picture(folder)
    ran = run(folder, f"rm -r sub; ln -s {outside} sub")
    assert b"theirs" not in store.diff(ran)["patch"]
    store.undo(ran)
    assert picture(folder) == before
    ran = run(folder, "rm sub/b.txt")
    shell(folder, f"rmdir sub; ln -s {outside} sub")
    with pytest.raises(ConflictError):
        store.undo(ran)
    assert picture(outside) == untouched


def test_a_tree_too_deep_to_cover_does_not_stop_undo(folder, run, store):
    outcome = store.undo(run(folder, "rm a.txt; mkdir -p $(printf 'd/%.0s' $(seq 600))"))
    assert (folder / "a.txt").exists() and "nested too deeply" in outcome["summary"]
    subprocess.run(["rm", "-r", folder / "d"], check=True)


def test_a_file_that_was_closed_to_its_owner_is_covered_and_stays_closed(folder, run, store):
    shell(folder, "chmod 0 a.txt; chmod 500 sub")
    store.undo(run(folder, "chmod 700 sub; rm -rf a.txt sub"))
    assert shell(folder, "stat -c %a a.txt sub; chmod 700 a.txt sub; cat a.txt sub/b.txt") == "0\n500\na\nb\n"


def test_acls_attributes_and_set_id_bits_come_back(folder, run, store):
    entries = [(1, 6, -1), (2, 6, os.geteuid()), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(folder / "a.txt", "system.posix_acl_access", acl)
    os.setxattr(folder / "sub", "user.note", b"kept")
    shell(folder, "chmod 2775 sub; chmod 4755 tool")
    before = picture(folder)
    store.undo(run(folder, EVERYTHING))
    assert picture(folder) == before
    assert os.getxattr(folder / "a.txt", "system.posix_acl_access") == acl
    assert os.getxattr(folder / "sub", "user.note") == b"kept"
    assert store.undo("last")["status"] == "undone"


@pytest.mark.root_only
def test_another_users_file_comes_back_as_theirs(folder, run, store):
    os.chown(folder / "a.txt", 54321, 54321)
    store.undo(run(folder, "rm -f a.txt"))
    assert shell(folder, "stat -c %u:%g a.txt") == "54321:54321\n"


def test_a_reverted_file_is_newer_than_what_was_built_and_a_deleted_one_keeps_its_time(folder, run, store):
    shell(folder, "touch -d 2001-01-01 a.txt tool")
    long_ago = (folder / "tool").stat().st_mtime
    store.undo(run(folder, "echo x >> a.txt; rm tool"))
    assert (folder / "a.txt").stat().st_mtime > long_ago == (folder / "tool").stat().st_mtime


def test_a_hidden_file_is_neither_copied_nor_shown_nor_taken_back(folder, store, fumehood_home):
    (folder / "key").write_text("first-secret")
    policy = fumehood.Policy.from_dict({"filesystem": {"checkpoint": True, "hide": ["key"]}})
    with fumehood.Sandbox(policy, folder) as box, open(folder / "key", "a") as key:
        box.run("rm a.txt")
        key.write(", and the host's edit")
    assert [row["path"] for row in store.undo(box.id)["changes"]] == ["a.txt"]
    stored = [content for _, content in picture(fumehood_home / "checkpoints").values() if content]
    assert b"b\n" in stored and not any(b"first-secret" in content for content in stored)


def test_what_a_read_only_run_may_write_is_covered_and_other_grants_are_named(folder, outside, run, store):
    ran = run(folder, f"rm sub/b.txt {outside}/canary", mode="read-only", write=["sub", str(outside)])
    assert f"outside the workspace): {outside}" in store.undo(ran)["summary"]
    assert (folder / "sub/b.txt").exists()


def test_a_workspace_that_is_gone_is_an_error_but_its_diff_still_shows(folder, run, store):
    ran = run(folder, "echo x >> a.txt")
    folder.rename(folder.with_name("moved"))
    assert b"+x" in store.diff(ran)["patch"]
    with pytest.raises(FumehoodError, match="is gone"):
        store.undo(ran)


def test_the_patch_is_the_runs_whatever_the_host_did_since(project, run, store, tmp_path):
    shell(tmp_path, f"cp -a {project} copy")
    ran = run(project, "echo x >> README.md; rm link; chmod -x run.sh; printf '\\0' > zero; echo x > new.log")
    after = picture(project, without=[".git", "new.log"])
    shell(project, "echo later >> README.md")
    found = store.diff(ran)
    subprocess.run(["git", "apply"], input=found["patch"], cwd=tmp_path / "copy", check=True, umask=0o22)
    assert picture(tmp_path / "copy", without=[".git"]) == after
    assert "1 that git ignores: new.log" in found["summary"]
    assert b"new.log" in store.diff(ran, ignored=True)["patch"]


def test_each_checkpoint_follows_the_ignore_rules_of_its_time(project, run, store):
    run(project, "true")
    shell(project, "echo empty/ > .gitignore; touch empty/CACHEDIR.TAG")
    outcome = store.undo(run(project, "rm -r node_modules empty"))
    assert (project / "node_modules/left/pad.js").exists()
    assert [row["path"] for row in outcome["left_out"]] == ["empty/"]


def test_where_git_cannot_say_what_is_ignored_everything_is_covered(project, run, store):
    (project / ".git/index").write_text("damaged")
    store.undo(run(project, "rm -r node_modules"))
    assert (project / "node_modules/left/pad.js").exists()
