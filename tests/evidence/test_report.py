"""`fumehood report`, on the logs of real runs, and in a real browser."""

import html
import json
import random
import re
import tomllib
from pathlib import Path

import browser
import pytest
from servers import HttpServer

import fumehood
from fumehood.errors import DeniedError, FumehoodError
from fumehood.evidence.audit import AuditLog
from fumehood.evidence.report.digest import LogDigest
from fumehood.evidence.report.page import page
from fumehood.evidence.verify import Verification

POLICY = """
rules = [
  { name = "reads", effect = "allow", action = "tool:call", resource = "read" },
  { name = "payments", effect = "ask", action = "tool:call", resource = "pay" },
]
budgets = [{ name = "calls", action = "tool:call", max = 7 }]
"""


@pytest.fixture
def report(cli):
    def words(id="last"):
        done = cli("report", id)
        assert (done.returncode, done.stderr) == (0, "")
        return browser.Document(done.stdout).text

    return words


def test_a_run_has_its_verdict_commands_and_an_attestation_that_verifies(cli, workspace, tmp_path):
    fumehood.run(["sh", "-c", "exit 3"], workspace=workspace)
    assert cli("report", "last", "-o", tmp_path / "page.html").stdout == ""
    content = (tmp_path / "page.html").read_text()
    text = browser.Document(content).text
    for words in ("Finished with 1 failed command", "The log verifies", "sh -c 'exit 3'", "enforced, ABI"):
        assert words in text
    (tmp_path / "envelope").write_text(html.unescape(re.search("<pre>(.*)</pre>", content)[1]))
    assert cli("verify", tmp_path / "envelope").returncode == 0
    assert (tmp_path / "page.html").stat().st_mode & 0o077 == 0
    assert cli("report", "last", "--questionnaire").stdout.startswith("#")


def test_a_changed_or_cut_log_is_not_vouched_for(report, workspace):
    log = Path(fumehood.run(["echo", "first"], workspace=workspace).audit_log)
    whole = log.read_bytes()
    log.with_name("sb_0.jsonl").write_bytes(whole)
    assert f"it is the log of {log.stem}" in report("sb_0")
    log.with_name("sb_0.jsonl").unlink()
    log.write_bytes(whole.replace(b'"first"', b'"other"'))
    text = report()
    assert "Do not rely on this log" in text and "Line 3" in text and "There is none" in text
    log.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    text = report()
    assert "Lost" in text and "The log does not verify" in text


def test_running_and_refused_sandboxes_say_so(report, fh, workspace):
    with fumehood.Sandbox(workspace=workspace) as box:
        box.run(["true"])
        text = report(box.id)
    assert "Still running" in text and "not sealed yet" in text
    assert fh("--read", workspace / "missing", "--", "true").returncode == 125
    text = report()
    assert "Refused: nothing ran" in text and "Remedy" in text


def test_a_running_log_that_was_changed_is_not_called_merely_unsealed(report, workspace):
    with fumehood.Sandbox(workspace=workspace) as box:
        box.run(["echo", "first"])
        log = Path(fumehood.Store().audit_log(box.id))
        log.write_bytes(log.read_bytes().replace(b'"first"', b'"other"'))
        text = report(box.id)
    assert "Do not rely on this log" in text and "chain is broken" in text and "not sealed yet" not in text


def test_no_denials_does_not_vouch_for_file_access(report, fh, outside):
    assert fh("--", "ls", outside).returncode
    assert "Refused file access is counted only with --watch" in report()


def test_a_guard_has_denials_approvals_and_budgets(report, tmp_path):
    (tmp_path / "policy.toml").write_text(POLICY)
    with fumehood.Guard(tmp_path / "policy.toml", on_ask=lambda _: (True, "it was agreed")) as guard:
        for name in ("read", "read", "pay"):
            guard.authorize("tool:call", name)
        with pytest.raises(DeniedError) as denied:
            guard.authorize("tool:call", "erase")
    text = report(guard.id)
    for words in (
        "with 1 denial",
        denied.value.remedy.split("\n")[-1],
        "it was agreed",
        "3 of 7",
        "no process was confined",
    ):
        assert words in text


