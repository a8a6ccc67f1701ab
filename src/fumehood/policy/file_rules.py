"""How far the resource of a deny or ask rule reaches among files: as far as it would in .gitignore.

A pattern is read name by name, and no step backtracks, because the workload chooses the paths.
"""

import os
import re
from collections.abc import Hashable, Iterator
from functools import cached_property

from fumehood.errors import PolicyError
from fumehood.policy.reader import shown

MAX_READINGS = 256  # patterns that one resource's braces and commas stand for
CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
MEMBER = r"\[:([a-z]+):\]|(\\.|[^\\])(?:-(\\.|[^\\\]]))?"
TOKEN = re.compile(
    r"\*+|\\.|\[[!^]?+(?:\[:[a-z]+:\]|\\.|[^\\])(?:\[:[a-z]+:\]|\\.|[^\\\]]|(?!))*+\]|.", re.DOTALL
)
IN_A_NAME = re.compile(r"([^/*]\*)\*.*|\*\*[^/*].*")  # from a `**` that is not a whole name, to the end


def _one_character(token: str) -> str:
    """As a regular expression."""
    if token == "?":
        return "."
    if len(token) < 3:
        return re.escape(token[-1])
    negated, members = token[1] in "!^", []
    for named, first, last in re.findall(MEMBER, token[1 + negated : -1], re.DOTALL):
        if named:
            members.append(CLASSES.get(named, ""))
        else:  # git takes a backward range for its first character
            members.append(f"{re.escape(first[-1])}-{re.escape(max(first[-1], last[-1:]))}")
    return f"[{'^' * negated}{''.join(members)}]" if any(members) else "(?!)"


def _name_test(segment: str) -> re.Pattern[str] | None:
    """None for `**`. Each run between two stars takes its first fit, which is always the best."""
    if len(segment) > 1 and not segment.strip("*"):
        return None
    runs = [""]
    for token in TOKEN.findall(segment):
        if token[0] == "*":
            runs.append("")
        else:
            runs[-1] += _one_character(token)
    middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    return re.compile(runs[0] + middle + (f".*{runs[-1]}" if runs[1:] else ""), re.DOTALL)


class Glob:
    """One line of a .gitignore."""

    def __init__(self, line: str) -> None:
        self.segments = [name for name in line.split("/") if name not in ("", ".")]
        if "/" not in line.rstrip("/") and line.rstrip("/") != ".":
            self.segments.insert(0, "**")
        self.tests = [_name_test(segment) for segment in self.segments]
        self.start = self._past_stars({0})

    def positions(self, path: str) -> set[int]:
        """How many segments the path can use up. All of them, if it or a folder above it matches."""
        tests, reached = self.tests, self.start
        for name in path.split("/"):
            if not reached or len(tests) in reached:
                break
            stays = {at for at in reached if tests[at] is None}
            moves = {at + 1 for at in reached if (test := tests[at]) and test.fullmatch(name)}
            reached = self._past_stars(stays | moves)
        return reached

    def _past_stars(self, reached: set[int]) -> set[int]:
        for at in list(reached):
            while at < len(self.tests) and self.tests[at] is None and at + 1 not in reached:
                reached.add(at := at + 1)
        return reached

    def matches(self, path: str) -> bool:
        return len(self.tests) in self.positions(path)


def expansions(source: str) -> list[str]:
    """The resource as written, and as a shell's braces, a list or a Windows path would have it."""
    found, todo = {source: None}, [source]
    while todo:
        text = todo.pop()
        if braces := re.search(r"(?<!\\)\{([^{}]*,[^{}]*)\}", text):
            before, after = text[: braces.start()], text[braces.end() :]
            fresh = [before + one.strip() + after for one in braces[1].split(",")]
        else:
            fresh = [item.strip() for item in re.split(r"(?<!\\)[,|](?![^[]*\])", text)]
            fresh.append(re.sub(r"(?<=[\w*])\\(?=[\w*])", "/", text))
        for one in fresh:
            if one not in found and one.strip("/"):
                found[one] = None
                todo.append(one)
        if len(found) > MAX_READINGS:
            raise PolicyError(
                f"{shown(source)} stands for more than {MAX_READINGS} patterns", "write it as a list"
            )
    return list(found)


