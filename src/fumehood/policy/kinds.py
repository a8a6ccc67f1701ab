"""The kinds of action: their verbs, what their resources are, and their attributes."""

from typing import Literal

import msgspec

from fumehood.protocols.http import KNOWN_METHODS


class Kind(msgspec.Struct, frozen=True):
    """The actions that share the word before the colon."""

    verbs: tuple[str, ...]  # none, where they are too many to list
    resource: Literal["host", "service", "tool", "path"]  # what its resources are, or start with
    fields: tuple[str, ...] = ()  # the roots under which the caller chooses the names; `only` governs these
    attributes: tuple[str, ...] = ()  # those with fixed names
    amounts: tuple[str, ...] = ()  # known only afterwards, so for a budget's `sum` alone
    literal: bool = False  # no server decodes or tidies its resources

    @property
    def roots(self) -> set[str]:
        return {*self.fields, *self.amounts, *(name.partition(".")[0] for name in self.attributes)}


NET = Kind(("connect",), "host")
HTTP = Kind(KNOWN_METHODS, "service", ("query", "json", "form"), ("graphql.operation", "graphql.fields"))
GIT = Kind(("fetch", "push", "delete"), "service", attributes=("options",))
POSTGRES = Kind(
    ("select", "insert", "update", "delete", "truncate", "ddl", "call", "admin"),
    "service",
    attributes=("columns", "has_where"),
    amounts=("rows",),
    literal=True,
)
AWS = Kind((), "service", ("params",), literal=True)
MCP = Kind(("call", "read", "prompt"), "service", ("args",))
TOOL = Kind(("call",), "tool", ("args",))
FILE = Kind(("write", "delete"), "path")
