"""`fumehood demo`: three disasters, with and without the gateway."""

import argparse
import signal
import subprocess
import sys

from fumehood.apps.demo.story import run_demo
from fumehood.cli.output import say
from fumehood.errors import SetupError


def demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It uses temporary servers on this machine, and leaves nothing behind."


def demo(args: argparse.Namespace) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the servers are stopped then too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        if run_demo():
            return 0
    except subprocess.CalledProcessError as error:
        message = f"the demo could not run {error.cmd[0]}: {error.stderr.strip()}"
        raise SetupError(message, "check that program's installation") from None
    say("the demo did not go as it should: see the steps above, and run `fumehood doctor`")
    return 1
