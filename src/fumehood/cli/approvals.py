"""`fumehood approvals`, `approve` and `deny`, and the notice that `run` gives of a waiting call."""

import argparse
import os
import select
import signal
import sys
import termios
import time
from contextlib import ExitStack, suppress
from typing import BinaryIO

from fumehood.api.store import Store
from fumehood.authority import pending
from fumehood.authority.pending import WaitingCall
from fumehood.authority.responder import QuestionWatcher
from fumehood.cli.approval_text import describe, visible
from fumehood.cli.output import print_json, say
from fumehood.errors import FumehoodError
from fumehood.evidence.outcomes import Outcome, Outcomes
from fumehood.evidence.state import log_path

INTERVAL = 0.1
PAUSE = 0.5  # seconds before each prompt: a key meant for the call before must not land on this one
OUTCOME_SECONDS = 5  # less than a `notify` command has left once it has answered
MAX_NOTICE = 200  # characters of a resource in the notice of `run`


def approvals_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--json", action="store_true", help="print a list of objects")
    either.add_argument("--follow", action="store_true", help="show each call as it comes, and ask")


def approve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="an ap_ ID, or a unique prefix of one")
    parser.add_argument("--reason", default="", help="goes into the audit log")
    parser.add_argument("--json", action="store_true", help="print one object")


deny_arguments = approve_arguments


def approvals(args: argparse.Namespace) -> int:
    store = Store()
    if args.follow:
        return follow(store)
    requests = store.approvals()
    if args.json:
        print_json([request.to_dict() for request in requests])
        return 0
    for request in requests:
        show(request)
        print(flush=True)
    say("answer with `fumehood approve ID` or `fumehood deny ID`" if requests else "no call waits")
    return 0


def approve(args: argparse.Namespace) -> int:
    return answer(Store(), args.id, True, args.reason, args.json)


def deny(args: argparse.Namespace) -> int:
    return answer(Store(), args.id, False, args.reason, args.json)


def answer(store: Store, id: str, approved: bool, reason: str, as_json: bool = False) -> int:
    """A yes is not the end: the budgets are checked again, and the server may fail."""
    with ExitStack() as stack:
        log = None
        with suppress(OSError):  # before the answer, after which a log that is not kept may go at once
            owner = pending.find(store.home, id).partition(".")[2]
            log = stack.enter_context(open(log_path(store.home, owner), "rb"))
        request = (store.approve if approved else store.deny)(id, reason=reason)
        call = await_outcome(log, request.id) if log and approved else None
    if as_json:
        names = ("id", "sandbox_id", "action", "resource")
        outcome = (call.outcome if call else "approved") if approved else "refused"
        about = {"approved": approved, "outcome": outcome, "detail": call.detail if call else ""}
        print_json({name: request[name] for name in names} | about)
    elif not approved:
        say(f"denied {request.id}")
    elif call and call.final:
        say(f"approved {request.id}; outcome: {call.in_words()}")
    else:
        say(f"approved {request.id}; it has no outcome yet: see `fumehood audit {request.sandbox_id}`")
    return 0


def await_outcome(log: BinaryIO, id: str) -> Outcome | None:
    outcomes, deadline = Outcomes(), time.monotonic() + OUTCOME_SECONDS
    while True:
        outcomes.read(log)
        call = outcomes.calls.get(id)
        if (call and call.final) or outcomes.ended or time.monotonic() > deadline:
            return call if call and call.outcome != "waiting" else None
        time.sleep(INTERVAL / 4)


def show(request: WaitingCall) -> None:
    columns = (os.get_terminal_size(1).columns or 80) if os.isatty(1) else None
    encoding = sys.stdout.encoding
    print(describe(request, columns).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def follow(store: Store) -> int:
    if not (os.isatty(0) and os.isatty(1)):
        raise FumehoodError(
            "--follow needs a terminal, as piped input would answer calls that nobody has seen",
            "in a script, use `fumehood approvals --json` and `fumehood approve ID`",
        )
    say("waiting for calls; Ctrl-C stops")
    while True:
        requests = store.approvals()
        if not requests:
            time.sleep(INTERVAL)
            continue
        try:
            ask(store, requests[0])
        except EOFError:
            print()
            return 0


def ask(store: Store, request: WaitingCall) -> None:
    print()
    show(request)
    termios.tcdrain(1)
    time.sleep(PAUSE)
    termios.tcflush(0, termios.TCIFLUSH)
    print(f"Approve {request.id}? A reason may follow the answer. [y/N] ", end="", flush=True)
    while not select.select([0], [], [], INTERVAL)[0]:
        if not pending.read(store.home, f"{request.id}.{request.sandbox_id}"):
            print()
            say(f"{request.id} no longer waits")
            return
    typed = os.read(0, 4096).decode(errors="replace")  # sys.stdin would keep further lines for the next call
    if not typed.endswith("\n"):
        raise EOFError
    word, _, reason = typed.strip().partition(" ")
    approved = word.lower() in ("y", "yes")
    if not approved and word.lower() not in ("n", "no"):
        reason = typed
    try:
        answer(store, request.id, approved, reason.strip())
    except FumehoodError as error:
        say(error.message)


def announce(sandbox_id: str) -> QuestionWatcher:
    """Tells the user of `run` about each call that waits. Only a summary: the command shares this screen."""

    def tell(request: WaitingCall) -> None:
        resource = request.resource[:MAX_NOTICE] + ("..." if request.resource[MAX_NOTICE:] else "")
        end = "\r\n" if os.isatty(2) else "\n"  # the terminal may be in raw mode
        notice = (
            f"fumehood: waiting for approval: {visible(f'{request.action} {resource}')}{end}"
            f"fumehood: in another terminal, see it with `fumehood approvals`, "
            f"then `fumehood approve {request.id}` or `fumehood deny {request.id}`{end}"
        )
        os.write(2, notice.encode())

    # The thread inherits the mask, and so leaves every signal to the main one, which forwards them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return QuestionWatcher(Store().home, sandbox_id, tell)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
