"""`fumehood inspect`: how any process is confined, whoever started it."""

import argparse
import sys

from fumehood.errors import FumehoodError
from fumehood.evidence.inspection import report, script


def inspect_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("pid", metavar="PID", nargs="?", type=int, help="the process to inspect")
    what.add_argument("--self", action="store_true", help="inspect this very process, from inside a sandbox")
    what.add_argument("--script", action="store_true", help="print the inspector as one file for Python 3.8+")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def inspect(args: argparse.Namespace) -> int:
    if args.script:
        if args.json:
            raise FumehoodError("--script prints a program, not JSON", "give --json to that program")
        sys.stdout.write(script())
        return 0
    try:
        report.show(report.inspect(args.pid), args.json)
    except report.CannotInspect as error:
        remedy = "name a running process that `ps` lists here, as its owner or as root"
        raise FumehoodError(str(error), remedy) from None
    return 0
