"""`approvals`, `approve` and `deny`, against questions that the test asks."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from questions import question_for
from terminal import Terminal

from fumehood import Policy, Sandbox, Store
from fumehood.cli.approval_text import describe
from fumehood.model import Action


@pytest.fixture
def ask(fumehood_home):
    with ExitStack() as stack:

        def start(resource="send_mail", shown=None):
            actions = [Action("tool:call", resource, {"args": {"to": ["a@example.test"]}})]
            question = question_for(fumehood_home, "sb_1", Policy(), actions, "mail", shown, {})
            return stack.enter_context(closing(question))

        yield start


@pytest.fixture
def follow():
    ours, theirs = os.openpty()
    command = [sys.executable, "-P", "-m", "fumehood", "approvals", "--follow"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        yield Terminal(ours), process
        process.kill()
    os.close(ours)
    os.close(theirs)


def test_calls_are_listed_and_answered_by_prefix(cli, ask):
    first, second = ask(), ask("pay")
    listed = json.loads(cli("approvals", "--json").stdout)
    assert [(row["id"], row["resource"]) for row in listed] == [(first.id, "send_mail"), (second.id, "pay")]
    assert cli("approve", first.id[:12], "--reason", "expected").returncode == 0
    assert json.loads(cli("deny", second.id, "--json").stdout)["approved"] is False
    assert (first.poll().approved, first.poll().reason, second.poll().approved) == (True, "expected", False)
    assert f"uid {os.getuid()}" in first.poll().by
    late = cli("approve", second.id)
    assert late.returncode == 125
    assert "already denied" in late.stderr


@pytest.mark.parametrize("words", [("approve", "last"), ("approve", "ap_"), ("approvals", "--follow")])
def test_nothing_approves_a_call_that_it_does_not_name(cli, ask, words):
    question = ask()
    result = cli(*words, input="y\n")
    assert result.returncode == 125
    assert "remedy" in result.stderr
    assert question.poll() is None


def test_a_request_is_shown_in_full_and_harmless(cli, ask):
    ask("a\x1b[2J\u202e\u3164\nb", {"diff": "+one\nApprove? [y/N]\r\n", "body": "x" * 50_000})
    out = cli("approvals").stdout
    assert "a\\x1b[2J\\u202e\\u3164\\nb" in out
    assert '    args.to: ["a@example.test"]\n' in out
    assert "      | +one\n      | Approve? [y/N]\\r\n" in out
    assert "x" * 50_000 in out


@pytest.mark.once
def test_no_text_in_a_request_reaches_the_left_edge(ask):
    ask()
    (request,) = Store().approvals()
    fields = {name: request[name] for name in request.__struct_fields__}
    text = st.text(st.sampled_from("a \n\r\x1b\x85\u2028\u200b界"), max_size=90)

    @given(text, text, text)
    def check(resource, key, value):
        chosen = {"actions": [Action("tool:call", resource, {key: [value]})], "shown": {key: value}}
        for line in describe(type(request)(**fields | chosen), 60).split("\n")[1:]:
            assert line.startswith("  ")
            assert line.isprintable()
            assert len(line) + line.count("界") <= 60

    check()


def test_follow_takes_only_answers_typed_after_the_call_was_shown(ask, follow, eventually):
    terminal, process = follow
    terminal.read_until("waiting for calls")
    terminal.type("y\n")
    first, second, third = ask("first"), ask("second"), ask("third")
    assert "tool:call first" in terminal.read_until("[y/N] ")
    assert first.poll() is None
    terminal.type("y looks right\ny\ny")
    assert "tool:call second" in terminal.read_until("[y/N] ")
    assert (first.poll().approved, first.poll().reason) == (True, "looks right")
    terminal.type("\n")
    assert eventually(second.poll).approved is False
    terminal.read_until("[y/N] ")
    third.close()
    terminal.read_until("no longer waits")
    fourth = ask()
    terminal.read_until("[y/N] ")
    terminal.type("\x04")
    assert process.wait(10) == 0
    assert fourth.poll() is None


def test_the_log_tells_a_typed_command_from_a_script_at_the_same_terminal(cli, ask, terminal, workspace):
    typed, scripted, piped = ask(), ask(), ask()
    approve = f"{sys.executable} -P -m fumehood approve"
    (workspace / "script").write_text(f"{approve} {scripted.id}\necho done\n")
    terminal.run(f"{approve} {typed.id}; sh script")
    cli("approve", piped.id)
    assert [one.poll().via for one in (typed, scripted, piped)] == ["terminal", "script", "script"]


def test_a_damaged_question_is_named_and_the_rest_are_listed(cli, ask, fumehood_home):
    bad, good = ask(), ask()
    (fumehood_home / "approvals" / f"{bad.id}.sb_1").write_text("{\n")
    result = cli("approvals", "--json")
    assert [row["id"] for row in json.loads(result.stdout)] == [good.id]
    assert f"{bad.id}.sb_1 is damaged" in result.stderr


def test_a_question_names_its_sandbox_and_workspace(cli, workspace, fumehood_home):
    with Sandbox(workspace=workspace, name="dev") as box:
        actions = [Action("tool:call", "send_mail")]
        with closing(question_for(fumehood_home, box.id, Policy(), actions, "mail", None, {})):
            assert f"{box.id}\n  name       dev\n  workspace  {workspace}\n" in cli("approvals").stdout
