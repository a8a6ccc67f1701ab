"""`fumehood agent`."""

import argparse
import sys
from collections import Counter
from functools import partial

from fumehood.api import undo
from fumehood.api.handle import Handle
from fumehood.api.launching import launch
from fumehood.apps.agent.catalogue import load_agent, profile_paths
from fumehood.apps.agent.program import locate
from fumehood.apps.agent.setup import Choices, Setup
from fumehood.apps.agent.wording import introduction, short
from fumehood.cli import run
from fumehood.cli.options import policy_path, with_flags
from fumehood.cli.output import print_json, say, table
from fumehood.errors import FumehoodError, PolicyError
from fumehood.evidence.state import has_stage, state_folder
from fumehood.ipc.plan import Plan
from fumehood.model import Result, plain
from fumehood.planner.planner import make_plan

MAX_LINES = 12  # of changes; `fumehood diff` has them all
MAX_REFUSED = 4  # named in the last lines


def agent_arguments(parser: argparse.ArgumentParser) -> None:
    run.run_arguments(parser)
    parser.usage = "%(prog)s [NAME [OPTIONS] [-- ARG...]]"
    parser.epilog = "NAME is a profile's name or path. With none, the profiles are listed."
    add = parser.add_argument
    add("--login", metavar="NAME", action="append", default=[], help="use this login of the profile")
    add("--no-indexes", action="store_true", help="do not allow the pip, npm and cargo indexes")
    add("--explain", action="store_true", help="print the plan, and start nothing")
    parser.set_defaults(parse_rest=parser.parse_args)


def agent(args: argparse.Namespace) -> int:
    if not args.command:
        return list_agents(args.json)
    name, given = read_command_line(args)
    run.follow_earlier_run(args)  # its workspace decides the home
    flags = partial(with_flags, args=args)
    choices = Choices(args.workspace, policy_path(args), flags, args.login, not args.no_indexes, given)
    setup = Setup(load_agent(name), choices, state_folder())
    if args.explain:
        return explain_setup(setup, args)
    handle = launch(run.spec_from(args, setup.policy))
    try:
        notes = setup.seed()
        introduce(setup, handle.plan, f"{setup.agent.title} runs in {handle.id}")
        for note in notes:
            say(note)
    except BaseException:
        handle.close(at_once=True)
        raise
    return run.run_launched(handle, setup.command, args, conclude)


def read_command_line(args: argparse.Namespace) -> tuple[str, list[str]]:
    """The name, and the agent's own arguments. argparse has left the options that follow the name unread."""
    name, *rest = args.command
    if name == "--":
        raise PolicyError("no agent is named", "write the name before --: `fumehood agent claude -- ARG...`")
    end = rest.index("--") if "--" in rest else len(rest)
    remedy = f"the agent's own arguments go after --: `fumehood agent {name} -- ARG...`"
    try:
        args.parse_rest(rest[:end], args)
    except FumehoodError as error:
        if error.message.startswith("unrecognized"):
            raise PolicyError(error.message, error.remedy if "?" in error.remedy else remedy) from None
        raise
    if args.command:
        raise PolicyError(f"unrecognized arguments: {args.command[0]}", remedy)
    return name, rest[end + 1 :]


def list_agents(as_json: bool) -> int:
    entries, rows = [], []
    for name, path in sorted(profile_paths().items()):
        try:
            found = load_agent(name)
        except FumehoodError as error:  # one broken profile does not hide the others
            say(error.message)
            continue
        program, source = locate(found), "built in" if found.is_shipped else short(path)
        entries.append({"name": name, "title": found.title, "program": program, "profile": path})
        rows.append((name, found.title, short(program or "not installed"), source))
    if as_json:
        print_json({"schema": 1, "agents": entries})
    else:
        table(("NAME", "AGENT", "PROGRAM", "PROFILE"), rows)
    return 0


def introduce(setup: Setup, plan: Plan, headline: str) -> None:
    say(headline)
    for label, text in introduction(setup, plan):
        print(f"  {label:<9}{plain(text)}", file=sys.stderr, flush=True)


def explain_setup(setup: Setup, args: argparse.Namespace) -> int:
    import shlex

    from fumehood.cli.explain import explain_policy

    plan = make_plan(run.undoable(setup.policy), args.workspace, setup.state)
    introduce(setup, plan, f"{setup.agent.title} would run as: {shlex.join(setup.command)}")
    return explain_policy(setup.policy, args)


def conclude(handle: Handle, result: Result) -> None:
    """Unlike `run`, also without a terminal."""
    refused = Counter(f"{denial.action} {denial.resource}" for denial in result.denials)
    if total := refused.total() + result.denials_dropped:
        names = [name + f" ({count} times)" * (count > 1) for name, count in refused.most_common(MAX_REFUSED)]
        calls = "1 call was" if total == 1 else f"{total} calls were"
        listed = ", ".join([*names, *["..."] * (len(refused) > MAX_REFUSED)])
        say(f"{calls} refused or failed: {listed}; see `fumehood audit {handle.id}`")
    else:
        say("no call was refused")
    if handle.plan.mode == "staged":
        if has_stage(handle.state, handle.id):
            list_changes(handle)
        run.explain_stage(handle.state, handle.id)
    elif handle.plan.mode == "workspace-write" and handle.policy.wants_checkpoint:
        list_changes(handle)
    elif handle.plan.mode == "workspace-write":
        say("there is no checkpoint, so what changed is not known and cannot be undone")


def list_changes(handle: Handle) -> None:
    try:
        found = undo.diff(handle.state, handle.id, lambda patch: None)
    except FumehoodError as error:  # the agent's exit status still counts
        say(f"what changed cannot be listed: {error.message}")
        return
    # A second paragraph lists the guarded files that wait for review, which a warning has named.
    lines = found["summary"].partition("\n\n")[0].split("\n")
    if len(lines) > MAX_LINES:  # the last two have the totals, and how to undo
        lines[MAX_LINES - 3 : -2] = ["..."]
    if len(lines) == 1:
        say(lines[0])
        return
    say(f"what changed (`fumehood diff {handle.id}` shows it):")
    print(*(f"  {line}" for line in lines), sep="\n", file=sys.stderr, flush=True)
