"""`fumehood exec`. Its plainest form is in quick_exec.py."""

import argparse
import os

from fumehood.api.attaching import attach
from fumehood.api.options import RunOptions
from fumehood.cli import run
from fumehood.cli.options import pairs
from fumehood.cli.output import print_json
from fumehood.cli.relay import Relay
from fumehood.errors import PolicyError
from fumehood.model import Denial

EXAMPLE = "try `fumehood exec NAME -- bash`"


def exec_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [OPTIONS] -- COMMAND [ARG...]"
    parser.epilog = "NAME is a running sandbox's name or ID."
    add = parser.add_argument
    add("--env", metavar="NAME[=VALUE]", action="append", default=[], help="pass a variable in, or set one")
    add("--cwd", metavar="DIR", help="start in this folder inside (default: the workspace)")
    add("--timeout", metavar="TIME", help="kill the command after this long, such as 30s")
    run.add_stream_options(parser)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(parse_rest=parser.parse_args)


def exec(args: argparse.Namespace) -> int:
    if args.command[:1] in ([], ["--"]):
        raise PolicyError("no sandbox is named", EXAMPLE)
    target, *rest = args.command
    args.parse_rest(rest, args)  # argparse has left the options that follow the name unread
    command = run.command_from(args, PolicyError("there is no command to run", EXAMPLE))
    options = RunOptions(env=variables(args.env), cwd=args.cwd, timeout=args.timeout)
    shown: list[Denial] = []
    with attach(target) as handle, run.after_start(handle):
        result = Relay(handle, tty=args.tty, capture=args.json, shown=shown, is_joined=True).run(
            command, options
        )
    if args.json:
        print_json(result.to_dict())
    else:
        run.explain_result(result, (), shown)
    return run.exit_status(result)


def variables(items: list[str]) -> dict[str, str]:
    """As in `run`, a variable that this process does not have is left unset."""
    passed = {name: os.environ[name] for name in items if name in os.environ}
    return passed | pairs([item for item in items if "=" in item or not item], "--env")