def check_file_pattern(source: str) -> None:
    """Refuses what cannot be read as it was meant."""
    for line in expansions(source):
        if line.startswith("/"):
            remedy = (
                f"for the top of the workspace write {shown('.' + line)}; an absolute path is not matched"
            )
        elif not line or line.startswith("~/") or line == "~" or ".." in line.split("/"):
            remedy = 'start at the workspace, with no ~ or ..: "infra/**"'
        elif line.startswith("!"):
            remedy = "a rule has no exceptions, so name what it covers; for a name with ! first, write \\!"
        elif re.search(r"(?<!\\)\{[^{},]+\.\.[^{},]+\}", line):
            remedy = 'write the range as "[1-3]" or "{1,2,3}"'
        else:
            continue
        raise PolicyError(f"{shown(source)} can match no file as it is meant to", remedy)


def _as_bytes(text: str) -> str:
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


class FilePattern:
    """Matches by bytes, as git does, and also without regard to case."""

    def __init__(self, source: str) -> None:
        self.lines = expansions(source)
        self.exact = [Glob(_as_bytes(line)) for line in self.lines]
        self.folded = [Glob(line.casefold()) for line in self.lines]

    def matches(self, path: str) -> bool:
        folded, exact = path.casefold(), _as_bytes(path)
        return any(g.matches(folded) for g in self.folded) or any(g.matches(exact) for g in self.exact)

    @cached_property
    def _own_line(self) -> str:
        """Covers a rule's own reading, in which brackets are plain and `**` in a name crosses folders."""
        plain = re.sub(r"[?[\\]", r"\\\g<0>", self.lines[0].casefold())
        return IN_A_NAME.sub(r"\1/**", plain)

    @cached_property
    def _leads(self) -> list[Glob]:
        return [*self.folded, Glob(self._own_line)]

    @cached_property
    def _own(self) -> Glob | None:
        """That reading, which starts at the top; None if the others cover it."""
        return None if self._own_line == self.lines[0].casefold() else Glob("./" + self._own_line)

    def state(self, folder: str) -> tuple[Hashable, ...]:
        """Equal for two folders only if the same paths beneath them match. Empty if none can."""
        folded, exact = folder.casefold(), _as_bytes(folder)
        walks = [*((glob, folded) for glob in self.folded), *((glob, exact) for glob in self.exact)]
        reached = [frozenset(glob.positions(path)) for glob, path in walks]
        if any(len(glob.tests) in at for (glob, _), at in zip(walks, reached, strict=True)):
            return ("all",)
        if self._own:
            reached.append(frozenset(self._own.positions(folded)))
            if len(self._own.tests) in reached[-1]:  # from here on the glob matches more than the rule does
                return ("at", folder)
        return tuple(reached) if any(reached) else ()

    def may_hold(self, folder: str) -> bool:
        """Whether anything at or beneath the path could match."""
        return any(glob.positions(folder.casefold()) for glob in self._leads)

    def depends_on(self, folder: str) -> bool:
        """Whether something could match because it is at or beneath this path, and not wherever it is."""
        moved = (glob.positions(folder.casefold()) - glob.start for glob in self._leads)
        return (
            any(moved) or any(len(glob.tests) in glob.start for glob in self._leads) or self.matches(folder)
        )

    def examples_beneath(self, folder: str) -> Iterator[str]:
        """For each reading that spells this folder out, a path beneath it that matches."""
        names = folder.casefold().split("/")
        for glob in self.folded:
            if glob.segments[: len(names)] == names and (rest := glob.segments[len(names) :]):
                yield "/".join([folder, *map(_example, rest)])


def _example(segment: str) -> str:
    def fitting(token: str) -> str:
        if not token.startswith("[") or len(token) < 3:
            return token[-1]
        test = re.compile(_one_character(token))
        return next((letter for letter in f"{token}0az_" if test.fullmatch(letter)), token)

    return "".join(map(fitting, TOKEN.findall(segment)))
