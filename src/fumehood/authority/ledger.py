"""What shared budgets have spent: one SQLite file for all of a user's processes. Every call here blocks.

A row holds a budget's running total at one moment, so what a window holds is the difference of two rows,
however long the history is. Removing a row moves its amount to the next one: later, and so never free sooner.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from fumehood.authority.amounts import EXACT, ZERO, Charge, Receipt, standing
from fumehood.errors import SetupError

VERSION = 1
BUSY_TIMEOUT = 10.0  # seconds
HOUR = 3600 * 10**6  # times are in microseconds
REPAIR = "restore the file; removing it starts every shared budget from zero"
TABLES = f"""
    BEGIN;
    CREATE TABLE budgets (name TEXT PRIMARY KEY, max TEXT, window REAL, longest INTEGER, thinned INTEGER);
    CREATE TABLE totals (name TEXT, time INTEGER, total TEXT, PRIMARY KEY (name, time)) WITHOUT ROWID;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
LATEST = "SELECT time, total FROM totals WHERE name = ? AND time <= ? ORDER BY time DESC LIMIT 1"
THIN = f"""
    DELETE FROM totals WHERE name = ?1 AND time >= ?2 AND time < ?3 AND time NOT IN (
        SELECT max(time) FROM totals WHERE name = ?1 AND time >= ?2 AND time < ?3 GROUP BY time / {HOUR})
"""


def clock() -> int:
    return time.time_ns() // 1000


def span(window: float | None) -> int:
    return min(round((window or 0) * 10**6), 2**62)


class Ledger:
    def __init__(self, folder: str, repair: str = REPAIR) -> None:
        self.path, self.repair = f"{folder}/budgets.sqlite", repair
        self.turn = threading.Lock()  # SQLite would have this process's threads poll for theirs

    def look(self, charges: Sequence[Charge]) -> None:
        """Raises OverBudgetError if one does not fit. Spends nothing."""
        if os.path.lexists(self.path):
            with self.transaction("DEFERRED") as db:
                for charge in charges:
                    charge.added_to(spent_within(db, charge.name, charge.window))

    def reserve(self, charges: Sequence[Charge]) -> tuple[dict[str, Decimal], Receipt]:
        """All or none, and on the disk when it returns. Gives the new totals, and what `refund` takes."""
        with self.transaction("IMMEDIATE") as db:
            totals = {c.name: c.added_to(spent_within(db, c.name, c.window)) for c in charges}
            return totals, [(c.name, append(db, c), c.amount) for c in charges if c.amount]

    def refund(self, receipt: Receipt) -> None:
        with self.transaction("IMMEDIATE") as db:
            for name, moment, amount in receipt:
                since = db.execute(
                    "SELECT time, total FROM totals WHERE name = ? AND time >= ?", (name, moment)
                )
                rows = [(str(EXACT.subtract(_total(total), amount)), name, at) for at, total in since]
                db.executemany("UPDATE totals SET total = ? WHERE name = ? AND time = ?", rows)

    def spent(self) -> list[dict[str, Any]]:
        """Each budget, by the limit and window of the policy that last spent from it."""
        if not os.path.lexists(self.path):
            return []
        with self.transaction("DEFERRED") as db:
            rows = db.execute("SELECT name, max, window FROM budgets ORDER BY name").fetchall()
            return [
                standing(Charge(name, "shared", _total(most), window), spent_within(db, name, window))
                for name, most, window in rows
            ]

    @contextmanager
    def transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        """Opens the file each time, so that nothing is held between calls or across a fork."""
        deadline = time.monotonic() + BUSY_TIMEOUT
        if not self.turn.acquire(timeout=BUSY_TIMEOUT):
            raise self._unusable("database is locked")
        try:
            if not os.path.lexists(self.path):
                self._create()
            address, left = f"file:{quote(os.fsencode(self.path))}?mode=rw", deadline - time.monotonic()
            with closing(
                sqlite3.connect(address, timeout=max(left, 0), isolation_level=None, uri=True)
            ) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute(f"BEGIN {kind}")
                version = db.execute("PRAGMA user_version").fetchone()[0]
                if version > VERSION:
                    raise SetupError(f"{self.path} is from a newer Fumehood", "upgrade Fumehood")
                if version != VERSION:
                    raise self._unusable("it is empty, or not a budget database")
                yield db
                db.execute("COMMIT")  # otherwise closing rolls back
        except (sqlite3.Error, OSError, ArithmeticError, TypeError, ValueError) as error:
            raise self._unusable(str(error)) from None
        finally:
            self.turn.release()

    def _create(self) -> None:
        """It appears whole, so an empty file is damage and not a fresh start."""
        draft = f"{self.path}.{os.urandom(8).hex()}"
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        try:
            with closing(sqlite3.connect(draft, isolation_level=None)) as db:
                db.executescript(TABLES)
            with suppress(FileExistsError):
                os.link(draft, self.path)
        finally:
            os.unlink(draft)

    def _unusable(self, cause: str) -> SetupError:
        remedy = f"check the disk, and {self.repair}"
        if "locked" in cause:
            remedy = "try again; if it lasts, resume or end the process that holds the file"
        return SetupError(f"cannot use {self.path}: {cause}", remedy)


def _total(text: str) -> Decimal:
    total = Decimal(text)
    if not total.is_finite() or total < 0:
        raise ValueError("a total is damaged")
    return total


def _latest(db: sqlite3.Connection, name: str, until: int = 2**63 - 1) -> tuple[int, Decimal]:
    row = db.execute(LATEST, (name, until)).fetchone()
    return (row[0], _total(row[1])) if row else (0, ZERO)


def spent_within(db: sqlite3.Connection, name: str, window: float | None) -> Decimal:
    """A window has no far end: what seems to lie in the future, after the clock stepped back, counts."""
    expired = ZERO if window is None else _latest(db, name, clock() - span(window))[1]
    return _total(str(EXACT.subtract(_latest(db, name)[1], expired)))


def append(db: sqlite3.Connection, charge: Charge, at: int | None = None) -> int:
    name, now = charge.name, clock()
    last, total = _latest(db, name)
    moment = max(now if at is None else at, last + 1)
    db.execute("INSERT INTO totals VALUES (?, ?, ?)", (name, moment, str(EXACT.add(total, charge.amount))))
    known = db.execute("SELECT longest, thinned FROM budgets WHERE name = ?", (name,)).fetchone()
    longest, thinned = known or (0, 0)
    longest = max(longest, span(charge.window))
    horizon = (now - longest) // HOUR * HOUR
    if horizon > thinned:  # beyond every window that this name has had, one row an hour is kept
        db.execute(THIN, (name, thinned, horizon))
    row = name, str(charge.max), charge.window, longest, max(horizon, thinned)
    db.execute("REPLACE INTO budgets VALUES (?, ?, ?, ?, ?)", row)
    return moment
