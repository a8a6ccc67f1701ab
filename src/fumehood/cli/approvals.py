"""`fumehood approvals`, `approve` and `deny`, and the notice that `run` gives of a waiting call."""

import argparse
import os
import select
import signal
import sys
import termios
import time

from fumehood.authority import pending
from fumehood.authority.pending import Request
from fumehood.authority.responder import Watcher
from fumehood.cli.output import print_json, say
from fumehood.cli.request import describe, visible
from fumehood.errors import FumehoodError
from fumehood.store import Store

INTERVAL = 0.1
PAUSE = 0.5  # seconds before each prompt: a key meant for the call before must not land on this one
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
    return report(Store().approve(args.id, reason=args.reason), True, args.json)


def deny(args: argparse.Namespace) -> int:
    return report(Store().deny(args.id, reason=args.reason), False, args.json)


def report(request: Request, approved: bool, as_json: bool = False) -> int:
    if as_json:
        names = ("id", "sandbox_id", "action", "resource")
        print_json({name: request[name] for name in names} | {"approved": approved})
    else:
        say(f"{'approved' if approved else 'denied'} {request.id}")
    return 0


def show(request: Request) -> None:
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


def ask(store: Store, request: Request) -> None:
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
        report((store.approve if approved else store.deny)(request.id, reason=reason.strip()), approved)
    except FumehoodError as error:
        say(error.message)


def announce(sandbox_id: str) -> Watcher:
    """Tells the user of `run` about each call that waits. Only a summary: the command shares this screen."""

    def tell(request: Request) -> None:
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
        return Watcher(Store().home, sandbox_id, tell)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
