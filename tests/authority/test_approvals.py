"""Questions, their files, `notify` and `on_ask`, with no sandbox."""

import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from decimal import Decimal

import pytest
from questions import question_for

from fumehood import FumehoodError, Policy, PolicyError, Store
from fumehood.authority import notify, pending
from fumehood.authority.pending import Answer
from fumehood.authority.responder import Responder
from fumehood.model import Action
from fumehood.policy.outside import Outside

MAIL = Action("tool:call", "send_mail", {"args": {"to": ["a@example.test"]}, "tainted": True})


@pytest.fixture
def ask(fumehood_home):
    with ExitStack() as stack:

        def start(action=MAIL, owner="sb_1", shown=None, environ=os.environ, **settings):
            policy = Policy.from_dict({"principal": "user:anne", "approvals": settings})
            question = question_for(fumehood_home, owner, policy, [action], "mail", shown, environ)
            return stack.enter_context(closing(question))

        yield start


@pytest.fixture
def respond(fumehood_home):
    with ExitStack() as stack:
        yield lambda on_ask: stack.enter_context(closing(Responder(str(fumehood_home), "sb_1", on_ask)))


def file_of(home, question):
    return home / "approvals" / f"{question.id}.sb_1"


def test_a_question_is_a_private_file_that_is_removed_afterwards(ask, fumehood_home):
    question = ask(shown={"body": b"caf\xe9", "cost": Decimal("1.5"), 1: float("nan"), "1": "\ud800"})
    (request,) = Store().approvals()
    assert (request.id, request["resource"], request.principal) == (question.id, "send_mail", "user:anne")
    assert request.tainted
    assert request.actions == [MAIL]
    assert request.shown == {"body": "caf\\xe9", "cost": "1.5", "1": "nan", "1 (again)": "\\ud800"}
    assert file_of(fumehood_home, question).stat().st_mode & 0o077 == 0
    assert question.poll() is None
    question.close()
    assert os.listdir(fumehood_home / "approvals") == []
    with pytest.raises(FumehoodError, match="no waiting call"):
        Store().approve(question.id)


def test_of_many_answers_one_counts_and_the_rest_are_told(ask):
    question = ask()

    def answer(n):
        try:
            (Store().approve if n % 2 else Store().deny)(question.id, reason=str(n))
        except FumehoodError as error:
            return error.message
        return n

    with ThreadPoolExecutor(16) as pool:
        outcomes = list(pool.map(answer, range(16)))
    (winner,) = [n for n in outcomes if isinstance(n, int)]
    assert all("too late" in text for text in outcomes if text != winner)
    assert question.poll() == Answer(bool(winner % 2), pending.this_user(), str(winner), "python")
    assert Store().approvals() == []


def test_no_answer_is_no(ask, eventually):
    question = ask(timeout=0.05)
    answer = eventually(question.poll)
    assert (answer.approved, answer.by) == (False, "timeout")
    with pytest.raises(FumehoodError, match="too late"):
        Store().approve(question.id)


def test_an_answer_holds_for_its_own_request_only(ask, fumehood_home):
    first, second = ask(), ask()
    Store().approve(first.id)
    with file_of(fumehood_home, second).open("ab") as file:
        file.write(file_of(fumehood_home, first).read_bytes().splitlines(keepends=True)[1])
    assert first.poll().approved
    assert not second.poll().approved


def test_a_damaged_answer_is_no(ask, fumehood_home):
    rng = random.Random(4)
    for junk in [b"true", b"[" * 5000, b"x" * 20000, *(rng.randbytes(40) for _ in range(30))]:
        question = ask()
        with file_of(fumehood_home, question).open("ab") as file:
            file.write(junk + b"\n")
        assert question.poll().approved is False


