"""What a family has spent of the budgets that are counted by sandbox. Every call here blocks.

Members can have different policies. So spending is entered both under what a budget counts and under its
name, and the larger total applies: neither renaming a budget nor editing it refills it.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from fumehood.authority import families, ledger
from fumehood.authority.amounts import Charge, History, Receipt, empty_charge, standing
from fumehood.errors import SetupError
from fumehood.policy.budgets import Budget

LABELS = "CREATE TABLE IF NOT EXISTS labels (name TEXT PRIMARY KEY, keys TEXT, max TEXT, window REAL)"


def keys_of(budget: Budget) -> list[str]:
    """A name such as budgets[0] is only a place in one policy's list, and so is no key."""
    when = {  # only what is stated, so that a new kind of condition changes no stored key
        name: {key: value for key, value in asdict(condition).items() if value not in (None, ())}
        for name, condition in budget.when.items()
    }
    counts = sorted(budget.action), sorted(budget.resource or ()), when, sorted(budget.sum)
    digest = hashlib.sha256(msgspec.json.encode(counts, order="sorted")).hexdigest()
    is_unnamed = budget.name.startswith("budgets[")
    return [f"counts {digest}"] + ([] if is_unnamed else [f"named {budget.name}"])


class FamilyLedger:
    def __init__(self, state: str, family: str, budgets: Sequence[Budget] = ()) -> None:
        self.family, self.folder = family, families.folder_of(state, family)
        self.budgets = {budget.name: budget for budget in budgets}
        self.keys = {budget.name: keys_of(budget) for budget in budgets}
        self.file = ledger.Ledger(self.folder, "restore the file, or start a sandbox with no snapshot")

    def look(self, charges: Sequence[Charge]) -> None:
        """Raises OverBudgetError if one does not fit. Spends nothing."""
        with self._transaction("DEFERRED") as db:
            for charge in charges:
                charge.added_to(_spent(db, self.keys[charge.name], charge.window))

    def reserve(self, charges: Sequence[Charge]) -> tuple[dict[str, Decimal], dict[str, Receipt]]:
        """All or none. Gives the new totals and, for each budget, what `refund` takes."""
        with self._transaction("IMMEDIATE") as db:
            totals = {c.name: c.added_to(_spent(db, self.keys[c.name], c.window)) for c in charges}
            receipts: dict[str, Receipt] = {}
            for name, entry in self._entries(db, [charge for charge in charges if charge.amount]):
                receipts.setdefault(name, []).append((entry.name, ledger.append(db, entry), entry.amount))
            return totals, receipts

    def refund(self, receipt: Receipt) -> None:
        self.file.refund(receipt)

    def add_history(self, history: History) -> None:
        """What a sandbox spent while it was alone."""
        now = ledger.clock()
        with self._transaction("IMMEDIATE") as db:
            for name, entry in self._entries(db, [empty_charge(self.budgets[name]) for name in history]):
                for age, amount in history[name]:
                    ledger.append(db, replace(entry, amount=amount), now - ledger.span(age))

    def spent(self) -> list[dict[str, Any]]:
        """Each budget, by the limit and window of the policy that last spent from it."""
        if not os.path.lexists(self.file.path):
            return []
        with self._transaction("IMMEDIATE") as db:
            db.execute(LABELS)
            rows = db.execute("SELECT name, keys, max, window FROM labels ORDER BY name").fetchall()
            return [
                standing(
                    Charge(name, "family", Decimal(most), window), _spent(db, keys.split("\n", 1), window)
                )
                for name, keys, most, window in rows
            ]

    def _entries(self, db: sqlite3.Connection, charges: Sequence[Charge]) -> list[tuple[str, Charge]]:
        """One for each key, with its budget's name. Budgets that count the same calls share a key."""
        db.execute(LABELS)
        entries: dict[str, tuple[str, Charge]] = {}
        for charge in sorted(charges, key=lambda one: -(one.window or 0)):  # the longest decides what is kept
            keys = self.keys[charge.name]
            row = charge.name, "\n".join(keys), str(charge.max), charge.window
            db.execute("REPLACE INTO labels VALUES (?, ?, ?, ?)", row)
            for key in keys:
                entries.setdefault(key, (charge.name, replace(charge, name=key)))
        return list(entries.values())

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        # In this order, because the ledger is made before the mark goes.
        is_new = os.path.lexists(mark := f"{self.folder}/{families.UNSPENT}")
        if not (is_new or os.path.lexists(self.file.path)):
            raise SetupError(
                f"{self.file.path} is missing, with what {self.family} and its forks have spent",
                "restore the file, or start a sandbox with no snapshot",
            )
        with self.file.transaction(kind) as db:
            if is_new:
                with suppress(FileNotFoundError):  # another member was first
                    os.unlink(mark)
            yield db


def _spent(db: sqlite3.Connection, keys: Sequence[str], window: float | None) -> Decimal:
    return max(ledger.spent_within(db, key, window) for key in keys)
