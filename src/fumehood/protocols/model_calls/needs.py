"""One thing that a call asks of its provider, and the action that it becomes."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from fumehood.model import Action

MAX_NAME = 256  # of a type, a field or an ID
MAX_URL = 8192  # room for a signed one
MAX_NEEDS = 10_000  # in one call. A long conversation can refer to each of its earlier items

Verb = Literal["tool", "fetch", "mcp", "stored", "unknown"]


class Need(msgspec.Struct, frozen=True, omit_defaults=True):
    verb: Verb
    target: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z", max_length=3 * MAX_URL)]
    field: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]*\Z", max_length=MAX_NAME)] = ""  # where it is
    url: str = ""
    domains: tuple[str, ...] = ()  # those that a tool is limited to

    def action(self, service: str) -> Action:
        stated: dict[str, Any] = {"field": self.field, "url": self.url, "domains": list(self.domains)}
        attributes = {name: value for name, value in stated.items() if value}
        return Action(f"model:{self.verb}", f"{service}/{self.target}", attributes)


def distinct(needs: Iterable[Need]) -> list[Need]:
    """Each once, with the first field that has it."""
    first: dict[Need, Need] = {}
    for need in needs:
        first.setdefault(replace(need, field=""), need)
    return list(first.values())


def inert(name: str) -> str:
    """A name that the workload chose, as a part of a resource. In a rule it matches only itself."""
    return quote(name[:MAX_NAME], "/:@=+", errors="surrogatepass")
