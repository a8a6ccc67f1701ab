"""`fumehood approvals`, `approve` and `deny`, and the notice that `run` gives of a waiting call."""

import argparse
import os
import select
import sys
import termios
import time
from contextlib import ExitStack, suppress
from typing import BinaryIO

from fumehood.api.store import Store
from fumehood.authority import pending
from fumehood.authority.pending import Answer, WaitingCall
from fumehood.authority.responder import QuestionWatcher
from fumehood.cli.approval_text import PAUSE, choices, describe, notice, origin, typed_answer, visible
from fumehood.cli.output import print_json, say
from fumehood.errors import FumehoodError
from fumehood.evidence.outcomes import Outcome, Outcomes
from fumehood.evidence.state import log_path

INTERVAL = 0.1
OUTCOME_SECONDS = 5  # less than a `notify` command has left once it has answered


def approvals_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print a list of objects")
    either.add_argument("--follow", action="store_true", help="show each call as it comes, and ask")
    either.add_argument("--web", action="store_true", help="open a page that answers for all your sandboxes")


def approve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="an ap_ ID, or a unique prefix of one")
    parser.add_argument(
        "--for-run", action="store_true", help="also for the calls in its scope, until the run ends"
    )
    parser.add_argument("--reason", default="", help="goes into the audit log")
    parser.add_argument("--json", action="store_true", help="print one object")


deny_arguments = approve_arguments


class Damaged:
    """Tells of each question that cannot be read, once."""

    def __init__(self) -> None:
        self.told: set[str] = set()

    def tell(self, error: FumehoodError) -> None:
        if error.message not in self.told:
            self.told.add(error.message)
            say(f"{error.message}; remedy: {error.remedy}")


def approvals(args: argparse.Namespace) -> int:
    store = Store()
    if args.follow:
        return follow(store)
    if args.web:
        from fumehood.cli.approvals_page import serve_page

        return serve_page(store.home, Damaged().tell)
    damaged = Damaged()
    requests = pending.waiting(store.home, damaged.tell)
    if args.json:
        print_json([request.to_dict() for request in requests])
        return 0
    for request in requests:
        show(store, request)
        print(flush=True)
    if requests:
        say("answer once with `fumehood approve ID` or `fumehood deny ID`")
    else:
        say("no other call waits" if damaged.told else "no call waits")
    if any(request.scope for request in requests):
        say("add --for-run to answer for its scope, for the rest of that run")
    return 0


def approve(args: argparse.Namespace) -> int:
    return answer(Store(), args.id, answer_from(args, True), args.json)


def deny(args: argparse.Namespace) -> int:
    return answer(Store(), args.id, answer_from(args, False), args.json)


def answer_from(args: argparse.Namespace, approved: bool) -> Answer:
    via = "terminal" if is_foreground_job() else "script"
    return Answer(approved, pending.this_user(), args.reason, via, args.for_run)


def is_foreground_job() -> bool:
    """Whether the kernel shows what it does for a command that is typed at a shell.

    Such a shell gives each command a process group of its own, and hands it the terminal. A script's commands
    stay in the script's group, and a program that is given a new terminal leads its session.
    """
    try:
        return os.tcgetpgrp(0) == os.getpgrp() == os.getpid() != os.getsid(0)
    except OSError:
        return False


def answer(store: Store, id: str, given: Answer, as_json: bool = False) -> int:
    """A yes is not the end: the budgets are checked again, and the server may fail."""
    with ExitStack() as stack:
        log = None
        with suppress(OSError):  # before the answer, after which a log that is not kept may go at once
            owner = pending.find(store.home, id).partition(".")[2]
            log = stack.enter_context(open(log_path(store.home, owner), "rb"))
        request, approved = pending.give(store.home, id, given), given.approved
        call = await_outcome(log, request.id) if log and approved else None
    scope = request.scope if given.for_run else None
    if as_json:
        names = ("id", "sandbox_id", "action", "resource")
        outcome = (call.outcome if call else "approved") if approved else "refused"
        about = {"approved": approved, "outcome": outcome, "detail": call.detail if call else ""}
        print_json({name: request[name] for name in names} | about | {"scope": scope})
    elif not approved:
        say(f"denied {request.id}")
    elif call and call.final:
        say(f"approved {request.id}; outcome: {call.in_words()}")
    else:
        say(f"approved {request.id}; it has no outcome yet: see `fumehood audit {request.sandbox_id}`")
    if scope and not as_json:
        say(f"until the run ends, is tainted or gets other rules, that also answers {visible(scope)}")
    return 0


def await_outcome(log: BinaryIO, id: str) -> Outcome | None:
    outcomes, deadline = Outcomes(), time.monotonic() + OUTCOME_SECONDS
    while True:
        outcomes.read(log)
        call = outcomes.calls.get(id)
        if (call and call.final) or outcomes.ended or time.monotonic() > deadline:
            return call if call and call.outcome != "waiting" else None
        time.sleep(INTERVAL / 4)


def show(store: Store, request: WaitingCall) -> None:
    columns = (os.get_terminal_size(1).columns or 80) if os.isatty(1) else None
    encoding, text = sys.stdout.encoding, describe(request, columns, origin(store.home, request))
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def follow(store: Store) -> int:
    if not (os.isatty(0) and os.isatty(1)):
        raise FumehoodError(
            "--follow needs a terminal, as piped input would answer calls that nobody has seen",
            "in a script, use `fumehood approvals --json` and `fumehood approve ID`",
        )
    say("waiting for calls; Ctrl-C stops")
    damaged = Damaged()
    while True:
        requests = pending.waiting(store.home, damaged.tell)
        if not requests:
            time.sleep(INTERVAL)
            continue
        try:
            ask(store, requests[0])
        except EOFError:
            print()
            return 0


def ask(store: Store, request: WaitingCall) -> None:
    time.sleep(INTERVAL)  # the answer before may have settled it
    if not pending.still_waits(store.home, request):
        return
    print()
    show(store, request)
    termios.tcdrain(1)
    time.sleep(PAUSE)
    termios.tcflush(0, termios.TCIFLUSH)
    print(choices(request))
    print(f"Approve {request.id}? A reason may follow the answer. [y/N] ", end="", flush=True)
    while not select.select([0], [], [], INTERVAL)[0]:
        if not pending.still_waits(store.home, request):
            print()
            say(f"{request.id} no longer waits")
            return
    typed = os.read(0, 4096).decode(errors="replace")  # sys.stdin would keep further lines for the next call
    if not typed.endswith("\n"):
        raise EOFError
    try:
        answer(
            store,
            request.id,
            typed_answer(typed) or Answer(False, pending.this_user(), typed.strip(), "prompt"),
        )
    except FumehoodError as error:
        say(error.message)


def announce(state: str, sandbox_id: str) -> QuestionWatcher:
    """Tells the user of `run` about each call that waits."""

    def tell(request: WaitingCall) -> None:
        end = "\r\n" if os.isatty(2) else "\n"  # the terminal may be in raw mode
        os.write(2, "".join(line + end for line in notice(request)).encode())

    return QuestionWatcher(state, sandbox_id, tell)
