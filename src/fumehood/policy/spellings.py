"""The other ways in which people write a resource.

Deny and ask rules, and budgets, cover these too. An allow rule never does.
"""

import re

from fumehood.policy.kinds import Kind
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
    if kind.url_paths:  # before a placeholder becomes a star, as that stands for one segment
        found |= {one + "/**" for one in found if one.endswith("/*")}
    found |= {SEGMENT.sub("*", REST.sub("**", one)).removesuffix("$") for one in found}
    if kind.url_paths:
        found |= {re.sub("//+", "/", one) for one in found}
    found |= {one + "**" for one in found if one.endswith("/")}
    found |= {implied for one in found for implied in kind.implied_by(one)}
    return found - {source}


def allow_note(source: str) -> str | None:
    """What to tell the author of an allow rule that looks wider than it is."""
    if not re.search(r"[{<(\[]|/[:$]", source):
        return None
    meant = SEGMENT.sub("*", REST.sub("**", ALTERNATIVES.sub("*", source)))
    if meant == source:
        return None
    return f"{shown(source)} allows only that very text; write a list, or {shown(meant)} for any value"
