"""Changes that an earlier release staged.

A stage names its workspace, and the inode and times of each file there, which no checkout can bring back.
So those values, and no others, are replaced here, by version 1's formulas and without the product's code.
"""

import hashlib
import json
import os
import shutil
import stat

import pytest
from msgspec import msgpack

from fumehood.workspace.staging.stage import Stage

pytestmark = pytest.mark.once
BEFORE = {"edited": "before\n", "removed": "before\n"}
AFTER = {"edited": "after\n", "link": "-> edited", "new/file": "added\n"}


def contents(folder):
    return {
        str(path.relative_to(folder)): f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if not path.is_dir()
    }


def identity(path):
    found = path.lstat()
    return [found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def fingerprint(path):
    found = path.lstat()
    if not path.is_dir():
        return f"{found.st_ino}:{found.st_mode}:{found.st_size}:{found.st_mtime_ns}"
    beneath = [(inner.name, fingerprint(inner)) for inner in sorted(path.iterdir())]
    return f"{found.st_ino}:{hashlib.sha256(ascii(beneath).encode()).hexdigest()}"


def install(sample, state, workspace, originals):
    """Moves the stage in. `originals` says where each file that the run began with is now."""
    shutil.move(sample, state / "staged")
    (stage,) = (state / "staged").iterdir()
    parts = {name: msgpack.decode((stage / name).read_bytes()) for name in ("stage", "manifest", "changes")}
    parts["stage"]["workspace"] = str(workspace)
    for path, entry in [*parts["manifest"][0].items(), *(row[:2] for row in parts["changes"])]:
        if entry:
            now = identity(originals[path.decode()])
            assert (entry[4][0], entry[4][2], len(entry[4])) == (now[0], now[2], len(now))
            entry[4] = now
    for name, part in parts.items():
        (stage / name).write_bytes(msgpack.encode(part))
    return stage


@pytest.fixture
def staged(samples, state, workspace):
    def make(method):
        for name, text in BEFORE.items():
            (workspace / name).write_text(text)
            (workspace / name).chmod(0o644)
        return install(samples / method, state, workspace, {name: workspace / name for name in BEFORE})

    return make


@pytest.fixture
def interrupted(samples, state, workspace):
    """An apply that died when it had replaced `edited`, and nothing else."""
    workspace.rmdir()
    (samples / "interrupted-workspace").rename(workspace)
    originals = {"edited": next(workspace.glob(".fumehood-*.old")), "removed": workspace / "removed"}
    stage = install(samples / "interrupted", state, workspace, originals)
    journal = json.loads((stage / "apply.json").read_text()) | {"workspace": str(workspace)}
    for index, step in enumerate(journal["steps"]):
        spare = f".fumehood-{journal['token']}-{index}.new"
        if step["old"]:
            step["old"] = fingerprint(originals[step["path"]])
        if step["new"]:
            step["new"] = fingerprint(workspace / (spare if index else step["path"]))
    for name, path in originals.items():
        mode, inode, *rest = identity(path)
        journal["seen"][name] = [inode, mode, *rest]
    (stage / "apply.json").write_text(json.dumps(journal))
    return stage


@pytest.mark.parametrize("method", ["overlay", "copy"])
def test_staged_changes_keep_their_hash_and_apply(staged, method, workspace, facts, cli, data):
    id = staged(method).name
    assert data("diff", id)["hash"] == facts["diff_hash"]
    assert "-before\n+after\n" in cli("diff", id).stdout
    log = data("apply", id)["audit_log"]
    assert contents(workspace) == AFTER
    with open(log) as file:
        assert '"rule":"edits"' in file.read()  # the stored policy decided


@pytest.mark.parametrize("method", ["overlay", "copy"])
def test_staged_changes_can_be_continued(staged, method, workspace, fh, data):
    stage = staged(method)
    if method == "overlay":  # git cannot store the whiteout, and without it the removal would be lost
        assert "no longer show the change to 'removed'" in fh("--continue", stage.name, "--", "true").stderr
        os.mknod(stage / "files/removed", stat.S_IFCHR, 0)
    done = fh("--continue", stage.name, "--", "sh", "-ec", "test ! -e removed; cat link > more")
    assert done.returncode == 0, done.stderr
    with open(data("apply", "last")["audit_log"]) as file:
        assert '"rule":"edits"' in file.read()  # the stored policy still decided
    assert contents(workspace) == AFTER | {"more": "after\n"}


def test_a_continued_stage_keeps_its_hash_and_its_first_policy(chain, fumehood_home, workspace, cli, data):
    for name, text in BEFORE.items():
        (workspace / name).write_text(text)
        (workspace / name).chmod(0o644)
    facts = json.loads((chain / "chain.json").read_text())
    shutil.move(chain / "continued", fumehood_home)
    id = install(chain / "staged", fumehood_home, workspace, {name: workspace / name for name in BEFORE}).name
    assert f"went to {id}" in cli("diff", facts["first"]).stderr
    assert data("diff", id)["hash"] == facts["diff_hash"]
    with open(data("apply", id)["audit_log"]) as file:
        events = list(map(json.loads, file))
    rules = {event["resource"]: event.get("rule") for event in events if event["type"] == "decision"}
    assert (rules["edited"], rules["more"]) == ("edits", None)
    assert contents(workspace) == AFTER | {"more": "later\n"}


def test_a_stage_keeps_every_key_of_its_policy(samples, state, facts):
    """It holds the policy by the names of private fields, and one that was renamed would be dropped."""
    (state / "staged/sb_old").mkdir(parents=True)
    shutil.copyfile(samples / "stage-with-every-key", state / "staged/sb_old/stage")
    assert Stage(str(state), "sb_old").policy.digest() == facts["policy_hash"]


def test_the_changes_of_a_run_that_crashed_are_found_from_its_manifest(staged, facts, data):
    stage = staged("copy")
    (stage / "changes").unlink()
    assert data("diff", stage.name)["hash"] == facts["diff_hash"]


def test_an_interrupted_apply_is_undone_and_can_be_repeated(interrupted, workspace, data):
    assert contents(workspace)["edited"] == "after\n"
    data("diff", interrupted.name)
    assert contents(workspace) == BEFORE
    data("apply", interrupted.name)
    assert contents(workspace) == AFTER


@pytest.mark.parametrize("command", ["diff", "apply", "discard"])
def test_a_newer_stage_is_refused_and_kept(staged, workspace, refused_as_newer, command):
    stage = staged("copy")
    (stage / "stage").write_bytes(msgpack.encode({"version": 3, "workspace": ["another", "shape"]}))
    refused_as_newer(stage / "stage", command, stage.name)
    assert contents(stage / "files") == AFTER and contents(workspace) == BEFORE


@pytest.mark.parametrize("command", ["apply", "discard"])
def test_a_newer_journal_is_refused_and_the_backups_stay(interrupted, workspace, refused_as_newer, command):
    journal, before = interrupted / "apply.json", contents(workspace)
    journal.write_text(journal.read_text().replace('"version": 1', '"version": 2'))
    refused_as_newer(journal, command, interrupted.name)
    assert contents(workspace) == before
