"""`diff` and `undo`."""

import os
import sys
import termios
from argparse import ArgumentParser, Namespace
from typing import Any

from fumehood.api import undo as undoing
from fumehood.api.naming import current_folder
from fumehood.authority.approvals import as_data
from fumehood.cli import staged
from fumehood.cli.output import print_json, say
from fumehood.errors import ConflictError
from fumehood.evidence.state import state_folder
from fumehood.workspace.applying.diff import printable
from fumehood.workspace.checkpoint.summary import NOT_CHECKED, names_of, unchecked_rows
from fumehood.workspace.files.wording import first_few

INCOMPLETE = 3  # the exit status when all that was saved is back, and something else is known to be lost
ID_HELP = "a sandbox (sb_...), a unique prefix, or `last` for this project's latest run with a checkpoint"


def diff_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=f"{ID_HELP} or staged changes")
    parser.add_argument("--ignored", action="store_true", help="show the files that git ignores too")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--summary", action="store_true", help="print the summary, and no patch")
    instead.add_argument("--json", action="store_true", help="print the changes, and no patch")


def diff(args: Namespace) -> int:
    take = (lambda _: None) if args.json or args.summary else staged.print_patch
    found = undoing.diff(
        state_folder(), args.id, take, ignored=args.ignored, on_note=say, here=current_folder()
    )
    if args.json:
        print_json(as_data(found))
    else:
        print(found["summary"], file=sys.stdout if args.summary else sys.stderr)
    return 0


def undo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help=ID_HELP)
    parser.add_argument("paths", metavar="PATH", nargs="*", help="take back only these files and folders")
    parser.add_argument(
        "--shared",
        choices=("keep", "undo"),
        help="what to do with changes that another run may have made (default: refuse)",
    )
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask, even on a terminal")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def undo(args: Namespace) -> int:
    def confirm(plan: dict[str, Any]) -> bool:
        asks = not args.yes and os.isatty(0)
        if asks or not args.json:
            print(plan["summary"], file=sys.stderr)
        return not asks or _agrees()

    try:
        outcome = undoing.undo(
            state_folder(),
            args.id,
            args.paths,
            confirm,
            shared=args.shared,
            on_note=say,
            here=current_folder(),
        )
    except ConflictError as error:
        return staged.report_refusal(error, args.json)
    if args.json:
        print_json(as_data(outcome))
    elif outcome["status"] == "undone":
        say(f"took back {outcome['id']} in {outcome['workspace']}")
        if outcome["moved_to"]:
            say(f"the files that waited for review are kept for 30 days in {outcome['moved_to']}")
        if outcome["undo_id"]:
            say(f"`fumehood undo {outcome['undo_id']}` undoes this")
    elif outcome["status"] == "declined":
        say("nothing was undone")
    else:
        if outcome["summary"]:
            print(outcome["summary"], file=sys.stderr)
        if outcome["lost"]:
            say(f"nothing was undone: the checkpoint of {outcome['id']} left out what was lost")
        elif unchecked := unchecked_rows(outcome["left_out"]):
            say(f"nothing was undone; {NOT_CHECKED}: {printable(names_of(unchecked))}")
        else:
            say(f"there is nothing of {outcome['id']} to take back in {outcome['workspace']}")
    if outcome["status"] == "declined":
        return 1
    if outcome["lost"]:
        say(f"incomplete: cannot bring back {printable(first_few(outcome['lost']))}")
    return INCOMPLETE if outcome["lost"] else 0


def _agrees() -> bool:
    say("this includes any change that you made there yourself during the run")
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    print("Take all of this back? [y/N] ", end="", file=sys.stderr, flush=True)
    return os.read(0, 4096).strip().lower() in (b"y", b"yes")
