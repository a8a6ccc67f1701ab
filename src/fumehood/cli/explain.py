"""`fumehood explain`: the plan that `run` would apply, with nothing started."""

import argparse
import os

from fumehood.cli.options import add_policy_options, policy_from
from fumehood.cli.output import limit_text, plain, print_json, table
from fumehood.evidence.state import state_folder
from fumehood.supervisor.limits import resolve_limits
from fumehood.supervisor.planning import make_plan

ACCESS = {
    "system": "read",
    "proc": "read",
    "frame": "empty",
    "devpts": "device",
    "scratch": "temporary",
    "hide": "hidden",
    "protect": "protected",
    "pin": "pinned",
}


def explain_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_options(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    # So that `run` can be changed to `explain` in any command line.
    parser.add_argument("--tty", "--no-tty", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--label", "--events", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def explain(args: argparse.Namespace) -> int:
    policy = policy_from(args)
    plan = make_plan(policy, args.workspace, state_folder())
    limits = resolve_limits(policy.limits, os.environ.get("FUMEHOOD_CGROUP") or None)
    names = sorted(name.decode(errors="replace") for name in plan.env)
    if args.json:
        mounts = [
            {"kind": m.kind, "target": m.target, "source": m.source or None, "why": m.why}
            for m in plan.mounts
        ]
        print_json(
            {
                "schema": 1,
                "policy_hash": policy.digest(),
                "workspace": plan.workspace,
                "mode": plan.mode,
                "network": plan.network,
                "watch": plan.watch,
                "uid": plan.uid,
                "mounts": mounts,
                "generated_files": [path for path, _ in plan.files],
                "symlinks": dict(plan.symlinks),
                "env_names": names,
                "limits": limits,
                "notes": plan.notes,
            }
        )
        return 0
    print(f"Workspace    {plain(plan.workspace)} ({plan.mode})")
    print(f"Network      {plan.network}")
    print(f"User         uid {plan.uid}, no capabilities, no new privileges, Landlock, seccomp")
    print(f"Environment  {plain(' '.join(names))}\n")
    rows = [(m.target, ACCESS.get(m.kind, m.kind), m.why) for m in plan.mounts]
    rows += [(path, "read", "generated") for path, _ in plan.files]
    table(("PATH", "ACCESS", "WHY"), sorted(rows, key=lambda row: row[0]))
    print()
    table(
        ("LIMIT", "VALUE", "ENFORCED BY"),
        [(n, limit_text(n, limit.value), limit.mechanism) for n, limit in limits.items()],
    )
    for note in plan.notes:
        print(f"\nNote: {plain(note)}")
    return 0
