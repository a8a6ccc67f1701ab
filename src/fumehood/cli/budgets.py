"""`budgets`: what is spent."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from fumehood.api.store import Store
from fumehood.authority.ledger import Ledger
from fumehood.cli.output import print_json, say, table
from fumehood.cli.runs import ID_HELP
from fumehood.evidence.reader import lines, parse
from fumehood.model import format_duration

FIELDS = ("name", "scope", "spent", "max", "window")


def budgets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", help=f"{ID_HELP} (default: shared, and running)")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def budgets(args: Namespace) -> int:
    store = Store()
    if args.id:
        found = logged(store.audit_log(args.id))
    else:
        found = [row | {"sandbox_id": None} for row in Ledger(store.home).spent()]
        for sandbox in store.list():
            if sandbox["status"] == "running":
                with suppress(FileNotFoundError):  # it has just ended, and was not to be kept
                    found += [row for row in logged(sandbox["audit_log"]) if row["scope"] != "shared"]
    if args.json:
        print_json(found)
    elif found:
        rows = [
            [*(str(row[name]) for name in FIELDS[:4]), period(row["window"]), row["sandbox_id"]]
            for row in found
        ]
        table(("NAME", "SCOPE", "SPENT", "MAX", "WINDOW", "SANDBOX"), rows)
    else:
        say("nothing is spent")
    return 0


def logged(path: str) -> list[dict[str, Any]]:
    """Each budget as the sandbox's last call left it."""
    found, sandbox_id = {}, path.rpartition("/")[2].removesuffix(".jsonl")
    with open(path, "rb") as file:
        for line in lines(file):
            event = parse(line) if b'"budgets":' in line else None
            if event and event["type"] in ("decision", "outcome") and isinstance(event.get("budgets"), list):
                for row in event["budgets"]:
                    if isinstance(row, dict):
                        found[str(row.get("name"))] = {name: row.get(name) for name in FIELDS}
    return [found[name] | {"sandbox_id": sandbox_id} for name in sorted(found)]


def period(seconds: object) -> str | None:
    return format_duration(seconds) if isinstance(seconds, int | float) else None
