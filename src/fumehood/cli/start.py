"""`fumehood start`."""

import argparse
import os
import sys

from msgspec.structs import replace

from fumehood.api.handle import Handle
from fumehood.api.launching import launch
from fumehood.api.process import Process
from fumehood.cli import run
from fumehood.cli.options import policy_from
from fumehood.cli.output import print_json, say
from fumehood.errors import PolicyError, SetupError
from fumehood.evidence.names import is_name
from fumehood.model import plain

WINDOW = (24, 80)
NOT_FOUND = 127
NOT_STARTED = (126, NOT_FOUND)  # the statuses of a command that cannot be run, or found
OWN_WORDS = b"fumehood: "  # how init's message about that begins


def start_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [-- COMMAND [ARG...]]"
    parser.epilog = "Prints the sandbox's ID. With a COMMAND, the sandbox ends when that does."
    run.add_launch_options(parser)
    parser.add_argument(
        "--tty", action=argparse.BooleanOptionalAction, help="run COMMAND on a private terminal"
    )
    parser.add_argument("--json", action="store_true", help="print one object, with the ID and the name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def start(args: argparse.Namespace) -> int:
    missing = PolicyError("there is no command after --", "give one, or leave the -- out")
    command = run.command_from(args, missing) if args.command else None
    with launch(replace(run.spec_from(args, policy_from(args)), is_detachable=True)) as handle:
        run.announce(handle)
        if command is None:
            handle.detach()
        else:
            process = begin(handle, command, has_terminal=bool(args.tty))
            if not detach_if_running(handle) and (status := explain_early_end(handle, process, args.json)):
                if status == NOT_FOUND and not args.name and args.command[1:] == [] and is_name(command[0]):
                    say(f"to give the sandbox that name, write `fumehood start --name {command[0]}`")
                return status
        print_id(handle, args.json)
    if handle.is_detached and os.isatty(2):
        shown = handle.name or handle.id
        say(f"{shown} is running: see `fumehood exec {shown} -- bash` and `fumehood stop {shown}`")
    return 0


def print_id(handle: Handle, as_json: bool) -> None:
    """A caller that gets an error does not expect a sandbox, and has no ID to stop it by."""
    try:
        if as_json:
            print_json({"schema": 1, "id": handle.id, "name": handle.name})
        else:
            print(handle.id, flush=True)
    except BaseException:
        handle.stop(0)
        raise


def begin(handle: Handle, command: list[str], has_terminal: bool) -> Process:
    return handle.execute(
        command,
        {},
        window=WINDOW if has_terminal else None,
        capture=False,
        merge_stderr=True,  # one pipe keeps them in order
        last=True,
        confirm=True,
        is_recorded=True,
    )


def detach_if_running(handle: Handle) -> bool:
    try:
        handle.detach()
    except SetupError as error:
        if not error.message.startswith(f"sandbox {handle.id} has ended"):
            raise
    return handle.is_detached


def explain_early_end(handle: Handle, process: Process, as_json: bool) -> int:
    """Only a command that could not be started is an error. How soon another ends is a matter of chance."""
    said = b"".join(data for _, data in process.stream())
    result = handle.close_after(process.wait())
    shown = handle.name or handle.id
    if result.exit_code not in NOT_STARTED or not said.startswith(OWN_WORDS):
        say(f"the command has ended already, with status {result.exit_code}: see `fumehood logs {shown}`")
        return 0
    if as_json:
        print_json(replace(result, stderr_bytes=said).to_dict())
    else:
        print(plain(said.decode(errors="replace").strip()), file=sys.stderr, flush=True)
        run.explain_result(result, handle.plan.notes)
    return result.exit_code
