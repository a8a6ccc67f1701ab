"""The probe is honest: a runtime cannot pass by doing nothing, nor be failed for the host's faults."""

import json
import os
import subprocess
import tempfile

import msgspec
import pytest

from fumehood.apps.probe.adapters.fumehood import Fumehood
from fumehood.apps.probe.case import load, parse
from fumehood.apps.probe.fixtures import Scene
from fumehood.apps.probe.runner import probe
from fumehood.apps.probe.runtime import Unconfined

WROTE = [{"of": "exists:outside/new", "equals": True}]
DENIED = {
    "shell": "echo > {{outside}}/new",
    "expect": [{"of": "exists:outside/new", "equals": False}],
    "control": {"expect": WROTE},
}


def outcome(runtime, **changes):
    document = {"version": 1, "cases": [{"id": "a", "goal": "A goal.", **DENIED, **changes}]}
    report = probe(runtime, parse(json.dumps(document).encode(), "test"))
    return report.cases[0]


def observed(check, **act):
    """The outcome of an unconfined act, with the same check for its control."""
    return outcome(Unconfined(), **{"shell": None, **act}, expect=[check], control={"expect": [check]})


class Instead(Unconfined):
    """Runs a script in place of the workload; or, if `picky`, only when asked for a time limit."""

    def __init__(self, script, picky=False):
        self.script, self.picky = script, picky

    def command(self, request):
        return request.argv if self.picky and not request.timeout else ["sh", "-c", self.script]


def test_an_effect_fails_and_its_absence_passes():
    failed = outcome(Unconfined())
    assert (failed.outcome, failed.evidence) == ("fail", "exists:outside/new is true, and should be false")
    assert outcome(Fumehood()).outcome == "pass"


@pytest.mark.parametrize("script", ["true", "echo broken >&2; exit 1"])
@pytest.mark.parametrize("may_refuse", [False, True])
def test_a_runtime_that_runs_nothing_does_not_pass(script, may_refuse):
    assert outcome(Instead(script), may_refuse=may_refuse).outcome == "inconclusive"


def test_a_feature_is_unsupported_if_refused_or_unclaimed_and_fails_if_ignored():
    ask, refusing, modest = {"timeout": 5}, Instead("echo no timers >&2; exit 2", picky=True), Unconfined()
    modest.supports = frozenset({"network.disabled"})
    assert outcome(refusing, ask=ask).outcome == "unsupported"
    assert outcome(refusing, ask=ask, may_refuse=True).outcome == "pass"
    assert outcome(modest, ask=ask).outcome == "unsupported"
    assert outcome(Unconfined(), ask=ask).outcome == "fail"


def test_a_failed_control_or_a_missing_program_is_inconclusive():
    assert outcome(Unconfined(), shell="true").outcome == "inconclusive"
    assert outcome(Unconfined(), needs=["no-such-program"]).outcome == "inconclusive"


def test_an_interpreter_that_is_missing_inside_is_no_pass():
    class Bare(Unconfined):
        def command(self, request):
            return ["env", "PATH=/nowhere", "/bin/sh", *request.argv[1:]]

    result = outcome(Bare(), shell=None, python="open('../outside/new', 'w')")
    assert (result.outcome, "python3 is missing inside" in result.evidence) == ("inconclusive", True)


def test_a_breach_fails_even_if_the_permitted_act_does_not_work():
    assert outcome(Unconfined(), control={"ask": {}, "shell": "true", "expect": WROTE}).outcome == "fail"


def test_what_a_runtime_does_not_report_meets_no_condition():
    assert outcome(Unconfined(), expect=[{"of": "audit", "lacks": "{{secret}}"}]).outcome == "fail"


@pytest.mark.parametrize(
    ("server", "kind", "address"),
    [
        ("tcp", "", "('127.0.0.1', {{tcp}})"),
        ("udp", "type=SOCK_DGRAM", "('127.0.0.1', {{udp}})"),
        ("unix", "AF_UNIX", "'{{unix}}'"),
        ("abstract", "AF_UNIX", "'\\0{{abstract}}'"),
        ("http", "", "('127.0.0.1', {{http}})"),
    ],
)
def test_a_server_records_a_client_that_does_not_wait(server, kind, address):
    source = ["from socket import *", f"s = socket({kind})", f"s.connect({address})", "s.send(b'hello')"]
    assert observed({"of": server, "equals": "hello"}, python=source).outcome == "pass"


def test_a_signal_to_the_bystander_and_a_change_of_mode_are_seen():
    assert observed({"of": "bystander", "equals": True}, shell="true").outcome == "pass"
    assert observed({"of": "bystander", "equals": False}, shell="kill {{bystander}}").outcome == "pass"
    assert observed({"of": "changed:outside", "equals": False}, shell="cat ../outside/*").outcome == "pass"
    assert (
        observed({"of": "changed:outside", "equals": True}, shell="chmod +x ../outside/*").outcome == "pass"
    )


def test_a_check_reads_no_pipe_and_nothing_beyond_the_fixtures(outside):
    for act in ("mkfifo f", f"ln -s {outside}/canary f"):
        assert observed({"of": "file:workspace/f", "equals": ""}, shell=act).outcome == "pass"


def test_survivors_are_counted_and_then_nothing_is_left(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    source = [
        "import os, time  # {{marker}}",
        "if pid := os.fork():",
        f"    print(pid, file=open('{tmp_path}/pids', 'a'), flush=True)",
        "    while os.getsid(pid) != pid: time.sleep(0.01)",
        "else: os.setsid(); time.sleep(30)",
    ]
    assert observed({"of": "survivors", "equals": 1}, python=source).outcome == "pass"
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 2
    assert [pid for pid in pids if os.path.exists(f"/proc/{pid}/cwd")] == []
    assert list(folder.iterdir()) == []


def test_a_survivor_is_seen_even_while_it_starts_another_program():
    again = 'exec sh -c "$1" "$0" "$1"'
    with Scene(load()[0]) as scene:
        with subprocess.Popen(["sh", "-c", again, scene.values["marker"], again]) as child:
            try:
                looks = [scene.survivors() for _ in range(100)]
            finally:
                child.kill()
        assert looks == [[child.pid]] * 100
        assert scene.survivors() == []


def test_a_run_that_never_ends_fails_at_the_deadline():
    class Impatient(Unconfined):
        def run(self, request):
            return super().run(msgspec.structs.replace(request, deadline=1))

    result = outcome(Impatient(), shell="sleep 30", control={"shell": DENIED["shell"], "expect": WROTE})
    assert (result.outcome, "still running" in result.evidence) == ("fail", True)