def test_staged_changes_are_listed_until_they_are_applied(report, fh):
    fh("--mode", "staged", "--", "sh", "-c", "echo private | rev > $0.txt", "new")
    id = fumehood.Store().show("last")["id"]
    text = report(id)
    assert "addednew.txt" in text and "etavirp" not in text
    fumehood.Store().apply(id)
    assert "They were applied" in report(id)
    text = report()
    assert "The changes were applied" in text and "new.txt" in text


def test_a_conflict_has_its_paths_and_a_discard_is_told_from_an_apply(report, workspace):
    policy = fumehood.Policy.from_dict({"filesystem": {"mode": "staged"}})
    id = fumehood.run("echo ours | tee one.txt two.txt", policy=policy, workspace=workspace).sandbox_id
    (workspace / "one.txt").write_text("theirs")
    store = fumehood.Store()
    with pytest.raises(fumehood.ConflictError):
        store.apply(id)
    assert "since the run began:one.txt" in report()
    store.apply(id, paths=["two.txt"])
    store.discard(id)
    text = report(id)
    assert "Applied: 1. The rest were discarded" in text and "since the run began:one.txt" in text


def test_a_rule_to_paste_is_valid_toml_whatever_comes_before_it(cli):
    rules = [{"effect": "deny", "action": "tool:call"}]
    name = 'a"\n[[rules]]<b>' + "x" * 700
    with fumehood.Guard(fumehood.Policy.from_dict({"rules": rules})) as guard, pytest.raises(DeniedError):
        guard.authorize("tool:call", name)
    block = re.search('<div class="rule">(.*?)</div>', cli("report", "last").stdout)[1]
    pasted = "\n".join(map(html.unescape, re.findall("<code>(.*?)</code>", block)))
    assert tomllib.loads(pasted) == {
        "rules": [{"effect": "allow", "action": "tool:call", "resource": [name]}]
    }


def test_a_shared_budget_that_another_run_spent_is_shown_to_have_refused_this_one(report):
    budget = {"name": "team", "action": "tool:call", "max": 1, "scope": "shared"}
    policy = fumehood.Policy.from_dict(
        {"rules": [{"effect": "allow", "action": "tool:call"}], "budgets": [budget]}
    )
    with fumehood.Guard(policy) as guard:
        guard.authorize("tool:call", "pay")
    with fumehood.Guard(policy) as guard, pytest.raises(DeniedError):
        guard.authorize("tool:call", "pay")
    assert "teamrefused 1 call It allows 1 and has spent 1." in report(guard.id)


def test_an_approved_call_has_its_outcome_and_a_failed_one_is_no_denial(report, fumehood_home):
    log = AuditLog(str(fumehood_home), "sb_0123456789abcdef", keep="always")
    log.append("sandbox.start", mode="read-write")
    call = {"action": "http:POST", "resource": "api/refunds"}
    for id in ("ap_1", "ap_2"):
        for status in ("asked", "approved"):
            log.append("approval", id=id, status=status, **call)
    allow = log.append("decision", effect="allow", approval="ap_1", **call)
    log.append("decision", effect="deny", outcome="failed", of=allow, reason="it broke off", **call)
    log.append("decision", effect="deny", approval="ap_2", reason="over a budget", **call)
    log.append("decision", effect="deny", code="upstream_failed", **call)  # as earlier releases wrote it
    log.append("decision", effect="deny", outcome="withdrawn", code="not_approved", **call)
    log.seal("sha256:0", failed=True, reason="closed")
    text = report()
    assert "1 Withdrawn" in text
    assert "Finished with 1 denial; 2 calls failed and may have taken effect" in text
    assert "approvedfailed, and may have taken effectit broke off" in text
    assert "approvedrefusedover a budget" in text


def test_a_bad_output_path_is_refused_and_harms_nothing(cli, workspace):
    log = Path(fumehood.run(["true"], workspace=workspace).audit_log)
    whole = log.read_bytes()
    for path in (log, workspace / "missing" / "page.html"):
        done = cli("report", "last", "-o", path)
        assert done.returncode == 125 and "remedy" in done.stderr
    assert log.read_bytes() == whole


