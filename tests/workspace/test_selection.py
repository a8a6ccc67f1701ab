"""`apply ID PATH...`."""

import pytest
from stages import rule, sh, tree

import fumehood
from fumehood import ConflictError, DeniedError, FumehoodError, Policy
from fumehood.api import staged
from fumehood.workspace.files.nofollow import entry
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import assemble, files_folder

BEFORE = "mkdir -p sub gone/in; for f in a ab sub/b gone/in/f gone/g tofolder; do echo old >$f; done"
EDITS = """for f in a ab sub/b; do echo new >$f; done; rm -r gone tofolder
mkdir -p new/deep tofolder; echo >new/deep/c; echo >new/d; echo >tofolder/e"""


@pytest.mark.parametrize(
    ("here", "paths", "applied"),
    [
        (".", ["a"], ["a"]),
        ("sub", ["b", "../ab"], ["ab", "sub/b"]),
        ("sub", ["."], ["sub/b"]),
        (".", ["./new/deep/"], ["new", "new/deep", "new/deep/c"]),
        (".", ["gone/in"], ["gone/in", "gone/in/f"]),
        (".", ["tofolder/e"], ["tofolder", "tofolder/e"]),
        ("..", ["sub/b"], ["sub/b"]),
        ("/", ["{top}/a"], ["a"]),
    ],
)
def test_named_paths_are_applied_and_the_rest_stays_staged(
    here, paths, applied, stage, state, workspace, monkeypatch
):
    id = stage(BEFORE, EDITS)
    before, wanted = tree(workspace), tree(stage.files)
    monkeypatch.chdir(workspace / here)
    outcome = staged.apply(state, id, paths=[path.format(top=workspace) for path in paths])
    now = tree(workspace)
    assert outcome["applied"] == applied
    assert sorted(str(path) for path in before | now if before.get(path) != now.get(path)) == applied
    assert [row["path"] for row in staged.diff(state, id)["changes"]] == outcome["remaining"]
    assert staged.apply(state, id)["remaining"] == []
    assert tree(workspace) == wanted


@pytest.mark.parametrize("paths", [["a", "typo"], ["../elsewhere"], [""], ["a\0"], [], "a"])
def test_a_path_with_no_staged_change_applies_nothing(paths, stage, state, workspace, monkeypatch):
    id = stage(BEFORE, EDITS)
    before = tree(workspace)
    monkeypatch.chdir(workspace)
    with pytest.raises(FumehoodError) as caught:
        staged.apply(state, id, paths=paths)
    assert caught.value.remedy
    assert tree(workspace) == before


def test_a_denial_or_conflict_holds_back_only_its_own_path(stage, state, workspace):
    id = stage(BEFORE, EDITS, rules=rule("deny", "sub/**"))
    sh("echo host >ab", workspace)
    for path, error in (("sub", DeniedError), ("ab", ConflictError)):
        with pytest.raises(error):
            staged.apply(state, id, paths=[workspace / path])
    staged.apply(state, id, paths=[workspace / "a"])
    assert sh("cat a ab sub/b", workspace) == "new\nhost\nold\n"


def test_the_command_line_applies_paths_of_the_last_run(fh, cli, workspace):
    sh(BEFORE, workspace)
    fh("--mode", "staged", "--", "sh", "-c", "echo new >a; echo new >sub/b")
    assert "1 is still staged" in cli("apply", "last", "b", cwd=workspace / "sub").stderr
    assert sh("cat a sub/b", workspace) == "old\nnew\n"
    assert cli("apply", "last", "a").returncode == 0
    assert "already applied" in cli("apply", "last").stderr


def test_last_finds_held_changes_whose_top_is_above_the_workspace(run, state, workspace):
    (workspace / "sub").mkdir()
    earlier, live = run("echo >staged"), fumehood.run("true", None, workspace / "sub").sandbox_id
    files = files_folder(state, live)
    sh("echo held >f; echo held >g", files)
    changes = [Change(name, None, entry(files, name)) for name in "fg"]
    assemble(state, live, str(workspace), Policy(), changes, "held")
    assemble(state, "sb_undo", str(workspace), Policy(), [], "undo")
    assert staged.diff(state, "last")["id"] == live
    assert staged.apply(state, "last", lambda _: True, paths=[workspace / "f"])["remaining"] == ["g"]
    assert staged.discard(state, "last")["id"] == live
    assert sh("ls", workspace).split() == ["f", "sub"]
    with pytest.raises(FumehoodError, match="already applied"):
        staged.discard(state, "last")
    assert staged.diff(state, earlier)["changes"]
