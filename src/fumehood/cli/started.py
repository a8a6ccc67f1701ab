"""`fumehood stop` and `fumehood logs`."""

import argparse
from contextlib import suppress
from typing import BinaryIO

import msgspec

from fumehood.api.attaching import attach
from fumehood.api.handle import STOP_SECONDS
from fumehood.api.naming import to_reach
from fumehood.api.store import Store
from fumehood.cli import run
from fumehood.cli.output import print_json, say
from fumehood.cli.relay import sink_for
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence import output, summary
from fumehood.evidence.reader import is_running
from fumehood.evidence.retention import prune_sockets
from fumehood.model import Result
from fumehood.policy.units import parse_duration

NAME_HELP = "a sandbox's name or ID, a unique prefix of an ID, or `last`"


def stop_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="NAME", help=NAME_HELP)
    words = f"between SIGTERM and SIGKILL (default: {STOP_SECONDS}s)"
    parser.add_argument("--timeout", metavar="TIME", default=STOP_SECONDS, help=words)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def stop(args: argparse.Namespace) -> int:
    if args.id.startswith("ex_"):
        raise FumehoodError(
            f"{args.id} is a command, not a sandbox", f"end it with `fumehood cancel {args.id}`"
        )
    grace, store = parse_duration(args.timeout, least=0), Store()
    sandbox_id = store.sandbox_id(to_reach(store.home, args.id))
    with open(store.audit_log(sandbox_id), "rb") as log:  # now, as a log that is not kept goes at the end
        if was_running := is_running(log):
            end(store, log, sandbox_id, grace)
        row, warnings = summary.glance(log), summary.last_warnings(log)
    prune_sockets(store.home)  # its supervisor may have been killed
    if args.json:
        facts = {name: row.get(name) for name in ("name", "status", "reason", "exit_code")}
        print_json({"schema": 1, "id": sandbox_id, **facts, "was_running": was_running, "warnings": warnings})
        return 0
    say(f"{row.get('name') or sandbox_id} {'has ended' if was_running else 'had already ended'}")
    for warning in warnings:
        say(warning)
    run.explain_changes_of(store.home, sandbox_id, is_staged=row.get("mode") == "staged", is_asked=True)
    return 0


def end(store: Store, log: BinaryIO, sandbox_id: str, grace: float) -> None:
    """One that cannot be joined, such as another version's, is cancelled: its processes get no warning."""
    try:
        handle = attach(sandbox_id)
    except SetupError:
        try:
            store.cancel(sandbox_id)
        except FumehoodError:
            if is_running(log):
                raise
    else:
        handle.stop(grace)


def logs_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="NAME", help=NAME_HELP)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the sandbox ends")


def logs(args: argparse.Namespace) -> int:
    store = Store()
    sandbox_id = store.sandbox_id(args.id)
    if not output.parts(store.home, sandbox_id):
        raise FumehoodError(
            f"no output of {args.id} is kept: that is done for the command of `fumehood start -- COMMAND`",
            f"`fumehood audit {args.id}` prints its events",
        )
    with open(store.audit_log(sandbox_id), "rb") as log:
        sink, has_ended = sink_for(1), not is_running(log)
        try:
            for data in output.read_output(store.home, sandbox_id, lambda: args.follow and is_running(log)):
                if data is None:
                    say("output is missing here: only the latest is kept (set by limits.output)")
                else:
                    sink.write(data)
        finally:
            sink.release()
        if has_ended or args.follow:
            explain_end(log, sandbox_id)
    return 0


def explain_end(log: BinaryIO, sandbox_id: str) -> None:
    if not (finish := summary.main_finish(log)):
        return say("how the command ended is not known: its supervisor was killed, or the machine stopped")
    with suppress(msgspec.ValidationError):
        result = msgspec.convert(finish | {"sandbox_id": sandbox_id}, Result)
        run.explain_result(result)
    return say(f"the command ended with status {finish.get('exit_code')}")
