"""`diff` on a sandbox that still runs."""

import json
import os

import pytest
from repositories import commit, put
from stages import tree

from fumehood import FumehoodError, Policy, Sandbox, Store

KINDS = {
    "checkpoint": {"checkpoint": True},
    "overlay": {"mode": "staged", "staging": "overlay"},
    "copy": {"mode": "staged", "staging": "copy"},
}
CHURN = """
import os, shutil, sys
while True:
    for make in (os.mkdir, os.mkfifo, lambda p: os.symlink(sys.argv[1], p), lambda p: open(p, "w").close()):
        for name in ("a", "b/c"):
            make(name)
            if not os.path.islink(name) and os.path.isdir(name):
                open(name + "/secret", "w").write("x" * 100000)
                os.symlink(sys.argv[1] + "/secret", name + "/link")
        for name in ("a", "b/c"):
            os.rename(name, "going")
            (shutil.rmtree if make is os.mkdir else os.unlink)("going")
"""


@pytest.fixture(params=KINDS)
def policy(request):
    return Policy.from_dict({"filesystem": KINDS[request.param]})


def test_the_changes_so_far_are_those_of_the_end(repo, policy, cli, fumehood_home):
    commit(repo, {"gone": "x\n", ".envrc": "use one\n"})
    put(repo, {".env": "API_TOKEN=fake-canary\n"})
    with Sandbox(policy, repo) as box:
        script = """echo more >> README.md; rm gone; mkdir d; echo new > d/new; git add -A; git commit -qm Two
        echo use two > .envrc; git config core.pager planted"""
        assert box.run(["sh", "-ec", script]).exit_code == 0
        stores = [fumehood_home / "checkpoints/blobs", fumehood_home / "staged" / box.id / "files"]
        before = list(map(tree, stores))
        so_far = Store().diff(box.id)
        assert so_far["running"] and b"+use two" in so_far["patch"] and "planted" in so_far["summary"]
        assert "canary" not in str(so_far) and list(map(tree, stores)) == before
        assert json.loads(cli("diff", "last", "--json", cwd=repo).stdout)["running"]
        for verb in ("apply", "undo", "discard"):
            with pytest.raises(FumehoodError) as refusal:
                getattr(Store(), verb)(box.id)
            assert f"fumehood stop {box.id}" in refusal.value.remedy
    at_end = Store().diff(box.id)
    assert not at_end["running"] and at_end["patch"] == so_far["patch"]
    assert [row["path"] for row in at_end["changes"]] == [row["path"] for row in so_far["changes"]]
    assert os.listdir(fumehood_home / "staged") == [box.id]


def test_what_the_workload_closed_stays_closed_and_is_not_taken_for_deleted(workspace, policy):
    put(workspace, {"shut/file": "x", "file": "x"})
    with Sandbox(policy, workspace) as box:
        status = "stat -c '%a %z' shut file"
        before = box.run(f"chmod 0 shut file; mkfifo pipe .gitignore; {status}").stdout
        assert "deleted" not in {row["status"] for row in Store().diff(box.id)["changes"]}
        assert box.run(f"{status}; chmod 700 shut file").stdout == before


def test_a_workload_that_swaps_its_files_leads_nowhere(workspace, policy, tmp_path):
    put(tmp_path, {"outside/secret": "canary"})
    put(workspace, {"b/kept": "x"})
    with Sandbox(policy, workspace) as box:
        churn = box.start(["python3", "-c", CHURN, str(tmp_path / "outside")])
        for _ in range(int(os.environ.get("LOOKS", 8))):
            found = Store().diff(box.id)
            assert b"canary" not in found["patch"] and "b/kept" not in found["summary"]
        assert churn.poll() is None


@pytest.mark.parametrize(
    ("files", "words"),
    [({}, "no checkpoint"), ({"mode": "ephemeral"}, "no workspace"), ({"mode": "read-only"}, "cannot write")],
)
def test_with_nothing_to_compare_it_says_why(workspace, files, words):
    policy = Policy.from_dict({"filesystem": files})
    with Sandbox(policy, workspace) as box, pytest.raises(FumehoodError, match=words):
        Store().diff(box.id)
