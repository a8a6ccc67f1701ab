"""What a failed command's output complains of. No I/O, and every pattern is linear in a bounded line."""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

MAX_LINE = 2048  # characters; a longer line is data
MAX_CLUES = 24  # the first and the last half of this many
MAX_NAMES = 4  # of one line

Error = Literal["missing", "denied", "read_only", "busy"]
# The C library's words, and the names of its errors. Only these count on standard output.
EXACT: dict[Error, str] = {
    "read_only": r"read-only file ?system|\bEROFS\b",
    "busy": r"resource busy|\bEBUSY\b",
    "denied": r"permission denied|\bEACCES\b",
    "missing": r"no such file|\bENOENT\b|directory nonexistent",
}
MISSING = (
    r"not found|not exist|n't exist|no such|not a (?:valid )?(?:file|directory)|bad interpreter"
    r"|(?:can ?not|can't|could ?not|couldn't|unable to|failed to) "
    r"(?:open|find|read|load|access|stat|cd|connect)"
)
ERRORS = [(error, re.compile(words, re.IGNORECASE)) for error, words in EXACT.items()]
LOOSELY = [*ERRORS, ("missing", re.compile(MISSING, re.IGNORECASE))]
WRITING = re.compile(
    r"(?<![/\w.-])(?:creat(?:e|ing)|touch|mkdir|writ(?:e|ing)|sav(?:e|ing)|output)[ :,]", re.I
)
REMOVING = re.compile(r"(?<![/\w.-])(?:remove|unlink|delete|rename|move|rmdir)[ :,]", re.IGNORECASE)
ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,512}\x07?)")
QUOTED = re.compile(r"(?<!\w)['\"`\u2018\u201c]([^'\"`\u2018\u2019\u201c\u201d]+)['\"`\u2019\u201d]")
LOCAL_URL = re.compile(r"^(?:file|unix):(?://)?")


class Clue(NamedTuple):
    error: Error
    names: tuple[str, ...]  # what may be the path that the error is about, the likeliest first
    verb: Literal["", "write", "remove"] = ""


def lines_of(output: bytes) -> list[str]:
    """Each once, and without colours."""
    lines = re.split(r"[\r\n]+", ESCAPES.sub("", os.fsdecode(output)))
    return list(dict.fromkeys(line.strip() for line in lines if len(line) <= MAX_LINE and line.strip()))


def clues_in(errors: list[str], output: list[str]) -> list[Clue]:
    found = [*_clues(errors, LOOSELY), *_clues(output, ERRORS)]
    return found if len(found) <= MAX_CLUES else found[: MAX_CLUES // 2] + found[-MAX_CLUES // 2 :]


def _clues(lines: list[str], patterns: list[tuple[Error, re.Pattern[str]]]) -> Iterator[Clue]:
    for line in lines:
        for error, words in patterns:
            if found := words.search(line):
                verb: Literal["", "write", "remove"]
                verb = "remove" if REMOVING.search(line) else "write" if WRITING.search(line) else ""
                yield Clue(error, _names(line, found.start()), verb)
                break


def _names(line: str, error_at: int) -> tuple[str, ...]:
    """Most errors read `program: what it did to a path: the error`, or quote the path."""
    fields, before = line.split(": "), line[:error_at].split(": ")[:-1]
    names = QUOTED.findall(line)
    for field in fields[len(before) > 1 :]:
        words = field.split()
        starts = [index for index, word in enumerate(words) if "/" in word]
        if starts and not QUOTED.search(field):
            names += [" ".join(words[starts[0] :]), *(words[index] for index in starts)]
    if not names and before and (len(before) > 1 or " " in before[0]):
        names = before[-1].split()[-1:]
    bare = (LOCAL_URL.sub("", name.lstrip("([<").rstrip(".,:;)]>?!") or name) for name in names)
    return tuple(dict.fromkeys(name for name in bare if name and "://" not in name))[:MAX_NAMES]
