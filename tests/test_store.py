import json
import os
import pty
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from fumehood import FumehoodError, Store
from fumehood.evidence import retention, summary
from fumehood.evidence.audit import AuditLog
from fumehood.evidence.retention import prune_if_due
from fumehood.evidence.state import state_folder, take_cancellations
from fumehood.model import Limit

DAY = 86400


def running(name, keep="always", argv=("make", "a b")):
    log = AuditLog(state_folder(), f"sb_{name}", keep=keep)
    log.append("sandbox.start", workspace="/repo", mode="read-only", labels={"type": "exec.start"})
    log.append("exec.start", id=f"ex_{name}", argv=argv)
    return log


def finished(name, days_ago=0, **options):
    log = running(name, **options)
    log.append("exec.finish", id=f"ex_{name}", status="exited", exit_code=3, limits={"cpus": Limit(2, "v2")})
    log.seal("hash", failed=True, reason="closed")
    age(log.path, days_ago)
    return Path(log.path)


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def statuses():
    return {row["id"]: row["status"] for row in Store().list()}


def test_list_gives_the_latest_first_with_its_outcome():
    finished("b")
    finished("a")
    latest, earlier = json.loads(json.dumps(Store().list()))
    assert (latest["id"], earlier["id"]) == ("sb_a", "sb_b")
    assert (latest["status"], latest["command"], latest["exit_code"]) == ("finished", ["make", "a b"], 3)


def test_sandbox_is_running_until_its_supervisor_is_killed_and_then_lost():
    program = (
        "import sys; from fumehood.evidence.audit import AuditLog;"
        "AuditLog(sys.argv[1], 'sb_1', keep=1).append('sandbox.start'); print(flush=True); input()"
    )
    argv = [sys.executable, "-c", program, state_folder()]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        assert statuses() == {"sb_1": "running"}
        supervisor.kill()
    assert statuses() == {"sb_1": "lost"}


def test_refused_sandbox_shows_its_error():
    log = AuditLog(state_folder(), "sb_1", keep="always")
    log.append("setup.failed", error="no cgroup", remedy="delegate one")
    log.seal("hash", failed=True)
    assert Store().show("last").items() >= {"status": "refused", "error": "no cgroup"}.items()


def test_damaged_logs_do_not_hide_the_others(cli):
    logs = finished("good").parent
    (logs / "sb_noise.jsonl").write_bytes(b"\xff[1]\n" * 9)
    (logs / "sb_types.jsonl").write_text('{"type":"x","time":"1","workspace":[1],"labels":4}\n')
    (logs / "sb_folder.jsonl").mkdir()
    (logs / "notes.txt").touch()
    assert statuses().items() >= {"sb_good": "finished", "sb_noise": "damaged"}.items()
    assert "sb_good" in cli("ls").stdout
    assert Store().show("last")["id"] == "sb_good"
    assert Store().show("sb_noise")["status"] == "damaged"
    with pytest.raises(FumehoodError, match="line 1"):
        Store().events("sb_noise")


def test_ids_are_unique_prefixes_commands_or_last():
    early = running("aa1")
    finished("aa2")
    finished("bb")
    early.seal("hash", failed=False)
    store = Store()
    assert store.show("last")["id"] == store.show("sb_b")["id"] == store.show("ex_b")["sandbox_id"] == "sb_bb"
    assert store.show("ex_aa2")["exit_code"] == 3
    assert store.events("ex_bb") == store.events("sb_bb")


@pytest.mark.parametrize(
    ("id", "error"),
    [
        ("sb_a", "ambiguous"),
        ("ex_a", "ambiguous"),
        ("sb_z", "no sandbox"),
        ("ex_z", "no sandbox"),
        ("sb_" + "a" * 999, "no sandbox"),
        ("sb_/../x", "not an ID"),
        ("", "not an ID"),
    ],
)
def test_bad_id_gets_a_clear_error(id, error):
    finished("a1")
    finished("a2")
    with pytest.raises(FumehoodError, match=error) as refusal:
        Store().show(id)
    assert refusal.value.remedy


def test_show_reads_only_the_ends_of_a_large_log_and_says_so(monkeypatch):
    log = running("1")
    for number in range(100):
        log.append("exec.start", id=f"ex_n{number:03}", argv=["true"])
    log.seal("hash", failed=False)
    assert (len(Store().show("last")["commands"]), Store().show("last")["partial"]) == (101, False)
    monkeypatch.setattr(summary, "WINDOW", 1000)
    shown = Store().show("last")
    ids = [command["id"] for command in shown["commands"]]
    assert (shown["partial"], ids[0], ids[-1], "ex_n050" in ids) == (True, "ex_1", "ex_n099", False)
    assert Store().show("ex_n050")["argv"] == ["true"]


