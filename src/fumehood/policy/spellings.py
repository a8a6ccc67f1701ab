"""The other ways in which people write a resource, and in which GitHub's API names one.

Rules that hold something back cover these too. An allow rule never does.
"""

import re
from collections.abc import Iterator
from itertools import product

from fumehood.policy.kinds import AWS, GIT, HTTP, MCP, Kind
from fumehood.policy.reader import shown

MAX_ALTERNATIVES = 256
ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}|\(([^()]*\|[^()]*)\)")
# As API references and routers write the rest of a path, and then one segment of it.
REST = re.compile(
    r"\{(?:[+*]+[\w-]+|[\w-]+(?:[+*]|\.\.\.|:path|=[^{}]*\*\*))\}|<path:\w+>|\[+\.\.\.\w+\]+"
    r"|(?<=/):\w+[*+]|\(\.[*+]\)|(?<=/)\.[*+](?=/|$)|(?<=/)\.\.\.$"
)
SEGMENT = re.compile(
    r"\$?\{\{? ?[\w.-]*(?:[:=][^{}]*)? ?\}\}?|<[\w:.-]+>|(?<=/)(?:[:$][A-Za-z_]\w*|\[\w+\](?=/|$))"
    r"|\(?\[[^\[\]]+\][*+]\)?"
)
BY_NUMBER = re.compile(
    r"([^/]+(?:/api/v3)?)/(repositories|organizations/\d+/team|teams|organizations|user)/\d+(?=/|$)"
)
FORMATS = (".json", ".xml")  # Rails and others route /keys.json to /keys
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


def unicode_forms(text: str) -> set[str]:
    """With its accents composed and decomposed. Editors and keyboards differ, and the two look alike."""
    if text.isascii():
        return {text}
    from unicodedata import normalize

    return {text, normalize("NFC", text), normalize("NFD", text)}


def meant_by(source: str, kind: Kind) -> set[str]:
    """The patterns, other than itself, that the author of this one may have meant."""
    if kind.resource in ("host", "path"):
        return set()
    found = {form for one in _alternatives(source.strip()) for form in unicode_forms(one)}
    found |= {SEGMENT.sub("*", REST.sub("**", one)).removesuffix("$") for one in found}
    if kind in (HTTP, GIT):
        found |= {re.sub("//+", "/", one) for one in found}
    found |= {one + "**" for one in found if one.endswith("/")}
    return {wider for one in found for wider in (one, *_with_contents(one, kind))} - {source}


def _with_contents(source: str, kind: Kind) -> Iterator[str]:
    """A name stands for what it holds, and a star reaches as far as in the protocol's own patterns."""
    parts = source.split("/", 3)
    if kind in (HTTP, MCP) and parts[1:] in ([], ["*"]):  # the whole service
        yield f"{parts[0]}/**"
    elif kind is GIT and source.endswith("*"):  # as in a refspec
        yield f"{source}/**"
    elif kind is GIT and "/refs/" not in source:  # a repository
        yield f"{source}/refs/**"
    elif kind is AWS and len(parts) < 4:  # a region or a bucket
        yield f"{source}/**"
    elif kind is AWS:  # as in IAM
        yield "/".join([*parts[:3], re.sub(r"(?<!\*)\*(?!\*)", "**", parts[3])])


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
