"""Runs many sandboxes while processes are killed and the disk fills up. Exits 1 if a check fails."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from fumehood.kernel.libc import prctl
from soak.report import report
from soak.rounds import Soak

PR_SET_CHILD_SUBREAPER = 36


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--sandboxes", type=int, default=10_000, metavar="N", help="how many in all")
    add("--at-once", type=int, default=50, metavar="N", help="how many at a time")
    add("--rounds", type=int, default=20, metavar="N", help="how often to stop and check")
    add("--gateway-share", type=float, default=0.2, metavar="X", help="the share that calls the server")
    add("--fault-every", type=int, default=20, metavar="N", help="sandboxes between faults, on average")
    add("--seed", type=int, default=1, metavar="N", help="fixes the jobs and the order of the faults")
    options = parser.parse_args()
    if not 3 <= options.rounds <= options.sandboxes:
        parser.error("--rounds must be from 3 to the number of sandboxes")
    if min(options.at_once, options.fault_every) < 1:
        parser.error("--at-once and --fault-every must be 1 or more")
    if not 0 < options.gateway_share <= 1:
        parser.error("--gateway-share must be over 0, and at most 1")
    if not shutil.which("curl"):
        parser.error("the sandboxes make their calls with curl: install it")
    return options


def main() -> int:
    options, began = parse_options(), time.monotonic()
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory(prefix="fumehood-soak-") as folder:
        try:
            soak = Soak(options, Path(folder))
        except OSError as error:
            sys.exit(f"cannot set the soak up: {error}. It needs a mount namespace; run `fumehood doctor`.")
        try:
            soak.run()
        except KeyboardInterrupt:
            return 130
    report(soak, time.monotonic() - began)
    return any(soak.problems.values())


sys.exit(main())