def test_the_questions_of_a_dead_asker_are_cleared(fumehood_home):
    program = f"""
from fumehood import Policy
from fumehood.authority.approvals import Question, request_line
from fumehood.model import Action, new_id
line = request_line(id := new_id("ap"), "sb_1", Policy(), [Action("tool:call", "x")], "r", {{}})
print(Question({str(fumehood_home)!r}, "sb_1", Policy().approvals, id, line, {{}}).id, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) as asker:
        name = asker.stdout.readline().strip()
        assert [request.id for request in Store().approvals()] == [name]
        asker.kill()
    assert Store().approvals() == []
    assert os.listdir(fumehood_home / "approvals") == []


@pytest.mark.parametrize(("text", "words"), [('{"schema": 2}\n', "newer Fumehood"), ("{\n", "is damaged")])
def test_a_question_that_cannot_be_read_hides_no_other(ask, fumehood_home, text, words):
    bad, good, told = ask(), ask(owner="sb_2"), []
    file_of(fumehood_home, bad).write_text(text)
    os.mkfifo(fumehood_home / "approvals/ap_pipe.sb_3")
    assert [request.id for request in pending.waiting(str(fumehood_home), told.append)] == [good.id]
    assert [words in error.message for error in told] == [True]
    with pytest.raises(FumehoodError, match=words):
        Store().approve(bad.id)


def test_an_ambiguous_prefix_answers_nothing(ask, monkeypatch):
    ids = iter(["ap_aa1", "ap_aa2"])
    monkeypatch.setattr("questions.new_id", lambda _: next(ids))
    questions = ask(), ask()
    with pytest.raises(FumehoodError, match="ambiguous"):
        Store().approve("ap_aa")
    assert [question.poll() for question in questions] == [None, None]


def test_what_cannot_be_shown_in_full_is_not_asked(ask, monkeypatch):
    monkeypatch.setattr(pending, "MAX_REQUEST", 2000)
    endless = {}
    endless["again"] = endless
    for shown, cause in (({"body": "x" * 2000}, "too large"), (endless, "too deeply")):
        with pytest.raises(FumehoodError, match=cause):
            ask(shown=shown)
    assert Store().approvals() == []


@pytest.mark.parametrize(
    ("on_ask", "approved", "reason"),
    [
        (lambda request: request.attributes["args"]["to"] == ["a@example.test"], True, ""),
        (lambda _: (True, "known"), True, "known"),
        (lambda _: (False, "unknown"), False, "unknown"),
        (lambda _: 1, False, "on_ask returned int, not True or False"),
        (lambda _: ("yes", "why"), False, "on_ask returned tuple, not True or False"),
        (lambda _: 1 / 0, False, "on_ask raised ZeroDivisionError"),
    ],
)
def test_only_true_from_on_ask_approves(ask, respond, eventually, on_ask, approved, reason):
    respond(on_ask)
    assert eventually(ask().poll) == Answer(approved, "on_ask", reason, "on_ask")


def test_a_slow_callback_holds_up_no_other_and_sees_only_its_owners_calls(ask, respond, eventually):
    entered, release = threading.Event(), threading.Event()
    respond(lambda request: request.resource != "slow" or entered.set() or release.wait(20))
    foreign, slow = ask(owner="sb_2"), ask(Action("tool:call", "slow"))
    assert entered.wait(10)
    assert eventually(ask().poll).approved
    assert slow.poll() is None
    release.set()
    assert eventually(slow.poll).approved
    assert foreign.poll() is None


def test_on_ask_must_be_a_function(respond):
    with pytest.raises(PolicyError, match="on_ask"):
        respond(True)


def test_notify_gets_the_request_and_its_success_is_no_answer(ask, tmp_path, eventually):
    question = ask(notify=["sh", "-c", f"cat > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/got; echo yes"])
    eventually((tmp_path / "got").exists)
    assert json.loads((tmp_path / "got").read_text()) == Store().approvals()[0].to_dict()
    assert question.poll() is None


def test_a_notify_that_hangs_is_ended_and_reaped(ask, tmp_path, eventually, monkeypatch):
    monkeypatch.setattr(notify, "GRACE", 0.05)
    note = tmp_path / "pid"
    question = ask(shown={"body": "x" * 200_000}, notify=["sh", "-c", f"echo $$ > {note}; exec sleep 60"])
    pid = int(eventually(lambda: note.exists() and note.read_text()))
    assert os.path.exists(f"/proc/{pid}")
    question.close()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))


def test_notify_is_never_a_program_that_the_workload_can_write(tmp_path):
    program = tmp_path / "tell"
    program.write_text(f"#!/bin/sh\n: > {tmp_path}/ran\nexit 3\n")
    program.chmod(0o755)

    def run(*writable):
        return notify.notify([str(program)], "/", Outside({}, writable), b"{}", threading.Event())

    assert "not found" in run(str(tmp_path))[0]
    assert not (tmp_path / "ran").exists()
    assert run() == ["notify failed with status 3"]
    assert (tmp_path / "ran").exists()
