import json
from pathlib import Path

import pytest

import fumehood
from fumehood import DeniedError, FumehoodError, Policy, Sandbox, Store

SECRET = "fake-secret-value-123"


def types(text):
    return [json.loads(line)["type"] for line in text.splitlines()]


def test_a_real_log_verifies_and_no_changed_copy_does(cli, tmp_path):
    log = Path(fumehood.run("echo hello").audit_log)
    assert types(log.read_text()) == ["sandbox.start", "exec.start", "exec.finish", "sandbox.end"]
    assert cli("audit", "last").stdout == log.read_text()
    (tmp_path / "key").write_text(cli("key").stdout)
    elsewhere = {"FUMEHOOD_HOME": tmp_path / "other"}
    assert cli("verify", "--key", tmp_path / "key", log, env=elsewhere).returncode == 0
    a, b, c, d = log.read_text().splitlines(keepends=True)
    assert cli("verify", "-", input=a + b + c + d).returncode == 0
    for changed in (a + b.replace("hello", "hullo") + c + d, a + c + b + d, a + b + c, b + c + d):
        assert cli("verify", "-", input=changed).returncode == 1


def test_events_are_streamed_as_they_happen_and_equal_the_log(tmp_path, eventually):
    copy = tmp_path / "events"
    with Sandbox(events=copy) as box:
        process = box.start("sleep 60")
        eventually(lambda: "exec.start" in copy.read_text())
    assert copy.read_bytes() == Path(process.wait().audit_log).read_bytes()


def test_the_events_flag_keeps_a_copy_that_verifies_when_the_log_is_not_kept(cli, fh, tmp_path):
    (tmp_path / "p.toml").write_text('[audit]\nkeep = "never"\n')
    assert fh("--policy", tmp_path / "p.toml", "--events", tmp_path / "e", "--", "true").returncode == 0
    assert Store().list() == []
    assert cli("verify", tmp_path / "e").returncode == 0


def test_ls_and_show_tell_of_a_run(cli):
    with Sandbox(labels={"task": "42"}) as box:
        result = box.run("exit 3")
        assert [row["status"] for row in json.loads(cli("ls", "--json").stdout)] == ["running"]
    assert box.id in cli("ls").stdout
    shown = json.loads(cli("show", box.id[:8], "--json").stdout)
    assert (shown["status"], shown["labels"]) == ("finished", {"task": "42"})
    assert json.loads(cli("show", result.id, "--json").stdout)["exit_code"] == 3


def test_another_process_cancels_one_command_and_then_the_sandbox(cli):
    with Sandbox() as box:
        first, second = box.start("sleep 60"), box.start("sleep 60")
        assert cli("cancel", first.id).returncode == 0
        assert (first.wait(10).status, second.poll()) == ("cancelled", None)
        assert cli("cancel", "last").returncode == 0
        assert second.wait(10).status == "cancelled"
    assert box.events()[-1]["reason"] == "cancelled"


def test_prune_removes_finished_logs_and_spares_a_running_sandbox(cli):
    old = fumehood.run("true")
    with Sandbox() as box:
        assert json.loads(cli("prune", "--json").stdout) == {"removed": []}
        assert json.loads(cli("prune", "--older-than", "0s", "--json").stdout)["removed"] == [old.sandbox_id]
        assert [row["id"] for row in Store().list()] == [box.id]


@pytest.mark.parametrize(
    ("keep", "command", "kept"),
    [
        ("always", "true", True),
        ("never", "false", False),
        ("failures", "true", False),
        ("failures", "false", True),
    ],
)
def test_keep_decides_whether_the_log_stays(fumehood_home, keep, command, kept):
    result = fumehood.run(command, Policy.from_dict({"audit": {"keep": keep}}))
    assert (result.audit_log is not None) == kept
    assert [str(log) for log in fumehood_home.glob("logs/*")] == [result.audit_log] * kept


def test_a_failed_set_up_is_logged_and_sealed(cli, tmp_path):
    with pytest.raises(FumehoodError, match="missing"):
        Sandbox(workspace=tmp_path / "missing")
    (row,) = Store().list()
    assert row["status"] == "refused"
    assert types(Path(row["audit_log"]).read_text()) == ["setup.failed", "sandbox.end"]
    assert cli("verify", row["audit_log"]).returncode == 0


def test_a_denial_is_logged(workspace):
    with Sandbox(Policy.from_dict({"filesystem": {"mode": "read-only"}}), workspace) as box:
        box.write_file("/tmp/f", "allowed")
        with pytest.raises(DeniedError):
            box.write_file("f", "refused")
        (event,) = [event for event in box.events() if event["type"] == "decision"]
    assert (event["action"], event["effect"]) == ("file:write", "deny")
    assert not (workspace / "f").exists()


@pytest.mark.parametrize("source", ["set", "pass", "command"])
def test_no_environment_value_reaches_the_log_even_from_argv(monkeypatch, source):
    monkeypatch.setenv("TOKEN", SECRET)
    table = {"set": {"set": {"TOKEN": SECRET}}, "pass": {"pass": ["TOKEN"]}, "command": {}}[source]
    with Sandbox(Policy.from_dict({"env": table})) as box:
        env = {"TOKEN": SECRET} if source == "command" else None
        result = box.run(f"mkdir {SECRET}; echo $TOKEN", env=env)
        box.run(["echo", f"--token={SECRET}"], cwd=SECRET)
    assert result.stdout == f"{SECRET}\n"
    log = Path(result.audit_log).read_text()
    assert SECRET not in log
    assert "--token=[redacted]" in log
