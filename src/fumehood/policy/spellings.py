"""The other ways in which people write a resource, and in which GitHub's API names one.

Rules that hold something back cover these too. An allow rule never does.
"""

import re
from collections.abc import Iterator
from itertools import product

from fumehood.policy.kinds import GIT, HTTP, Kind
from fumehood.policy.reader import shown

MAX_ALTERNATIVES = 256
ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}|\(([^()]*\|[^()]*)\)")
# As API references and routers write the rest of a path, and then one segment of it.
REST = re.compile(
    r"\{(?:[+*]+[\w-]+|[\w-]+(?:[+*]|\.\.\.|:path|=[^{}]*\*\*))\}|<path:\w+>|\[+\.\.\.\w+\]+"
    r"|(?<=/):\w+[*+]|(?<=/)\.[*+]$"
)
SEGMENT = re.compile(
    r"\$?\{\{? ?[\w.-]*(?:[:=][^{}]*)? ?\}\}?|<[\w:.-]+>|(?<=/)(?:[:$][A-Za-z_]\w*|\[\w+\](?=/|$))"
)
BY_NUMBER = re.compile(
    r"([^/]+(?:/api/v3)?)/(repositories|organizations/\d+/team|teams|organizations|user)/\d+(?=/|$)"
)
BY_NAME = {"repositories": "repos/{}/{}", "organizations": "orgs/{}", "user": "users/{}"}


def _alternatives(source: str) -> set[str]:
    found, todo = {source}, [source]
    while todo and len(found) <= MAX_ALTERNATIVES:
        text = todo.pop()
        if group := ALTERNATIVES.search(text):
            words = group[1].split(",") if group[1] else group[2].split("|")
            fresh = {text[: group.start()] + word.strip() + text[group.end() :] for word in words} - found
            found |= fresh
            todo += fresh
    # Too many to list: a wildcard covers them all.
    return {ALTERNATIVES.sub("**", source)} if todo else found


def meant_by(source: str, kind: Kind) -> set[str]:
    """The patterns, other than itself, that the author of this one may have meant."""
    if kind.resource in ("host", "path"):
        return set()
    found = _alternatives(source.strip())
    found |= {SEGMENT.sub("*", REST.sub("**", one)) for one in found}
    if kind in (HTTP, GIT):
        found |= {re.sub("//+", "/", one) for one in found}
    found |= {one + "**" for one in found if one.endswith("/")}
    if kind is GIT:  # a repository stands for its refs
        found |= {one + "/refs/**" for one in found if "/refs" not in one and not one.endswith("*")}
    return found - {source}


def allow_note(source: str) -> str | None:
    """What to tell the author of an allow rule that looks wider than it is."""
    if not re.search(r"[{<(\[]|/[:$]", source):
        return None
    meant = SEGMENT.sub("*", REST.sub("**", ALTERNATIVES.sub("*", source)))
    if meant == source:
        return None
    return f"{shown(source)} allows only that very text; write a list, or {shown(meant)} for any value"


def by_name(path: str, pattern: str) -> Iterator[str]:
    """Where GitHub names an owner or a repository by number, the names that could fit the pattern.

    Only the server knows which one the number stands for, so it counts as each of them.
    """
    if found := BY_NUMBER.match(path):
        template, words = BY_NAME.get(found[2], "orgs/{}/teams/{}"), pattern.split("/")
        if found[2] == "repositories" or template.partition("/")[0] in words:
            names = {"x", *(word.replace("*", "x") for word in words[1:])}
            for chosen in product(names, repeat=template.count("{}")):
                yield f"{found[1]}/{template.format(*chosen)}{path[found.end() :]}"