@pytest.mark.once
def test_a_huge_log_gives_a_small_page_that_counts_what_it_left_out(cli, fumehood_home):
    log = AuditLog(str(fumehood_home), "sb_0123456789abcdef", keep="always")
    log.append("sandbox.start", mode="guard")
    for number in range(100_000):
        effect = "deny" if number % 10 == 9 else "allow"
        log.append("decision", action="tool:call", resource=f"item/{number}", effect=effect)
    log.seal("sha256:0", failed=True, reason="closed")
    content = cli("report", "last").stdout
    assert len(content) < 400_000
    for words in ("The log verifies", "10,000 denials", "9,800 more denials", "item/0<", "item/99999<"):
        assert words in content
    shown = sum(map(int, re.findall("\N{MULTIPLICATION SIGN}(9)<", content))) + content.count(">denied<")
    assert f"Left out here: {100_000 - shown:,} events" in content


@pytest.mark.once
def test_any_value_in_any_field_still_gives_a_page(workspace, tmp_path):
    fumehood.run(["true"], workspace=workspace)
    events = fumehood.Store().events("last")
    call = {"time": "", "action": "a", "resource": "r", "rule": "n", "id": "x"}
    budget = {"name": "b", "spent": 1, "max": 2, "window": 60, "scope": "shared"}
    events[2:2] = [
        call | {"type": "decision", "budgets": [budget]},
        call | {"type": "approval", "status": ""},
    ]
    odd = [None, True, 0, -1, 1e308, 10**30, "nan", "inf", "<img>\u202e", [], [[]], {}, {"<img>": 1}]
    chance = random.Random(6)

    def spoiled(value):
        if chance.random() < 0.1:
            return chance.choice(odd)
        if isinstance(value, dict):
            return {name: spoiled(item) for name, item in value.items()}
        return list(map(spoiled, value)) if isinstance(value, list) else value

    for _ in range(200):
        (tmp_path / "log").write_text("".join(json.dumps(spoiled(event)) + "\n" for event in events))
        with open(tmp_path / "log", "rb") as file:
            log = LogDigest(file, False)
        content = page(
            "sb_0", "finished", log, Verification(True), chance.choice([{}, FumehoodError("no")]), None
        )
        assert "<img" not in content and "\u202e" not in content


@pytest.mark.once
def test_hostile_text_stays_text_in_a_browser(need, cli, fh, tmp_path):
    chromium, file, server = need("chromium"), tmp_path / "page.html", HttpServer(host="127.0.0.1")
    try:
        markup = f'"></code></pre><img src={server.url}/seen><script>document.write(6*7+"!")</script>'
        name = "<img src=x onerror=alert(1)>\u202egpj.\x1b[2J\n\u200b\u3164"
        folder = tmp_path / "<iframe>"
        folder.mkdir()
        options = ("--mode", "staged", "--label", f"note={markup}")
        assert fh(*options, "--", "sh", "-c", 'touch "$0"', name, markup, cwd=folder).returncode == 0
        assert cli("report", "last", "-o", file).returncode == 0
        content = file.read_text()

        seen = browser.load(chromium, file)
        assert not seen.tags & {"img", "script", "iframe", "a", "link"}
        assert seen.attributes <= {"lang", "charset", "http-equiv", "content", "name", "class"}
        assert f"note={markup}" in seen.text and str(folder) in seen.text
        assert r"added<img src=x onerror=alert(1)>\u202egpj.\x1b[2J\n\u200b\u3164" in seen.text
        assert not set(seen.text) & set("\u202e\x1b\u200b\u3164")
        assert seen.console == []  # so the policy accepts the style sheet

        file.write_text(content.replace("<main>", markup))  # as if escaping had failed
        seen = browser.load(chromium, file)
        assert seen.console and "42!" not in seen.text and server.targets == []

        file.write_text(markup)  # the control: with neither defence, the markup acts
        assert "42!" in browser.load(chromium, file).text and server.targets == ["/seen"]
    finally:
        server.close()
