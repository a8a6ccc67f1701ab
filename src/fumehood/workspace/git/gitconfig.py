"""Git's config files as text: read, written and edited without running git, which would obey them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}
# Most lines, in one step each.
PLAIN = re.compile(r"[ \t]*([A-Za-z][A-Za-z0-9-]*) = ([^\s\"\\#;]+)\n")
WELL_FORMED = re.compile(r"[a-z0-9-]+(\.[^\n\0]*)?\.[a-z][a-z0-9-]*")


class Setting(NamedTuple):
    key: str  # `section.name` or `section.subsection.name`; only the subsection keeps its case
    value: str
    name: str = ""  # as it was spelled

    @property
    def section(self) -> str:
        """With the subsection."""
        return self.key.rpartition(".")[0]


class _Line(NamedTuple):
    start: int
    end: int
    section: str
    setting: Setting | None  # or it is a section's header


@lru_cache(maxsize=32)
def parse(content: bytes) -> tuple[Setting, ...]:
    """Never fails: what is malformed is passed over."""
    return tuple(line.setting for line in _lines(_text(content)) if line.setting)


def last_value(contents: Iterable[bytes], key: str) -> str | None:
    """The value that git would use, of config files in the order in which it reads them."""
    values = [setting.value for content in contents for setting in parse(content) if setting.key == key]
    return values[-1] if values else None


def by_key(settings: Iterable[Setting]) -> dict[str, list[Setting]]:
    found: dict[str, list[Setting]] = {}
    for setting in settings:
        found.setdefault(setting.key, []).append(setting)
    return found


def differences(old: Iterable[Setting], new: Iterable[Setting]) -> dict[str, list[Setting]]:
    """The new settings of each key whose values differ. A key that was removed has none."""
    before, after = by_key(old), by_key(new)
    return {
        key: after.get(key, [])
        for key in after | before
        if [s.value for s in before.get(key, ())] != [s.value for s in after.get(key, ())]
    }


def render(settings: Iterable[Setting]) -> bytes:
    """As git itself would write them."""
    lines, section = [], None
    for setting in settings:
        if setting.section != section:
            lines.append(_header(section := setting.section))
        lines.append(_assignment(setting))
    return os.fsencode("".join(lines))


def edit(content: bytes, changes: Mapping[str, Sequence[Setting]]) -> bytes:
    """Gives each key these settings in place of its own, and leaves the rest of the text as it is."""
    text = _text(content)
    lines = _lines(text)
    last = {line.section: index for index, line in enumerate(lines)}
    last_of_key = {line.setting.key: index for index, line in enumerate(lines) if line.setting}
    added: dict[int, list[Setting]] = {}
    for key, settings in changes.items():
        added.setdefault(last_of_key.get(key, last.get(key.rpartition(".")[0], -1)), []).extend(settings)
    left = {line.section for line in lines if line.setting and line.setting.key not in changes}
    left |= {setting.section for settings in changes.values() for setting in settings}
    emptied = {key.rpartition(".")[0] for key in changes} - left
    pieces, at = [], 0
    for index, line in enumerate(lines):
        is_removed = line.setting.key in changes if line.setting else line.section in emptied
        pieces.append(text[at : line.start if is_removed else line.end])
        at = line.end
        if (is_removed and line.setting) or added.get(index):
            kept = "".join(pieces)
            pieces = [kept, "\n" * (kept[-1:] not in ("", "\n")), *map(_assignment, added.get(index, ()))]
    edited = os.fsencode("".join(pieces) + text[at:]) + render(added.get(-1, ()))
    wanted = [s for s in parse(content) if s.key not in changes] + [
        s for new in changes.values() for s in new
    ]
    # Such as after a last line that ends in a backslash.
    return render(wanted) if differences(wanted, parse(edited)) else edited


def _text(content: bytes) -> str:
    text = os.fsdecode(content).removeprefix("\ufeff")
    return (text if text.endswith("\n") or not text else text + "\n").replace("\r\n", "\n")


def _lines(text: str) -> list[_Line]:
    lines, section, at = [], "", 0
    text += "\n"
    while at < len(text):
        start = at
        if plain := PLAIN.match(text, at):
            name, value, at = plain[1], plain[2], plain.end()
        else:
            while text[at] != "\n" and text[at].isspace():
                at += 1
            if text[at] == "[":
                header, at = _scan(text, at + 1, "]\n")
                name, _, subsection = header.partition(" ")
                section = f"{name.lower()}.{subsection.lstrip()}" if subsection else name.lower()
                at += text[at : at + 1] == "\n" and text[at - 1] != "\n"
                lines.append(_Line(start, at, section, None))
                continue
            begin = at
            while text[at] not in "=\n#;":
                at += 1
            name, value = text[begin:at].strip(), "true"
            if text[at] == "=":
                value, at = _scan(text, at + 1, "\n")
            else:
                at = text.index("\n", at) + 1
        if WELL_FORMED.fullmatch(key := f"{section}.{name.lower()}") and "." not in name:
            lines.append(_Line(start, at, section, Setting(key, value, name)))
    return lines


def _scan(text: str, at: int, ends: str) -> tuple[str, int]:
    """Undo quotes and escapes up to one of `ends` or a comment. Returns the text and where to go on."""
    out: list[str] = []
    quoted, kept = False, 0
    while at < len(text):
        char, at = text[at], at + 1
        if char == "\n" or (char in ends and not quoted):
            break
        if char in "#;" and not quoted:
            at = text.index("\n", at) + 1
            break
        if char in " \t" and not quoted:
            out += " " if out else ""
            continue
        if char == '"':
            quoted = not quoted
        elif char == "\\":
            out += ESCAPES.get(text[at], text[at]) if ends == "\n" else text[at]
            at += 1
        else:
            out.append(char)
        kept = len(out)
    return "".join(out[:kept]), at


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


def _header(section: str) -> str:
    name, dot, subsection = section.partition(".")
    return f'[{name} "{_escaped(subsection)}"]\n' if dot else f"[{name}]\n"


def _assignment(setting: Setting) -> str:
    value = _escaped(setting.value).replace("\n", "\\n").replace("\t", "\\t")
    quote = '"' * (value != value.strip(" ") or bool(re.search("[#;\r]", value)))
    return f"\t{setting.name or setting.key.rpartition('.')[2]} = {quote}{value}{quote}\n"
