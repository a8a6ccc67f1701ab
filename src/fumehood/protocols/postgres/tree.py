"""Small readings of PostgreSQL's parse tree, and the words that describe what is found in it."""

from collections.abc import Iterator
from typing import Any

from fumehood.errors import FumehoodError

Node = dict[str, Any]
SqlAction = tuple[str, str, dict[str, Any]]
"""A verb, `schema.name` and attributes."""


class SqlError(FumehoodError):
    """The text cannot be judged, so it must not be sent. `position` counts characters from 1, or is 0."""

    def __init__(self, sqlstate: str, message: str, position: int = 0, remedy: str = "") -> None:
        super().__init__(message, remedy or "correct the statement")
        self.sqlstate = sqlstate
        self.position = position


class ForbiddenError(Exception):
    """No rule can allow this statement."""


def too_complex() -> SqlError:
    return SqlError("54001", "the statement is too complex to check", remedy="split it into simpler ones")


def strings(nodes: list[Node]) -> list[str]:
    """The parts of a dotted name, or a list of names."""
    return [node["String"].get("sval", "") if "String" in node else "*" for node in nodes]


def dotted(node: Node) -> list[str]:
    """The name of an object in DROP, COMMENT and the like."""
    if "TypeName" in node:
        return strings(node["TypeName"]["names"])
    return strings(node["List"]["items"] if "List" in node else [node])


def table_name(table: Node) -> list[str]:
    schema = "pg_temp" if table.get("relpersistence") == "t" else table.get("schemaname")
    return [schema, table["relname"]] if schema else [table["relname"]]


def assigned(targets: list[Node] | None) -> list[str]:
    """The columns that an INSERT or a SET list names."""
    return sorted({target["ResTarget"]["name"] for target in targets}) if targets else ["*"]


def constant(node: Node) -> str | None:
    """The text of a string, integer or boolean literal."""
    match node.get("A_Const"):
        case {"sval": value}:
            return str(value.get("sval", ""))
        case {"ival": value}:
            return str(value.get("ival", 0))
        case {"boolval": value}:
            return "true" if value.get("boolval") else "false"
    return None


def children(node: Node) -> Iterator[tuple[str, Node]]:
    for key, value in node.items():
        if type(value) is dict:
            yield key, value
        elif type(value) is list:
            for item in value:
                yield from item.items()


def filters(condition: Node | None) -> bool:
    """Whether a condition looks at a column or a cursor. `WHERE true` and `WHERE 1 = 1` do not."""
    pending = [condition] if condition else []
    while pending:
        for key, child in children(pending.pop()):
            if key in ("ColumnRef", "CurrentOfExpr"):
                return True
            pending.append(child)
    return False
