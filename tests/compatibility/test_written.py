"""Files that users wrote for an earlier release mean the same today."""

import json
from datetime import datetime

import msgspec
import pytest

import fumehood

pytestmark = pytest.mark.once
REFUND = {"amount": 20, "order": "17", "reason": "late"}


@pytest.mark.parametrize("name", ["policy.toml", "policy.json"])
def test_a_policy_with_every_key_keeps_its_hash(samples, facts, name):
    # The hash covers the folder where the policy's commands run, so put that back to where it was.
    loaded = msgspec.json.encode(fumehood.Policy.load(samples / "written" / name))
    moved = loaded.replace(bytes(samples / "written"), b"/srv/written")
    assert msgspec.json.decode(moved, type=fumehood.Policy).digest() == facts["policy_hash"]


@pytest.mark.parametrize(
    ("action", "resource", "body", "at", "effect", "rule"),
    [
        ("http:POST", "shop/v1/refunds", REFUND, "12:00", "allow", "refunds"),
        ("http:POST", "shop/v1/refunds", REFUND | {"note": "x"}, "12:00", "deny", None),
        ("http:POST", "shop/v1/refunds", REFUND | {"amount": 51}, "12:00", "deny", "late-refunds"),
        ("postgres:select", "db/app.users", None, "06:00", "allow", "database"),
        ("postgres:select", "db/app.users", None, "02:00", "deny", "maintenance"),
        ("git:push", "code/app/refs/heads/main", None, "12:00", "ask", "pushes"),
    ],
)
def test_a_policy_decides_as_it_did(samples, action, resource, body, at, effect, rule):
    written = json.loads((samples / "written/policy.json").read_text())
    del written["deciders"], written["include"], written["network"]["ca_file"]  # these name other files
    with fumehood.Guard(fumehood.Policy.from_dict(written)) as guard:
        moment = datetime.fromisoformat(f"2025-01-06T{at}:00Z")  # a Monday
        decision = guard.check(action, resource, body and {"json": body}, at=moment)
    assert (decision.effect, decision.rule) == (effect, rule)


def test_a_compose_file_still_runs(samples, data):
    (samples / "written/out").mkdir()
    assert data("compose", samples / "written/compose.toml")["status"] == "finished"
    assert (samples / "written/out/received").read_text() == "hello\n"


def test_a_case_file_still_tells_a_sandbox_from_none(samples, data):
    cases = samples / "written/cases.json"
    reports = data("probe", "--cases", cases, "--runtime", "fumehood", "--runtime", "none", status=1)
    assert [report["cases"][0]["outcome"] for report in reports] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("policy.toml", ["explain", "--policy"]),
        ("policy.json", ["explain", "--policy"]),
        ("compose.toml", ["compose"]),
        ("cases.json", ["probe", "--cases"]),
    ],
)
def test_a_newer_file_is_refused_for_its_version_and_not_its_keys(samples, refused_as_newer, name, command):
    file = samples / "written" / name
    text = file.read_text().replace("version = 1\n", "novel = 1\nversion = 2\n")
    file.write_text(text.replace('"version": 1', '"novel": 1, "version": 2'))
    refused_as_newer(file, *command, file)