def test_cancel_waits_for_the_command_or_the_sandbox(eventually):
    log, ids = running("1"), {"sb_1", "ex_1"}
    with ThreadPoolExecutor() as pool:
        for target, end in (
            ("ex_1", lambda: log.append("exec.finish", id="ex_1", status="cancelled")),
            ("sb_1", lambda: log.seal("hash", failed=True, reason="cancelled")),
        ):
            waiting = pool.submit(Store().cancel, target)
            assert eventually(lambda: take_cancellations(state_folder(), ids)) == [target]
            assert not waiting.done()
            end()
            assert waiting.result()["was_running"]
    assert not Store().cancel("sb_1")["was_running"]
    assert take_cancellations(state_folder(), ids) == []


def test_cancel_that_is_not_answered_is_an_error():
    log = running("1")
    with pytest.raises(FumehoodError, match="still running"):
        Store().cancel("last", timeout=0.05)
    log.seal("hash", failed=False)


def test_prune_goes_by_each_logs_keep_or_by_age_and_spares_the_running():
    finished("expired", 3, keep=2.0 * DAY)
    finished("fresh", 1, keep=2.0 * DAY)
    finished("always", 99)
    finished("failure", 99, keep="failures")
    log = running("live", keep="never")
    age(log.path, 99)
    assert Store().prune() == ["sb_expired"]
    assert sorted(Store().prune("7d")) == ["sb_always", "sb_failure"]
    assert Store().prune(0) == ["sb_fresh"]
    assert statuses() == {"sb_live": "running"}
    log.seal("hash", failed=False)


def test_background_pruning_works_once_an_hour(fumehood_home):
    first = finished("1", 1, keep=60.0)
    prune_if_due(state_folder())
    second = finished("2", 1, keep=60.0)
    prune_if_due(state_folder())
    assert (first.exists(), second.exists()) == (False, True)
    age(fumehood_home / "pruned", 0.1)
    prune_if_due(state_folder())
    assert not second.exists()


def test_pruning_that_is_cut_short_goes_on_where_it_stopped():
    kept = [finished(f"a{number}") for number in range(retention.STEP)]
    expired = finished("b", 1, keep=60.0)
    prune_if_due(state_folder(), leaving=lambda: True)
    assert expired.exists()
    prune_if_due(state_folder(), leaving=lambda: True)
    assert not expired.exists()
    assert all(path.exists() for path in kept)


def test_audit_output_verifies_here_and_elsewhere_until_it_is_edited(cli, tmp_path):
    path, copy, key = finished("1"), tmp_path / "copy", tmp_path / "key"
    elsewhere = {"FUMEHOOD_HOME": tmp_path / "elsewhere"}
    copy.write_text(cli("audit", "last").stdout)
    assert copy.read_text() == cli("audit", "ex_1", "--json").stdout == path.read_text()
    assert cli("verify", copy).returncode == 0
    assert cli("verify", copy, env=elsewhere).returncode == 1
    for form in ([], ["--json"]):
        key.write_text(cli("key", *form).stdout)
        assert cli("verify", "--key", key, copy, env=elsewhere).returncode == 0
    edited = cli("verify", "-", "--json", input=copy.read_text().replace("make", "fake"))
    assert (edited.returncode, json.loads(edited.stdout)["line"]) == (1, 3)
    for unusable in (["missing"], ["--key", copy, copy]):
        refused = cli("verify", *unusable)
        assert (refused.returncode, "remedy" in refused.stderr) == (1, True)


def test_commands_print_json_and_refuse_bad_input(cli):
    finished("1")
    assert json.loads(cli("ls", "--json").stdout) == Store().list()
    assert json.loads(cli("show", "last", "--json").stdout) == Store().show("last")
    assert json.loads(cli("cancel", "last", "--json").stdout)["was_running"] is False
    assert cli("prune", "--older-than", "soon").returncode == 125
    assert json.loads(cli("prune", "--older-than", "0s", "--json").stdout) == {"removed": ["sb_1"]}
    assert cli("show", "last").returncode == 125


@pytest.mark.parametrize("args", [["ls"], ["show", "last"], ["audit", "last"], ["audit", "last", "--json"]])
def test_control_characters_in_a_log_do_not_reach_the_terminal(args):
    finished("1", argv=["make", "\x07\x9b"])
    ours, theirs = pty.openpty()
    output = b""
    with subprocess.Popen([sys.executable, "-m", "fumehood", *args], stdout=theirs) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert (process.returncode, b"make" in output) == (0, True)
    assert not {"\x07", "\x9b"} & set(output.decode())
