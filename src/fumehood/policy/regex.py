"""Regular expressions in Python's syntax, run by RE2, which never backtracks.

RE2 has a dialect of its own: its \\w and \\d are ASCII, and it has no verbose mode. A deny rule must not
miss for that, so `re` says which characters each piece stands for, and RE2 is given them outright.
Characters that the regex cannot tell apart share one stand-in, which keeps RE2's program small.
"""

import re
from collections.abc import Iterable
from itertools import chain, count
from typing import Any

from fumehood.policy.patterns import UnreadableError, WorkLimit, literal, re2_compile

MAX_INPUT = 4096
MAX_COUNT = 1000  # RE2's bound on a repeat, and on the product of nested ones
MAX_SIZE = 1 << 20  # of the text that RE2 is given
ASCII = "".join(map(chr, range(128)))
WORD = re.compile(r"\w")
TOKEN = re.compile(
    r"""(?P<comment>\(\?\#(?:\\.|[^\\)])*\))
    | (?P<flags>\(\?(?P<on>[aiLmsux]*)(?:-(?P<off>[imsx]+))?[:)])
    | (?P<unsupported>\(\?(?!P<)|\\(?![0-7]{3})[1-9])
    | (?P<open>\((?:\?P<[^>]*>)?)
    | (?P<repeat>[*+?]|\{(?!\})(?P<least>[0-9]*)(?P<comma>,?)(?P<most>[0-9]*)\})(?P<mode>[?+]?)
    | (?P<anchor>[$^]|\\[AZzbB])
    | \[\^?+(?:\\.|[^\\])(?:\\.|[^\\\]])*\]
    | \\(?:x..|u.{4}|U.{8}|N\{[^}]*\}|0[0-7]{0,2}|[0-7]{3}|.)
    | .""",
    re.VERBOSE | re.DOTALL,
)
UNSUPPORTED = "back-references, look-arounds and atomic groups are not supported"

Count = tuple[int, int | None]
Piece = str | re.Pattern[str] | Count  # RE2's own text; one character; or how often what came before repeats


