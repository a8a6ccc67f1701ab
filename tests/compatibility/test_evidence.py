"""Logs, attestations and keys from an earlier release."""

import base64
import json
import os
import re

import pytest

import fumehood
from fumehood.evidence import envelope

pytestmark = pytest.mark.once
TYPES = {
    "run": {"exec.start", "exec.finish"},
    "guard": {"decision"},
    "apply": {"apply.start", "decision"},
    "compose": {"compartment.start"},
}


def statement(signed):
    return json.loads(base64.b64decode(signed["payload"]))


def holds(new, old):
    """Whether `new` has all that `old` has. Objects may gain keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], old[key]) for key in old)
    return new == old


@pytest.mark.parametrize("kind", TYPES)
def test_each_kind_of_log_verifies_with_the_public_key_alone(samples, facts, data, kind):
    id = facts["logs"][kind]
    log = samples / f"logs/{id}.jsonl"
    verdict = data("verify", "--key", samples / "public.pem", log)
    assert holds(verdict, {"valid": True, "sandbox_id": id, "events": log.read_bytes().count(b"\n")})


@pytest.mark.parametrize("kind", TYPES)
def test_each_kind_of_log_is_read_whole(state, facts, cli, kind):
    id, store = facts["logs"][kind], fumehood.Store()
    written = [json.loads(line) for line in (state / f"logs/{id}.jsonl").read_text().splitlines()]
    assert store.events(id) == written and TYPES[kind] <= {event["type"] for event in written}
    assert {row["id"]: row["status"] for row in store.list()}[id] == "finished"
    page = cli("report", id)
    assert page.returncode == 0 and written[-1]["policy_hash"] in page.stdout


def test_a_run_is_shown_with_its_command_and_labels(state, facts, cli, data):
    id = facts["logs"]["run"]
    command = ["sh", "-c", "echo out; echo err >&2"]
    assert holds(data("show", id), {"command": command, "exit_code": 0, "labels": {"job": "sample"}})
    assert cli("audit", id).stdout == (state / f"logs/{id}.jsonl").read_text()


def test_an_attestation_verifies_with_its_log(samples, facts, data):
    log = samples / f"logs/{facts['logs']['run']}.jsonl"
    command = "verify", "--key", samples / "public.pem", "--log", log, samples / "attestation.json"
    assert holds(data(*command), {"valid": True, "kind": "attestation", "status": "finished"})
    log.write_text(log.read_text().replace('"sample"', '"simple"'))
    assert not data(*command, status=1)["valid"]


def test_an_old_log_is_attested_as_it_was(samples, state, facts, data):
    then = statement(json.loads((samples / "attestation.json").read_text()))
    del then["predicate"]["fumehood"]["attested_by"]
    assert holds(statement(data("attest", facts["logs"]["run"])), then)


def test_an_old_key_still_seals(samples, state, cli, data):
    assert cli("key").stdout == (samples / "public.pem").read_text()
    assert data("verify", "--key", samples / "public.pem", data("run", "--", "true")["audit_log"])["valid"]


def test_a_result_keeps_its_fields(samples, data):
    then = json.loads((samples / "result.json").read_text())
    now = data("run", "--", "sh", "-c", "echo out; echo err >&2")
    for name in ("id", "sandbox_id", "elapsed_s", "audit_log", "warnings"):
        assert type(now[name]) is type(then.pop(name))
    assert now["usage"].keys() >= then.pop("usage").keys()
    assert all(now["limits"][name].keys() >= limit.keys() for name, limit in then.pop("limits").items())
    assert holds(now, then)


def test_a_newer_log_is_refused_and_outlives_its_keep(state, facts, refused_as_newer):
    id = facts["logs"]["run"]
    log, control = state / f"logs/{id}.jsonl", state / "logs/sb_control.jsonl"
    control.write_text(log.read_text())
    log.write_text(log.read_text().replace('{"schema":1,', '{"schema":2,'))
    refused_as_newer(log, "verify", log, status=1)
    for command in ("show", "audit", "attest", "report", "budgets"):
        refused_as_newer(log, command, id)
    for path in (log, control):
        os.utime(path, (0, 0))
    assert fumehood.Store().prune() == ["sb_control"] and log.exists()


def test_a_newer_attestation_is_refused(samples, state, refused_as_newer):
    file = samples / "attestation.json"
    newer = statement(json.loads(file.read_text())) | {"predicateType": "urn:fumehood:confinement:v2"}
    file.write_text(json.dumps(envelope.sign(json.dumps(newer).encode(), str(state))))
    refused_as_newer(file, "verify", file, status=1)


def test_a_newer_key_is_refused_and_not_replaced(state, refused_as_newer):
    key = state / "signing.key"
    key.write_text("fumehood key 2\n")
    refused_as_newer(key, "key")


def test_samples_name_no_real_place(samples):
    texts = [path.read_bytes() for path in samples.rglob("*") if path.is_file()]
    texts.append(base64.b64decode(json.loads((samples / "attestation.json").read_text())["payload"]))
    assert re.findall(rb"/(?:work/|root\b|tmp/|home/(?!sandbox))[\w/.-]*", b"\n".join(texts)) == []
