"""A tiny soak, and that its checks notice what they are there for."""

import importlib
import os
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

import fumehood
from fumehood.authority.amounts import Charge
from fumehood.authority.ledger import Ledger

ROOT = Path(__file__).parent.parent


def soak(*options):
    command = [sys.executable, "-m", "soak", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("soak.checks")


def call(checks, kind="own", number=1, decisions=1, authenticated=True):
    return checks.Call(kind, "sb_1", f"/{kind}/sb_1/{number}", decisions, authenticated)


@pytest.mark.timeout(300)
def test_a_tiny_soak_meets_every_fault_and_keeps_every_promise(need):
    need("curl")
    done = soak("--sandboxes=120", "--at-once=4", "--rounds=3", "--gateway-share=0.4", "--fault-every=5")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("120 sandboxes") and done.stdout.count("\nok ") == 11


@pytest.mark.once
def test_a_soak_without_faults_fails(need):
    need("curl")
    done = soak("--sandboxes=3", "--rounds=3", "--fault-every=100")
    assert done.returncode == 1
    assert "FAILED  enough worked" in done.stdout and "no fault of this kind: init" in done.stdout


def test_bad_options_are_named():
    done = soak("--gateway-share=2")
    assert done.returncode == 2 and "--gateway-share must be" in done.stderr


def test_each_arrival_needs_its_own_decision(checks):
    assert checks.undecided([call(checks), call(checks, decisions=2)]) == []
    assert checks.undecided([call(checks), call(checks)])
    assert checks.undecided([call(checks, decisions=0)])
    assert checks.undecided([call(checks, "forbidden")])
    assert checks.undecided([call(checks, authenticated=False)])


def test_a_call_over_a_budget_or_missing_from_the_ledger_is_noticed(checks, tmp_path):
    own, shared = ([call(checks, kind, n) for n in range(4)] for kind in ("own", "shared"))
    Ledger(str(tmp_path)).reserve([Charge("all", "shared", Decimal(9), None, Decimal(2))])
    assert checks.overspent(own[:3] + shared[:2], tmp_path, "all", 2) == []
    assert checks.overspent(own, tmp_path, "all", 2)
    assert checks.overspent(shared[:3], tmp_path, "all", 9)
    assert checks.overspent(shared[:2], tmp_path, "all", 1)


def test_growth_in_memory_or_descriptors_is_noticed(checks):
    def life(*sizes):
        return [checks.Holding(None, size, size, size) for size in sizes]

    assert checks.growth("launcher", life(10, 30, 31, 30)) == []
    assert checks.growth("launcher", life(10, 20, 30, 40))
    few, more = ({"launcher": held} for held in life(4, 5))
    assert checks.more_descriptors(few, few) == [] and checks.more_descriptors(few, more)


def test_only_the_very_process_that_was_seen_is_killed(checks):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        found = {process.pid: process for process in checks.descendants(child.pid)}
        assert os.getppid() not in found and os.getpid() not in found
        assert not found[child.pid]._replace(born=0).kill() and child.poll() is None
        assert found[child.pid].kill() and child.wait() == -9


@pytest.mark.cgroups
def test_a_sandboxs_cgroups_are_found_until_it_ends(checks):
    with fumehood.Sandbox() as box:
        assert checks.stray_cgroups({box.id})
    assert checks.stray_cgroups({box.id}) == []


def test_a_changed_log_is_noticed(checks, fumehood_home):
    whole, changed = (Path(fumehood.run("true").audit_log) for _ in range(2))
    changed.write_bytes(changed.read_bytes().replace(b'"exit_code":0', b'"exit_code":1'))
    sandboxes, [broken] = checks.take_logs(fumehood_home, Counter())
    assert sandboxes == {whole.stem, changed.stem} and changed.name in broken