class Regex:
    """Raises ValueError for back-references and the like."""

    def __init__(self, source: str, ignore_case: bool = False) -> None:
        self.source = source
        try:
            re.compile(source)
            self.pieces = _pieces(source, {"i"} if ignore_case else set())
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None
        self.letters = {piece for piece in self.pieces if isinstance(piece, re.Pattern)}
        self.has_boundary = bool({r"\b", r"\B"}.intersection(self.pieces))
        self.for_ascii: tuple[dict[int, str], Any] | None = None

    def matches(self, value: str, work: WorkLimit | None = None) -> bool:
        """Whether the whole value matches. Raises ValueError if it cannot be judged."""
        if len(value) > MAX_INPUT:
            raise ValueError(f"is over {MAX_INPUT} characters long")
        work = work or WorkLimit()
        # Python's `$` also stands before a final line break.
        if value.endswith("\n") and "$" in self.pieces[:-1] and any(one.match("\n") for one in self.letters):
            raise ValueError("ends with a line break, and the regex has $ before its end")
        if not value.isascii() and self.has_boundary and re.search(r"\(\?[imsux]*a", self.source):
            raise ValueError("is not ASCII, and the regex has \\b and the flag a")
        if not value and r"\B" in self.pieces:  # on which Python's own versions disagree
            raise ValueError("is empty, and the regex has \\B")
        if value.isascii():
            stand_ins, program = self.for_ascii = self.for_ascii or self._compiled(ASCII)
        else:
            work.spend(200 + len(self.letters) * (20 + len(set(value))))
            stand_ins, program = self._compiled(sorted(set(value)))
            work.spend(program.programsize)
        work.spend(20 + len(value) * (16 + program.programsize) // 512)
        return program.fullmatch(value.translate(stand_ins).encode()) is not None

    def _stand_ins(self, alphabet: Iterable[str]) -> dict[str, str]:
        """RE2's \\b knows only ASCII, so where that matters a letter of any alphabet gets an ASCII one."""
        words = iter(WORD.findall(ASCII))
        others = chain(WORD.sub("", ASCII).replace("\n", ""), map(chr, count(128)))
        found, by_class = {}, dict[tuple[bool, ...], str]()
        for letter in alphabet:
            is_word = self.has_boundary and bool(WORD.match(letter))
            key = (letter == "\n", is_word, *(bool(one.match(letter)) for one in self.letters))
            if key not in by_class:
                by_class[key] = letter if letter == "\n" else next(words if is_word else others, "")
            if not by_class[key]:
                raise ValueError("has too many different letters for a regex with \\b")
            found[letter] = by_class[key]
        return found

    def _compiled(self, alphabet: Iterable[str]) -> tuple[dict[int, str], Any]:
        """The table that turns a value into stand-ins, and the program that reads those."""
        stand_ins = self._stand_ins(alphabet)
        examples = sorted({new: old for old, new in stand_ins.items()}.items())
        sets = {one: _one_of([new for new, old in examples if one.match(old)]) for one in self.letters}
        groups: list[list[tuple[str, int]]] = [[]]  # each item's text, and the product of its repeats
        for piece in self.pieces:
            if isinstance(piece, tuple):
                groups[-1][-1] = _repeated(*groups[-1][-1], *piece)
            elif piece == "(":
                groups.append([])
            elif piece == ")":
                items = groups.pop()
                weight = max((weight for _, weight in items), default=1)
                groups[-1].append((f"(?:{''.join(text for text, _ in items)})", weight))
            else:
                groups[-1].append((piece if isinstance(piece, str) else sets[piece], 1))
        table = {ord(old): new for old, new in stand_ins.items()}
        return table, re2_compile("".join(text for text, _ in groups[0]))


def _pieces(source: str, flags: set[str]) -> list[Piece]:
    pieces: list[Piece] = []
    outer, at = [], 0
    while token := TOKEN.match(source, at):
        text, at = token[0], token.end()
        if "x" in flags and text == "#":
            at += len(re.findall(r"(?s)\A(?:\\.|[^\\\n])*", source[at:])[0])
        elif token["comment"] or ("x" in flags and text in " \t\n\r\v\f"):
            pass
        elif token["unsupported"] or token["mode"] == "+":
            raise ValueError(UNSUPPORTED)
        elif token["flags"] or token["open"]:
            if not text.endswith(")"):
                outer.append(flags)
                pieces.append("(")
            on = set(token["on"] or "")
            flags = (flags - ({"a", "u"} if on & {"a", "u"} else set()) | on) - set(token["off"] or "")
        elif text in "|)":
            flags = outer.pop() if text == ")" else flags
            pieces.append(text)
        elif token["repeat"]:
            pieces.append(_count(token))
        elif token["anchor"]:
            pieces.append(f"(?m:{text})" if text in "^$" and "m" in flags else text.replace("Z", "z"))
        else:
            pieces.append(re.compile(f"(?{''.join(flags - {'x'})}:{text})"))
    return pieces


def _count(token: re.Match[str]) -> Count:
    if token["least"] is None:
        return int(token["repeat"] == "+"), 1 if token["repeat"] == "?" else None
    least = int(token["least"] or 0)
    return least, int(token["most"]) if token["most"] else None if token["comma"] else least


def _one_of(letters: list[str]) -> str:
    runs: list[list[str]] = []
    for letter in letters:
        if not runs or ord(runs[-1][1]) + 1 != ord(letter):
            runs.append([letter, letter])
        runs[-1][1] = letter
    members = "".join(f"{literal(first)}-{literal(last)}" for first, last in runs)
    return f"[{members}]" if members else r"[^\x00-\x{10ffff}]"


def _repeated(text: str, weight: int, least: int, most: int | None) -> tuple[str, int]:
    """In several parts, where one would be over RE2's bound."""
    if most is not None and most >= MAX_INPUT:
        most = None  # no value is long enough to tell the difference
    step, times = MAX_COUNT // weight, most or least
    if len(text) * (times // step + 1) > MAX_SIZE:
        raise UnreadableError("a rule's regex takes too long to judge; give it smaller repeats")
    parts = [
        f"(?:{text}){{{min(step, max(least - done, 0))},{min(step, times - done)}}}"
        for done in range(0, times, step)
    ]
    return f"(?:{''.join(parts)}{f'(?:{text})*' if most is None else ''})", weight * max(min(step, times), 1)
