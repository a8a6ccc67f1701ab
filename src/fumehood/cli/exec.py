"""The parser of `fumehood exec`, for help, mistakes and rare forms. quick_exec.py does the work."""

import argparse

from fumehood.cli import run
from fumehood.cli.options import pairs
from fumehood.cli.quick_exec import Call, perform
from fumehood.errors import PolicyError
from fumehood.policy.units import parse_duration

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
    return perform(call_from(args))


def call_from(args: argparse.Namespace) -> Call:
    if args.command[:1] in ([], ["--"]):
        raise PolicyError("no sandbox is named", EXAMPLE)
    call = Call()
    call.target, *rest = args.command
    args.parse_rest(rest, args)  # argparse has left the options that follow the name unread
    call.command = run.command_from(args, PolicyError("there is no command to run", EXAMPLE))
    pairs([item for item in args.env if "=" in item or not item], "--env")  # refuses an empty name
    call.env, call.cwd, call.tty, call.as_json = args.env, args.cwd, args.tty, args.json
    call.timeout = None if args.timeout is None else parse_duration(args.timeout)
    return call
