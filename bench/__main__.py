"""`python -m bench [GROUP...]`: measures the named groups, or all of them."""

import argparse
import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from bench.harness import measure, report

# Each is a module here, whose `comparisons(folder)` yields what to measure.
GROUPS = ["launch", "live", "cli", "job", "requests", "bulk", "memory", "decision", "postgres"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")

    print(
        f"Linux {platform.release()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}, uid {os.geteuid()}"
    )
    complete = True
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        os.environ.pop("FUMEHOOD_POLICY", None)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]  # all traffic stays on loopback
        os.environ["FUMEHOOD_HOME"] = f"{scratch}/state"
        # As if this venv were activated, so that a sandbox is granted the interpreter that runs bare.
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for group in groups:
            folder = Path(scratch, group)
            folder.mkdir()
            for comparison in importlib.import_module(f"bench.{group}").comparisons(folder):
                complete &= report(comparison, *measure(comparison))
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
