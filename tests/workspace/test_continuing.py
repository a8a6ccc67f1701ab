"""A staged run that continues an earlier one."""

import os
import signal
import subprocess
import sys

import pytest
from repositories import git, put
from stages import rule, sh, tree

import fumehood
from fumehood import DeniedError, FumehoodError, Policy, Sandbox, Store
from fumehood.errors import ConflictError
from fumehood.evidence.state import has_stage
from fumehood.workspace.staging import records
from fumehood.workspace.staging.stage import Stage

METHODS = pytest.mark.parametrize("method", ["overlay", "copy"])


def policy(rules=(), **files):
    return Policy.from_dict(
        {"filesystem": {"mode": "staged", **files}, "rules": list(rules), "approvals": {"timeout": "5s"}}
    )


def first(top, script, rules=(), **files):
    result = fumehood.run(["sh", "-ec", script], policy(rules, **files), top)
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.sandbox_id


def then(id, script, rules=(), **files):
    result = fumehood.run(["sh", "-ec", script], policy(rules, **files), continues=id)
    assert result.exit_code == 0, result.stdout + result.stderr
    return result.sandbox_id


def changed(id):
    return {row["path"]: row["status"] for row in Store().diff(id)["changes"]}


@METHODS
def test_one_apply_delivers_the_commits_and_settings_of_a_chain(repo, method, all_is_large):
    put(repo, {"node_modules/a": "a", "node_modules/b": "b", ".gitignore": "node_modules\n", "old": "x"})
    git(repo, "remote", "add", "origin", "https://me:fake-token@example.test/r")
    one = first(
        repo,
        """rm old node_modules/a; echo 1 > f; git add -A; git commit -qm One; git config my.key 1
        echo scratch >> .git/info/exclude; mkdir shut; echo s > shut/s; chmod 0 shut/s; chmod 500 shut
        echo shut >> .git/info/exclude""",
        staging=method,
    )
    (repo / "later").write_text("the host's")
    two = then(
        one,
        """test ! -e old; test ! -e node_modules/a; test -e node_modules/b; test ! -e later
        git diff-index --quiet HEAD; test "$(git config my.key)" = 1; test "$(stat -c %a shut/s)" = 0
        if grep fake-token .git/config; then exit 1; fi
        touch scratch; echo 2 >> f; git add -A; git commit -qm Two; git config my.other 2""",
    )
    three = then(two, "echo 3 >> f; git commit -qam Three; chmod 700 shut")
    git(repo, "config", "host.key", "3")
    assert not (repo / "f").exists()
    Store().apply(three, lambda _: True)
    assert git(repo, "log", "--format=%s").split() == ["Three", "Two", "One", "Start"]
    assert git(repo, "status", "--short") == "?? later" and not git(repo, "fsck", "--no-dangling")
    assert [git(repo, "config", key) for key in ("my.key", "my.other", "host.key")] == ["1", "2", "3"]
    assert "fake-token" in git(repo, "config", "remote.origin.url")
    assert os.listdir(repo / "node_modules") == ["b"]
    assert Store().show(three)["continues"] == two and not os.listdir(f"{Store().home}/staged")
    assert Store().show(one)["continued_by"] == two
    for act in (Store().diff, Store().apply, Store().discard, Store().undo, lambda id: then(id, "true")):
        with pytest.raises(FumehoodError, match=f"went to {three}"):
            act(one)


@METHODS
def test_conflicts_are_judged_against_what_the_first_run_saw(workspace, method):
    put(workspace, {"f": "base"})
    one = first(workspace, "touch new", staging=method)
    put(workspace, {"f": "host"})
    two = then(one, 'test "$(cat f)" = base; echo run > f')
    with pytest.raises(ConflictError):
        Store().apply(two)
    assert (workspace / "f").read_text() == "host"


@pytest.mark.once
def test_the_command_line_continues_the_last_run_of_this_project(fh, cli, workspace, repo):
    fh("--mode", "staged", "--", "true")
    assert fh("--continue", "last", "--", "touch", "one").returncode == 0  # the first changed nothing
    assert "no run in" in fh("--continue", "last", "--", "true", cwd=repo).stderr
    assert "cannot go with" in fh("--continue", "last", "--mode", "workspace-write", "--", "true").stderr
    id = Store().show("last")["id"]
    assert "ran in" in fh("--continue", id, "--workspace", repo, "--", "true").stderr
    assert fh("--continue", id, "--", "cp", "one", "two", cwd=repo).returncode == 0
    assert "went to" in cli("report", id).stdout
    assert not os.listdir(workspace) and cli("apply", "last").returncode == 0
    assert sorted(os.listdir(workspace)) == ["one", "two"]
    assert "already applied" in fh("--continue", "last", "--", "true").stderr


