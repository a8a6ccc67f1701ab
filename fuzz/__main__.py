"""`make fuzz`: the targets, one process at a time."""

import argparse
import os
import sys
import traceback
import warnings
from contextlib import redirect_stderr
from pathlib import Path

import atheris

RESULTS = Path("build/fuzz")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make fuzz", description="Runs each parser under atheris.")
    parser.add_argument("targets", nargs="*", help="names, or the starts of names; by default all")
    bound = parser.add_mutually_exclusive_group()
    bound.add_argument("--seconds", type=float, default=10, help="of CPU for each target (default 10)")
    bound.add_argument("--runs", type=int, help="inputs for each target, in place of --seconds")
    bound.add_argument("--replay", type=Path, metavar="FILE", help="run one saved input, with its traceback")
    options = parser.parse_args()
    if not options.seconds > 0 or (options.runs is not None and options.runs < 1):
        parser.error("--seconds and --runs must be above 0")
    if options.replay:
        from fuzz.targets import TARGETS

        if (name := options.replay.parent.name) not in TARGETS or not options.replay.is_file():
            parser.error(f"--replay takes a file in {RESULTS}/TARGET/")
        print("accepted" if TARGETS[name].accepts(options.replay.read_bytes()) else "refused")
        return 0

    RESULTS.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    with open(RESULTS / "log", "w") as log, redirect_stderr(log), atheris.instrument_imports(["fumehood"]):
        from fuzz import campaign, documents
        from fuzz.targets import TARGETS

        for start in options.targets:
            if not any(name.startswith(start) for name in TARGETS):
                print(f"no target starts with {start!r}; there are: {', '.join(TARGETS)}")
                return 2
        names = {
            name: None for start in options.targets or [""] for name in TARGETS if name.startswith(start)
        }
        for name in names:  # so that what a parser imports late is instrumented too
            for seed in TARGETS[name].seeds:
                TARGETS[name].accepts(seed)
    documents.folder()  # here, since a child ends without cleaning up

    print(f"{'target':20}{'executions':>12}{'accepted':>12}{'CPU s':>8}{'finds':>7}", flush=True)
    failed, runs = [], 0
    for name in names:
        folder = RESULTS / name
        if not (child := os.fork()):
            try:
                campaign.Campaign(name, folder, options.seconds, options.runs).run()
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status in (0, campaign.FOUND):
            runs += int((folder / "runs").read_text())
        else:
            print(f"{name:20}ended with status {status}: see {folder}/log", flush=True)
        failed += [name] if status else []
    seconds = os.times().children_user + os.times().children_system
    print(f"{len(names)} targets, {runs:,} executions, {seconds:.0f} s of CPU")
    print("failed:", ", ".join(failed) or "none")
    return 1 if failed else 0


sys.exit(main())
