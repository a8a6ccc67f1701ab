"""`fumehood snapshot`, and `--from` for the commands that share `run`'s options."""

from argparse import ArgumentParser, Namespace

from fumehood.api import snapshots
from fumehood.api.attaching import attach
from fumehood.api.snapshot_source import own_workspace
from fumehood.cli.output import print_json, say, table
from fumehood.environment.snapshots import records
from fumehood.environment.snapshots.coverage import describe_shared
from fumehood.errors import PolicyError
from fumehood.evidence import names
from fumehood.evidence.state import state_folder
from fumehood.model import format_size
from fumehood.policy import Policy


def snapshot_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--restore SNAPSHOT [--share]] | --list | --remove SNAPSHOT..."
    parser.epilog = (
        "Prints the new snapshot's ID, for `run --from` or `start --from`. It is kept until removed."
    )
    parser.add_argument("name", metavar="NAME", nargs="?", help="a running sandbox's name or ID")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--restore", metavar="SNAPSHOT", help="end the sandbox's processes, and go back to this snapshot")
    add("--list", action="store_true", help="list the snapshots")
    add("--remove", metavar="SNAPSHOT", nargs="+", help="remove these snapshots")
    parser.add_argument(
        "--share", action="store_true", help="restore, though the host's folders stay as they are"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def snapshot(args: Namespace) -> int:
    if (args.name is None) != bool(args.list or args.remove) or (args.share and args.restore is None):
        raise PolicyError(
            "give a running sandbox's name, or else --list or --remove; --share goes with --restore",
            "try `fumehood snapshot NAME`; `fumehood ls` shows the names",
        )
    if args.name in ("ls", "list") and args.restore is None and not names.named(state_folder(), args.name):
        raise PolicyError(f"no sandbox has the name {args.name}", "try `fumehood snapshot --list`")
    if args.list:
        show_all(args.json)
    elif args.remove:
        remove(args.remove, args.json)
    elif args.restore is not None:
        restore(args)
    else:
        take(args)
    return 0


def take(args: Namespace) -> None:
    with attach(args.name) as handle:
        taken = snapshots.take(handle, keep=True)
    if args.json:
        print_json({"schema": 1, **facts_of(records.load(handle.state, taken.id), handle.state)})
    else:
        print(taken.id)
    if taken.shared:
        say(f"the snapshot does not hold {describe_shared(handle.plan)}")


def restore(args: Namespace) -> None:
    with attach(args.name) as handle:
        try:
            snapshots.restore(handle, args.restore, share=args.share)
        except PolicyError as error:
            raise PolicyError(error.message, error.remedy.replace("share=True", "--share")) from None
    id = records.resolve(handle.state, args.restore)
    if args.json:
        print_json({"schema": 1, "id": handle.id, "restored": id})
    else:
        say(f"{args.name} is back at {id}")


def remove(given: list[str], as_json: bool) -> None:
    state = state_folder()
    removed = [
        snapshots.remove(state, id) for id in dict.fromkeys(records.resolve(state, one) for one in given)
    ]
    if as_json:
        print_json({"schema": 1, "removed": removed})
    else:
        say(f"removed {', '.join(removed)}")


def facts_of(record: records.Record, state: str) -> dict[str, object]:
    found = snapshots.described(state, record)
    facts = {name: getattr(found, name) for name in found.__struct_fields__}
    return facts | {"name": record.name, "mode": record.mode, "image": record.base and record.base.reference}


def show_all(as_json: bool) -> None:
    found = records.listed(state := state_folder())
    if as_json:
        return print_json({"schema": 1, "snapshots": [facts_of(record, state) for record in found]})
    rows = [
        (
            record.id,
            record.name or record.sandbox,
            record.created[:19].replace("T", " "),
            record.mode,
            record.base.reference if record.base else "-",
            format_size(record.size),
            "yes" if records.is_kept(state, record.id) else "no",
        )
        for record in found
    ]
    return table(("ID", "SANDBOX", "TAKEN (UTC)", "MODE", "IMAGE", "ADDED", "KEPT"), rows)


def follow_workspace(args: Namespace) -> None:
    """Unless another is named, the workspace is the snapshot's own, and not the current folder."""
    record = records.load(state_folder(), args.snapshot)
    if not hasattr(args, "names_workspace") and "ephemeral" not in (record.mode, args.mode):
        args.workspace = own_workspace(record)


def follow_mode(args: Namespace, policy: Policy) -> Policy:
    """A command line always has a workspace, so the launch cannot tell that none was asked for."""
    is_stated = hasattr(args, "names_workspace") or policy.filesystem.mode is not None
    if not is_stated and records.load(state_folder(), args.snapshot).mode == "ephemeral":
        return policy.merged({"filesystem": {"mode": "ephemeral"}})
    return policy