@pytest.mark.once
def test_only_one_run_takes_the_changes_over(workspace):
    one = first(workspace, "touch one")
    with Stage.open(Store().home, one), pytest.raises(FumehoodError, match="in use"):
        then(one, "true")
    with Sandbox(continues=one) as box:
        for act in (Store().apply, Store().discard, lambda id: then(id, "true")):
            with pytest.raises(FumehoodError, match=f"went to {box.id}"):
                act(one)
        with pytest.raises(FumehoodError, match="still running"):
            then(box.id, "true")
    assert changed(box.id) == {"one": "added"}


@pytest.mark.parametrize("step", ["clone.Clone.finish", "lineage.name_successor", "stage.Stage.close"])
@pytest.mark.once
def test_a_launch_that_is_killed_loses_nothing(workspace, step):
    one = first(workspace, "touch one")
    code = f"""if True:
        import os, fumehood
        from fumehood.workspace.staging import clone, lineage, stage
        real = {step}
        {step} = lambda *args: (real(*args), os.kill(os.getpid(), 9))
        fumehood.Sandbox(continues={one!r})"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    state = Store().home
    holder = max((name for name in os.listdir(f"{state}/staged") if has_stage(state, name)), key=one.__ne__)
    assert (holder == one) == (step != "stage.Stage.close")
    with pytest.MonkeyPatch.context() as patch:  # its supervisor may take a moment to see that it is alone
        patch.setattr("fumehood.workspace.staging.stage.is_sandbox_running", lambda *_: False)
        Store().apply(holder)
    assert (workspace / "one").exists()


@pytest.mark.once
def test_a_launch_that_fails_gives_the_changes_back(workspace, monkeypatch):
    one = first(workspace, "touch one")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fumehood.api.starting.umask", lambda: signal.default_int_handler(2, None))
        Sandbox(continues=one)
    assert changed(one) == {"one": "added"} and os.listdir(f"{Store().home}/staged") == [one]


@pytest.mark.once
def test_after_a_power_cut_the_earlier_changes_come_back(workspace, monkeypatch):
    one = first(workspace, "touch one")
    saved = subprocess.run(["tar", "c", one], cwd=f"{Store().home}/staged", capture_output=True).stdout
    two = then(one, "touch two")
    subprocess.run(["tar", "x"], cwd=f"{Store().home}/staged", input=saved, check=True)
    folder = Stage(Store().home, two).folder
    for path in (f"{folder}/changes", f"{Store().home}/continued/{one}"):
        os.unlink(path)
    records.durable.write(f"{Store().home}/staged/{one}/next", two.encode())
    monkeypatch.setattr("fumehood.workspace.staging.stage.boot_id", lambda: "another")
    with pytest.raises(FumehoodError, match="machine stopped"):
        Store().apply(two)
    Store().discard(two)
    assert changed(one) == {"one": "added"}


def test_a_copy_that_a_power_cut_damaged_is_not_worked_on(repo, monkeypatch):
    monkeypatch.setattr("fumehood.workspace.staging.continuation.boot_id", lambda: os.urandom(4).hex())
    two = then(first(repo, "git status; touch one"), "git status")
    os.truncate(f"{Stage(Store().home, two).folder}/files/README.md", 0)
    with pytest.raises(FumehoodError, match="is damaged"):
        then(two, "true")
    Store().apply(two)
    assert git(repo, "status", "--short") == "?? one"


@pytest.mark.once
def test_discarding_a_chain_leaves_nothing(workspace):
    Store().discard(then(first(workspace, "touch one"), "touch two"))
    undone = then(first(workspace, "touch one"), "rm one")
    assert not has_stage(Store().home, undone) and not os.listdir(f"{Store().home}/staged")


def test_what_was_applied_by_path_is_the_new_base(repo):
    put(repo, {"gone": "x"})
    one = first(repo, "mkdir d; echo 1 > d/a; echo 1 > b; echo 1 > c; rm gone")
    Store().apply(one, paths=["d", "c", "gone"])
    two = then(one, "echo 2 >> d/a; git add b; git commit -qm Two")
    assert {p: s for p, s in changed(two).items() if ".git" not in p} == {"d/a": "modified", "b": "added"}
    Store().apply(two, paths=[".git", "d"])
    assert (repo / "d/a").read_text() == "1\n2\n"
    with pytest.raises(FumehoodError, match="git's own files were applied"):
        then(two, "true")


@pytest.mark.parametrize("earlier", [{"rules": rule("deny", "infra/**")}, {"protect": ["./infra"]}])
@pytest.mark.parametrize(
    "scripts",
    [("mkdir infra; echo 1 > infra/x", "echo 2 >> infra/x"), ("echo 1 > x", "mkdir infra; mv x infra")],
)
@pytest.mark.once
def test_the_earlier_policy_still_governs_its_changes(workspace, earlier, scripts):
    last = then(then(first(workspace, scripts[0], **earlier), scripts[1]), "touch other")
    with pytest.raises(DeniedError):
        Store().apply(last)
    assert not os.listdir(workspace)
    Store().apply(last, paths=["other"])


@pytest.mark.once
def test_each_policy_governs_only_what_its_run_changed(workspace):
    one = first(workspace, "mkdir tests; echo t > tests/t", protect=["src"], rules=rule("ask", "tests/t"))
    script = "mkdir src; echo s > src/s; if rm tests/t || mv tests x; then exit 1; fi"
    two = then(one, script, protect=["tests"], rules=rule("deny", "tests/**"))
    asked = []
    Store().apply(two, lambda call: asked.append(call.resource) or True)
    assert asked == ["tests/t"] and (workspace / "src/s").exists()


@pytest.mark.once
def test_taint_follows_the_files(workspace):
    one = first(workspace, "touch one")
    with open(Store().audit_log(one), "ab") as log:
        log.write(b'{"type":"taint","time":""}\n')
    rules = [
        {"effect": "deny", "action": action, "resource": resource, "when": {"tainted": True}}
        for action, resource in (("file:write", "three"), ("net:connect", "localhost:9"))
    ]
    later = policy(rules).merged({"network": {"allow": ["localhost:9"]}})
    two = then(one, "true")
    result = fumehood.run("touch three; curl -sm5 http://localhost:9/", later, continues=two)
    assert [denial.code for denial in result.denials] == ["denied_by_rule"]
    assert [e["source"] for e in Store().events(result.sandbox_id) if e["type"] == "taint"] == [two]
    with pytest.raises(DeniedError):
        Store().apply(result.sandbox_id)


@pytest.mark.once
def test_planted_files_get_nothing_granted_and_still_wait_for_review(repo, tmp_path):
    put(tmp_path, {"outside/bin/python": "canary", "outside/config": "[user]\nname = canary\n"})
    one = first(
        repo,
        f"""mkdir .venv; echo 'home = {tmp_path}/outside/bin' > .venv/pyvenv.cfg; ln -s {tmp_path}/outside out
        git config include.path {tmp_path}/outside/config; git config core.hooksPath {tmp_path}/outside/bin
        echo planted > .git/hooks/pre-commit""",
    )
    two = then(one, f"test ! -e {tmp_path}/outside; test ! -e out/config; touch other", hide=["out"])
    assert {r["path"] for r in Store().diff(two)["changes"] if r["git_control"]} == {
        ".git/config",
        ".git/hooks/pre-commit",
    }
    with pytest.raises(DeniedError):
        Store().apply(two, lambda _: False)


@METHODS
def test_the_later_policy_hides_staged_files(repo, method):
    put(repo, {"keys/k": "canary 1", "a.dat": "canary 2", "b.dat": "canary 3", "lost.dat": "canary 4"})
    one = first(
        repo,
        """mv keys moved; ln -s moved keys; ln a.dat alias; rm b.dat; mkdir -p x/y
        echo canary 5 > x/y/new.dat; echo canary 6 > x/absolute""",
        staging=method,
    )
    (repo / "lost.dat").unlink()
    put(repo, {"hosts.dat": "canary 7"})
    look = "grep -rhs canary . | sort -u"
    hiding = policy(hide=["*.dat", "./keys", f"{repo}/x/absolute"])
    hidden = fumehood.run(f"mv x z; rm keys; {look}; git add -A && echo added", hiding, continues=one)
    assert hidden.stdout == "added\n", hidden.stderr
    shown = fumehood.run(look, continues=hidden.sandbox_id)
    assert shown.stdout.split()[1::2] == ["1", "2", "4", "5", "6"]


@METHODS
def test_what_the_first_run_could_not_see_stays_unseen(repo, method):
    put(
        repo, {".env": "API_TOKEN=fake-canary-1\n", "sub/.env": "API_TOKEN=fake-canary-2\n", "list": "canary"}
    )
    git(repo, "remote", "add", "origin", "https://me:fake-canary@example.test/r")
    one = first(repo, "grep canary sub/.env; touch one", staging=method, hide=["list"], read=["sub/.env"])
    two = then(one, "git add -A; git commit -qm Two; ! grep -rs canary .")
    sh("rm -rf .git sub .env", repo)
    before = tree(repo)
    three = then(two, "git log -1; ! grep -rs canary .")
    assert not {".env", "list", "sub/.env", ".git/config"} & changed(three).keys() and tree(repo) == before
