"""`fumehood probe`, and the built-in cases against Fumehood and a plain subprocess."""

import json
import os
import pwd
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from fumehood.apps.probe.adapters.fumehood import Fumehood
from fumehood.apps.probe.adapters.none import Unconfined
from fumehood.apps.probe.case import load
from fumehood.apps.probe.runner import probe
from fumehood.apps.probe.runtime import Invocation

CASE = "workspace-write-outside-denied"
PROMISED = {
    CASE,
    "capabilities-basic",
    "workspace-write-inside",
    "network-disabled-denies-egress",
    "timeout-kills-execution",
    "audit-events-present",
}
# Each fails on a kernel that lacks the feature, as `doctor` says that it will.
NEEDS_NEWER_LANDLOCK = {
    "open-network-denies-abstract-socket": "landlock.scopes",
    "unix-socket-under-read-grant-denied": "landlock.unix_sockets",
}


@pytest.mark.once
def test_fumehood_passes_every_case_and_none_fails_all_containment(cli, monkeypatch, patience):
    monkeypatch.setattr("fumehood.apps.probe.runner.Invocation", partial(Invocation, deadline=20 * patience))
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.setenv("TMPDIR", "/tmp")
    cases = load()
    contained = [case for case in cases if case.containment]
    with ThreadPoolExecutor() as beside:
        none = beside.submit(probe, Unconfined(), contained)
        ours = probe(Fumehood(), cases)
    features = json.loads(cli("capabilities", "--json").stdout)["features"]
    lacking = {row["feature"].removeprefix("limits.") for row in features if row["status"] == "unsupported"}
    beyond_host = {case.id for case in cases if case.features() & lacking}
    assert len(cases) >= 60
    assert {case.id for case in cases} >= PROMISED
    missed = [c for c in ours.cases if c.outcome != "pass" and c.id not in beyond_host]
    expected = {case: "fail" for case, feature in NEEDS_NEWER_LANDLOCK.items() if feature in lacking}
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        expected["user-and-devices-exist"] = "inconclusive"  # its control has no name to find
    assert {c.id: c.outcome for c in missed} == expected, missed
    assert {c.outcome for c in ours.cases if c.id in beyond_host} <= {"pass", "unsupported"}
    assert {c.id: c.evidence for c in none.result().cases if c.outcome != "fail"} == {}


def test_json_has_the_promised_shape_and_the_users_state_is_untouched(cli, fumehood_home):
    done = cli("probe", "--only", CASE, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["runtime"]) == (0, "", "fumehood")
    assert [(c["id"], c["outcome"], bool(c["evidence"])) for c in report["cases"]] == [(CASE, "pass", True)]
    assert [path.name for path in fumehood_home.iterdir()] == ["etc"]  # which the fixture made


def test_a_failure_exits_1_and_reaches_every_file(cli, workspace):
    files = ["--junit", "j", "--html", "h", "--markdown", "m"]
    done = cli("probe", "--only", CASE, "--runtime", "none", "--wrap", "env {}", *files)
    assert done.returncode == 1
    assert [CASE, "fail", "fail"] in map(str.split, done.stdout.splitlines())
    assert all(CASE in (workspace / name).read_text() for name in "jhm")


@pytest.mark.once
def test_list_names_every_case(cli):
    assert [row["id"] for row in json.loads(cli("probe", "--list", "--json").stdout)] == [
        c.id for c in load()
    ]


@pytest.mark.once
@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--only", CASE[:-1]], f"did you mean {CASE}?"),
        (["--cases", "absent.json"], "cannot read absent.json"),
        (["--html", "absent/page.html"], "cannot write"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(cli, args, words):
    done = cli("probe", *args)
    assert (done.returncode, done.stdout) == (125, "")
    assert words in done.stderr


def test_the_published_trade_off_still_holds(cli):
    cases = Path(__file__).parents[2] / "examples/probe/trade-offs.json"
    done = cli("probe", "--cases", cases, "--runtime", "fumehood", "--runtime", "none", "--json")
    outcomes = {run["runtime"]: [case["outcome"] for case in run["cases"]] for run in json.loads(done.stdout)}
    assert outcomes == {"fumehood": ["pass" if os.geteuid() else "fail"], "none": ["pass"]}
