"""The only place that writes HTML. Whatever did not come from `tag` is text, and is escaped."""

import re
from collections.abc import Iterable, Sequence
from html import escape

MAX_TEXT = 600  # characters of one value
# Printable by Python's measure, but drawn as nothing: fillers, joiners and variation selectors.
BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


class Html(str):
    """Markup that is already safe."""


def clip(value: object) -> str:
    """Any value of a log, as bounded text."""
    whole = "" if value is None else str(value)
    if len(whole) <= MAX_TEXT:
        return whole
    kept = MAX_TEXT - 40  # room for the note, so that clipping again changes nothing
    return f"{whole[:kept]} … [{len(whole) - kept:,} more characters]"


def text(value: object) -> Html:
    """Control, bidirectional and invisible characters become escapes, marked to tell them from typed ones."""
    if isinstance(value, Html):
        return value
    return Html("".join(map(_character, clip(value))))


def _character(character: str) -> str:
    if character.isprintable() and not BLANK.match(character):
        return escape(character)
    return f"<mark>{character.encode('unicode_escape').decode()}</mark>"


def join(*children: object) -> Html:
    return Html("".join(map(text, children)))


def tag(name: str, *children: object, kind: str = "") -> Html:
    """`name` and `kind`, the class, are this package's own words."""
    attribute = f' class="{escape(kind)}"' if kind else ""
    return Html(f"<{name}{attribute}>{join(*children)}</{name}>")


def code(value: object) -> Html:
    return tag("code", value)


def note(*children: object) -> Html:
    return tag("p", *children, kind="note") if any(children) else Html()


def badge(word: object, tone: str = "") -> Html:
    return tag("span", word, kind=f"badge {tone}".strip())


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> Html:
    head = tag("thead", tag("tr", *(tag("th", header) for header in headers)))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", head, tag("tbody", *body), kind=kind)


def facts(pairs: Iterable[tuple[str, object]]) -> Html:
    """Leaves out what is empty."""
    return tag("dl", *(join(tag("dt", name), tag("dd", value)) for name, value in pairs if value))


def folded(summary: str, *children: object) -> Html:
    return tag("details", tag("summary", summary), *children)


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
