"""What becomes of an apply when the command and its helper are both killed."""

import os
import signal
import subprocess
import sys

import pytest
from stages import sh, tree

from fumehood import FumehoodError
from fumehood.api import staged
from fumehood.evidence.state import has_stage
from fumehood.workspace.applying.recovery import recover_workspace

BEFORE = "mkdir sub; echo old | tee a b sub/c"
EDITS = "echo new | tee a b sub/c"
# The helper kills the command and itself: between two renames, or once the journal says that all are in.
MOMENTS = {"halfway": ("rename", "^b$"), "done": ("unlink", "old$")}
KILLED = """
import sys
from fumehood.api import staged
from fumehood.workspace.applying import apply
state, id, call, ending, *paths = sys.argv[1:]
apply.FINISHER = f'''import os, re; real = os.{call}
def fatal(*names, **more):
    if re.search("{ending}", names[-1]):
        os.kill(os.getppid(), 9), os.kill(os.getpid(), 9)
    return real(*names, **more)
os.{call} = fatal
''' + apply.FINISHER
staged.apply(state, id, paths=paths or None)
"""


def kill_apply(state, id, moment, *paths):
    command = [sys.executable, "-c", KILLED, state, id, *MOMENTS[moment], *paths]
    assert subprocess.run(command).returncode == -signal.SIGKILL


@pytest.mark.parametrize(("moment", "word"), [("halfway", "Undid"), ("done", "Finished")])
@pytest.mark.parametrize("place", [".", "sub", ".."])
def test_an_interrupted_apply_is_settled_from_above_and_beneath(
    moment, word, place, stage, state, workspace, outside
):
    id = stage(BEFORE, EDITS)
    before, wanted = tree(workspace), tree(stage.files)
    kill_apply(state, id, moment)
    assert recover_workspace(state, str(outside)) == recover_workspace(state, f"{workspace}2") == []
    assert tree(workspace) not in (before, wanted)
    (note,) = recover_workspace(state, str(workspace / place))
    assert note.startswith(word) and id in note
    assert (tree(workspace), has_stage(state, id)) == (
        (wanted, False) if moment == "done" else (before, True)
    )
    assert recover_workspace(state, str(workspace)) == []


@pytest.mark.parametrize(("moment", "left"), [("halfway", ["a", "b", "sub/c"]), ("done", ["sub/c"])])
def test_an_interrupted_apply_of_some_paths_keeps_the_rest(moment, left, stage, state, workspace):
    id = stage(BEFORE, EDITS)
    wanted = tree(stage.files)
    kill_apply(state, id, moment, workspace / "a", workspace / "b")
    assert staged.apply(state, id)["applied"] == left
    assert tree(workspace) == wanted
    assert not has_stage(state, id)


@pytest.mark.parametrize("command", ["diff", "apply", "discard"])
def test_a_command_on_another_stage_recovers_first_and_says_so(command, stage, state, workspace, cli):
    first, second = stage(BEFORE, EDITS), stage("", "echo >other")
    kill_apply(state, first, "halfway")
    assert f"Undid an interrupted apply of {first}" in cli(command, second).stderr
    assert sh("cat a b; ls -A | grep -v other", workspace) == "old\nold\na\nb\nsub\n"


def test_a_linked_worktree_recovers_the_repository_that_it_shares(stage, state, repo, tmp_path):
    id = stage(f"{BEFORE}; git worktree add -q ../linked", EDITS, top=repo)
    kill_apply(state, id, "halfway")
    assert recover_workspace(state, str(tmp_path / "linked"))
    assert sh("cat a b", repo) == "old\nold\n"


def test_a_damaged_journal_stops_only_its_own_workspace(stage, state, workspace, outside):
    stage(BEFORE, EDITS)
    (stage.files.parent / "apply.json").write_text("{")
    assert recover_workspace(state, str(outside)) == []
    with pytest.raises(FumehoodError, match="damaged"):
        recover_workspace(state, str(workspace))


def test_with_nothing_to_recover_nothing_heavy_is_imported(stage, state, workspace):
    stage(BEFORE, EDITS)
    program = "import sys; from fumehood.workspace.applying.recovery import recover_workspace as recover\n"
    program += "assert recover(*sys.argv[1:]) == []; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, state, os.fspath(workspace)], text=True)
    heavy = {"fumehood.workspace.applying.apply", "fumehood.workspace.staging.stage", "subprocess"}
    assert not heavy & set(loaded.split())


@pytest.mark.parametrize("moment", ["halfway", "done"])
def test_recovery_takes_away_gits_locks_and_sets_what_was_left_to_set(moment, stage, state, repo):
    edits = f"{EDITS}; git add .; git commit -qm Run; touch -d @5 README.md; chmod 750 sub"
    id = stage(BEFORE, edits, top=repo)
    kill_apply(state, id, moment)
    assert bool(sh("find .git -name '*.lock'", repo)) == (moment == "halfway")
    assert recover_workspace(state, str(repo))
    subject = sh("git fsck --no-dangling; find . -name '*.lock'; git log -1 --format=%s", repo)
    assert subject == {"halfway": "Start\n", "done": "Run\n"}[moment]
    assert ((repo / "README.md").stat().st_mtime == 5) == (moment == "done")
