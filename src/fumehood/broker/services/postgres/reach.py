"""What lies behind a name: the tables that a view or a function reads, and a table's parents and children.

The session's own connection is asked, since only it sees what its transaction has defined.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote

from fumehood.broker.services.postgres.channel import Channel
from fumehood.broker.services.postgres.guards import ADMIN, CALL, DDL, SELECT
from fumehood.broker.services.postgres.statements import Statement
from fumehood.model import Action
from fumehood.protocols.postgres.catalogues import is_open, resource

# These run SQL given as text, or hold values of every table.
READS_ANY = re.compile(
    r"\b(dblink\w*|crosstab\d?|connectby|xpath_table|ts_stat|ts_rewrite|get_raw_page|bt_page_items"
    r"|(query|cursor|table|schema|database)_to_xml\w*|pg_stats(_ext\w*)?|pg_statistic(_ext_data)?|pg_toast\w*)\b"
)
# These give the server code of the client's own, or reach its files.
RUNS_ANY = re.compile(
    r"pg_catalog\.(do|create_(function|trig|event_trig|policy|foreign_table)|alter_policy|rule|load"
    r"|import_foreign_schema|copy_(file|program)|lo_import|pg_read_\w*file|pg_logical_slot_\w+)"
)

# Every name is qualified, because a temporary table or type could hide it. `to_regclass` also finds
# a table that is newer than the transaction's snapshot, as the statement itself will.
NAMED = b"""
  FROM edges LEFT JOIN pg_catalog.pg_class c ON class = 1259 AND c.oid = target
  LEFT JOIN pg_catalog.pg_operator o ON class = 2617 AND o.oid = target
  LEFT JOIN pg_catalog.pg_proc p ON class <> 1259 AND p.oid = coalesce(o.oprcode::pg_catalog.oid, target)
  LEFT JOIN pg_catalog.pg_namespace n ON n.oid = coalesce(c.relnamespace, p.pronamespace)
