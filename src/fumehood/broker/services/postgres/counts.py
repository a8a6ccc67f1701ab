"""What a transaction has changed, by the server's own counters and locks."""

from collections.abc import Iterator
from typing import NamedTuple

# The counters include earlier transactions and savepoints that were rolled back, so only a difference
# between two readings means anything. A table that was changed for good is still locked.
# As in catalogue.py, no name or operator may be one that the client could have defined.
READING = b"""
WITH locks AS (
  SELECT relation AS oid, pg_catalog.bool_or(mode = 'AccessExclusiveLock') AS exclusive
  FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND locktype = 'relation'
    AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock') GROUP BY relation
), tables AS (
  SELECT oid, relnamespace, relname, relkind, exclusive IS NOT NULL AS locked,
    CASE WHEN exclusive AND c.xmin IS NULL THEN 0
         WHEN exclusive AND pg_catalog.age(c.xmin) <= 0 THEN relfilenode END AS rewritten,
    pg_catalog.pg_stat_get_xact_tuples_inserted(oid) AS i,
    pg_catalog.pg_stat_get_xact_tuples_updated(oid) AS u,
    pg_catalog.pg_stat_get_xact_tuples_deleted(oid) AS d
  FROM pg_catalog.pg_class c FULL JOIN locks USING (oid)
  WHERE oid >= '16384' AND (relkind IS NULL OR relkind IN ('r', 'f'))
)
SELECT t.oid, nspname::pg_catalog.text, relname::pg_catalog.text, relkind, locked, rewritten, i, u, d
FROM tables t LEFT JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE locked OR i + u + d > 0
UNION ALL SELECT pg_catalog.max(oid), pg_catalog.current_setting('search_path')::pg_catalog.text, (
    SELECT pg_catalog.string_agg(pg_catalog.md5(pg_catalog.concat(name, '/', statement)), ' ')
    FROM pg_catalog.pg_cursors WHERE is_holdable AND creation_time >= pg_catalog.now()
  ), '-', pg_catalog.current_setting('track_counts') = 'on', NULL, 0, 0, 0 FROM pg_catalog.pg_class
"""
TABLES = b"SELECT oid FROM pg_catalog.pg_class WHERE relkind IN ('r', 'p', 'f') AND oid >= '16384'"


class TableCounts(NamedTuple):
    schema: str
    name: str  # empty if it was dropped, or is newer than the transaction's snapshot
    foreign: bool
    locked: bool
    rewritten: str  # its file, if this transaction has truncated, altered or dropped it
    rows: tuple[int, ...]  # inserted, updated, deleted


class TableChange(NamedTuple):
    table: TableCounts
    rows: tuple[int, ...] = ()
    truncated: bool = False
    uncountable: str = ""  # why


class Counts:
    def __init__(self, rows: list[list[str]]) -> None:
        self.tables: dict[int, TableCounts] = {}
        for oid, schema, name, kind, flag, rewritten, *counts in rows:
            if kind == "-":
                self.newest, self.tracking = int(oid), flag == "t"
                self.search_path, self.held_cursors = schema, set(name.split())
            else:
                totals = tuple(map(int, counts))
                self.tables[int(oid)] = TableCounts(schema, name, kind == "f", flag == "t", rewritten, totals)

    def any_locked(self) -> bool:
        return any(table.locked for table in self.tables.values())

    def since(self, earlier: "Counts", redefines: bool, tables: set[int] | None) -> Iterator[TableChange]:
        """With `redefines`, the statement was allowed to alter and drop tables.

        Given the `tables` that there were before it, whatever else is gone was an index or the like.
        """
        for oid, table in self.tables.items():
            before = earlier.tables.get(oid, table._replace(rewritten="", rows=(0, 0, 0)))
            rows = tuple(now - then for now, then in zip(table.rows, before.rows, strict=True))
            emptied = min(rows) < 0 or table.rewritten not in ("", before.rewritten)
            if not table.locked or (table.rewritten == "0" and (redefines or oid > earlier.newest)):
                continue  # the second is a scratch table: made and dropped since the earlier reading
            if not table.name and tables is not None and oid not in tables and oid <= earlier.newest:
                continue
            if emptied and not redefines and oid <= earlier.newest:
                yield TableChange(table, truncated=True, uncountable="was truncated, altered or dropped")
            elif table.foreign and not redefines:
                yield TableChange(table, uncountable="is a foreign table")
            elif not (self.tracking and earlier.tracking):
                yield TableChange(table, uncountable="is on a server that has track_counts off")
            elif max(rows) > 0:
                yield TableChange(table, rows)
