"""`budgets`: what is spent."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from fumehood.api.spending import FIELDS, logged
from fumehood.api.store import Store
from fumehood.authority import families
from fumehood.authority.family_ledger import FamilyLedger
from fumehood.authority.ledger import Ledger
from fumehood.cli.output import print_json, say, table
from fumehood.cli.runs import ID_HELP
from fumehood.model import format_duration


def budgets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "id", metavar="ID", nargs="?", help=f"{ID_HELP} (default: shared, families, and running)"
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def budgets(args: Namespace) -> int:
    store = Store()
    if args.id:
        found = logged(store.audit_log(args.id))
    else:
        found = [row | {"sandbox_id": None} for row in Ledger(store.home).spent()]
        related = families.listed(store.home)
        for family in related:
            found += [row | {"sandbox_id": family} for row in FamilyLedger(store.home, family).spent()]
        for sandbox in store.list():
            if sandbox["status"] == "running" and sandbox["id"] not in related:
                with suppress(FileNotFoundError):  # it has just ended, and was not to be kept
                    found += [row for row in logged(sandbox["audit_log"]) if row["scope"] == "sandbox"]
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


def period(seconds: object) -> str | None:
    return format_duration(seconds) if isinstance(seconds, int | float) else None