"""
LINKS = b"SELECT link, n.nspname, coalesce(c.relname, p.proname), p.oid IS NOT NULL, detail" + NAMED
OF_RELATION = b"""
WITH own AS (
  SELECT oid, nspname FROM pg_catalog.pg_namespace
  WHERE nspname = $1 OR ($1 = 'pg_temp' AND oid = pg_catalog.pg_my_temp_schema())
), found AS (
  SELECT CASE WHEN pg_catalog.has_schema_privilege(oid, 'USAGE')
    THEN pg_catalog.to_regclass(pg_catalog.format('%I.%I', nspname, $2::pg_catalog.name))::pg_catalog.oid
    ELSE (SELECT c.oid FROM pg_catalog.pg_class c WHERE relnamespace = own.oid AND relname = $2) END AS id
  FROM own
), edges (link, class, target, detail) AS (
  SELECT 'self', 1259::pg_catalog.oid, id, NULL::pg_catalog.text FROM found WHERE id IS NOT NULL
  UNION SELECT 'parent', 1259, inhparent, NULL FROM found JOIN pg_catalog.pg_inherits ON inhrelid = id
  UNION SELECT 'child', 1259, inhrelid, NULL FROM found JOIN pg_catalog.pg_inherits ON inhparent = id
  UNION SELECT 'uses', refclassid, refobjid,
    CASE WHEN pg_catalog.strpos(ev_action::pg_catalog.text, ':varattno 0 ') > 0 THEN '*' ELSE attname END
  FROM found JOIN pg_catalog.pg_rewrite r ON ev_class = id AND ev_type = '1'
  JOIN pg_catalog.pg_depend ON classid = 2618 AND objid = r.oid AND refclassid IN (1259, 1255, 2617)
  LEFT JOIN pg_catalog.pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
  WHERE refobjid <> id
)
"""
OF_FUNCTION = b"""
WITH found AS (
  SELECT p.oid AS id, lanname,
    CASE WHEN lanname NOT IN ('c', 'internal') THEN pg_catalog.lower(prosrc) END body
  FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = prolang
  JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace WHERE nspname = $1 AND proname = $2
), edges (link, class, target, detail) AS (
  SELECT CASE WHEN lanname IN ('sql', 'plpgsql') THEN 'body' ELSE 'opaque' END, 1255::pg_catalog.oid, id, body
  FROM found WHERE body IS NOT NULL
  UNION SELECT 'uses', refclassid, refobjid, '*' FROM found
  JOIN pg_catalog.pg_depend ON classid = 1255 AND objid = id AND refclassid IN (1259, 1255, 2617)
  UNION SELECT 'mentions', 1259, oid, '*' FROM found, pg_catalog.pg_class
  WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
    AND pg_catalog.strpos(body, pg_catalog.lower(relname::pg_catalog.text COLLATE "default")) > 0
  UNION SELECT 'mentions', 1255, oid, '*' FROM found, pg_catalog.pg_proc
  WHERE oid >= 16384
    AND pg_catalog.strpos(body, pg_catalog.lower(proname::pg_catalog.text COLLATE "default")) > 0
)
"""


class Link(NamedTuple):
    kind: str
    schema: str
    name: str  # empty if the object is newer than the transaction's snapshot
    function: bool
    detail: str  # a column, or a function's body


class Reach:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.judge = channel, channel.judge
        self.known: dict[tuple[bool, str], list[Link]] = {}  # until the schema may have changed

    async def links(self, where: str, function: bool = False) -> list[Link]:
        if (function, where) not in self.known:
            schema, _, name = where.partition("/")[2].partition(".")
            sql = (OF_FUNCTION if function else OF_RELATION) + LINKS
            rows = await self.channel.rows(sql, unquote(schema), unquote(name))
            self.known[function, where] = [Link(a, b, c, d == "t", e) for a, b, c, d, e in rows]
        return self.known[function, where]

    async def relatives(self, where: str, kind: str) -> list[str]:
        """All of a table's ancestors ("parent") or descendants ("child")."""
        found = [where]
        for one in found:
            linked = [
                self.place(link.schema, link.name) for link in await self.links(one) if link.kind == kind
            ]
            found += [other for other in linked if other not in found]
        return found[1:]

    def place(self, schema: str, name: str) -> str:
        return f"{self.judge.service}/{resource(re.sub(r'^pg_temp_[0-9]+$', 'pg_temp', schema), name)}"

    async def behind(self, statement: Statement, everything: bool = False) -> list[Action]:
        """The actions that the statement amounts to without naming them, as far as the policy cares."""
        guards = self.judge.guards()
        named = statement.actions + statement.resumes
        found = {key(action): action for action in named}
        pending, skip = list(found.values()), len(found)
        for action in pending:
            followed = everything or (guards.reads and not guards.is_window(action))
            for other in await self.next_to(action) if followed else ():
                if found.setdefault(key(other), other) is other:
                    pending.append(other)
        for action in pending:
            if action.name == DDL or (action.name == SELECT and guards.reads):  # writes are measured
                family = await self.relatives(action.resource, "parent")
                if action.name == SELECT:
                    family += await self.relatives(action.resource, "child")
                for where in family:
                    other = Action(action.name, where, action.attributes)
                    found.setdefault(key(other), other)
        return list(found.values())[skip:]

    async def next_to(self, action: Action) -> list[Action]:
        if action.name == DDL:  # it can rename a table or a column, and its errors quote rows
            return [Action(SELECT, action.resource, {"columns": ["*"], "has_where": True})]
        if action.name not in (SELECT, CALL, ADMIN):
            return []
        name = action.resource.partition("/")[2]
        if action.name != SELECT or name.startswith("pg_"):
            if RUNS_ANY.fullmatch(name) or READS_ANY.search(name):
                self.unseen(action)
            if name.startswith("pg_") and not name.startswith("pg_temp."):
                return []
        links = await self.links(action.resource, action.name != SELECT)
        body = "\n".join(link.detail for link in links if link.kind == "body")
        if any(link.kind == "opaque" or not link.name for link in links):
            self.unseen(action)
        if re.search(r"\bexecute\b|\bu&\"", body) or READS_ANY.search(body):
            self.unseen(action)
        columns: dict[tuple[bool, str], set[str]] = {}
        for link in links:
            word = rf"(?<!\w){re.escape(link.name.lower())}(?!\w)"
            used = link.kind == "uses" or (link.kind == "mentions" and re.search(word, body))
            if used and not is_open(link.schema, link.name, ["*"]):
                columns.setdefault((link.function, self.place(link.schema, link.name)), set()).add(
                    link.detail
                )
        has_where = action.attributes.get("has_where", True)
        return [
            Action(CALL, where)
            if function
            else Action(SELECT, where, {"columns": sorted(names - {""}), "has_where": has_where})
            for (function, where), names in columns.items()
        ]

    def unseen(self, action: Action) -> None:
        """Raises, unless a person will be asked about this very action."""
        if self.judge.guards().reads and self.judge.ruling(action).effect != "ask":
            reason = f"the policy restricts some reads, and what {action.resource} reads cannot be seen"
            remedy = f"to trust it with every table, allow {action.name} in a rule that names it with no *"
            raise self.judge.refusal("unseen", reason, remedy, action)


def key(action: Action) -> tuple[object, ...]:
    attributes = action.attributes
    return action.name, action.resource, attributes.get("has_where"), *attributes.get("columns", ())
