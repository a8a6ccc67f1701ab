"""Patterns with `*`, and regular expressions, matched without backtracking.

The workload chooses the text, so no text may make a match slow. Both kinds keep every position that the
match could have reached as one bit of an integer, and move them all at once.
"""

import importlib
import re
from collections.abc import Callable
from typing import Any

MAX_REGEX_INPUT = 4096
MAX_REGEX_DEPTH = 20
MAX_WORK = 120_000  # steps in one decision: some tens of milliseconds

Test = Callable[[str], object]


class UnreadableError(Exception):
    """What a rule needs cannot be judged. The message holds no value."""


class Budget:
    """The work left to one decision. Items and characters are priced in steps, and paid for in advance."""

    left = MAX_WORK

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise UnreadableError("the request takes too long to judge; send fewer or shorter values")

    def read(self, text: str) -> None:
        """One pass over the text. Python has faster loops for ASCII."""
        self.spend(2 + len(text) // (32 if text.isascii() else 16))


class Text:
    """Bit N stands for the position before character N."""

    def __init__(self, text: str, budget: Budget) -> None:
        self.budget = budget
        self.scan = 8 + len(text) // (24 if text.isascii() else 3)  # the price of marking each character
        budget.spend(self.scan)
        self.backwards = text[::-1]
        self.letters = set(text)
        self.end = 1 << len(text)
        self.known: dict[Test | str, int] = {}
        self.step = 1 + len(text) // 2048  # the price of moving every position

    def where(self, test: Test | str) -> int:
        """The positions before this character, or before each that passes this test."""
        if test not in self.known:
            self.budget.spend(self.scan + 2 * len(self.letters))
            passes = test.__eq__ if isinstance(test, str) else test
            digits = {ord(letter): "1" if passes(letter) else "0" for letter in self.letters}
            self.known[test] = int(self.backwards.translate(digits) or "0", 2)
        return self.known[test]

    def run(self, at: int, test: Test) -> int:
        """Past any number of characters that pass: the sum's carry ripples to the end of each run."""
        passing = self.where(test)
        return at | ((at & passing) + passing) ^ passing

    def onward(self, at: int) -> int:
        return 2 * self.end - (at & -at) if at else 0


class Pattern:
    """`**` matches anything, and `*` anything but what `stop` finds. With `folders`, `a/**` includes `a`."""

    def __init__(self, source: str, stop: re.Pattern[str] | None, folders: bool = False) -> None:
        self.stop = stop
        self.lead = "/" if folders and source.startswith("**/") else ""
        wildcards = r"(/\*{2,}(?=/|\Z)|\*+)" if folders else r"(\*+)"
        self.head, *self.middle = re.split(wildcards, self.lead + source)
        self.tail = self.middle.pop() if self.middle else ""

    def passes(self, text: str) -> bool:
        return not (self.stop and self.stop.search(text))

    def matches(self, text: str, budget: Budget | None = None) -> bool:
        text = self.lead + text
        end = len(text) - len(self.tail)
        if end < len(self.head) or not text.startswith(self.head) or not text.endswith(self.tail):
            return False
        text = text[len(self.head) : end]
        budget = budget or Budget()
        budget.read(text)
        if len(self.middle) > 1:
            return self._walk(Text(text, budget)) if self.stop else self._search(text, budget)
        if not text or not self.middle:
            return not text
        return self.passes(text) if self.middle[0] == "*" else self.middle[0][0] in ("*", text[0])

    def _search(self, text: str, budget: Budget) -> bool:
        """Where nothing stops a star, the first place that each part fits is the best."""
        budget.spend(len(self.middle))
        at = 0
        for part in self.middle[1::2]:
            if (at := text.find(part, at)) < 0:
                return False
            at += len(part)
        return True

    def _walk(self, text: Text) -> bool:
        at = 1
        for index, part in enumerate(self.middle):
            text.budget.spend(text.step * (2 + len(part)))
            if index % 2:
                for letter in part:
                    at = at and (at & text.where(letter)) << 1
            elif part == "*":
                at = text.run(at, self.passes)
            elif part[0] == "/":
                at |= text.onward((at & text.where("/")) << 1)
            else:
                at = text.onward(at)
        return at >= text.end


def resource_pattern(source: str, wide: bool) -> Pattern:
    """A wide pattern, that of a deny or ask rule, is for text that has been case-folded."""
    return Pattern(source.casefold() if wide else source, re.compile("/"), folders=True)


def value_pattern(source: str, wide: bool) -> Pattern:
    return Pattern(source.casefold(), None) if wide else Pattern(source, re.compile(r"[,;\s@/]"))


Step = Callable[[Text, int], int]


class Regex:
    """Python's syntax, less back-references and the like. Raises ValueError for what it cannot do."""

    def __init__(self, source: str, ignore_case: bool = False) -> None:
        self.source = source
        # The standard library parses, and tests single characters; only its backtracking is left out.
        self.parser = importlib.import_module("re._parser")
        self.compiler = importlib.import_module("re._compiler")
        try:
            tree = self.parser.parse(source, re.IGNORECASE if ignore_case else 0)
            self.step = self._sequence(tree, tree.state.flags, 0)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def matches(self, value: str, budget: Budget | None = None) -> bool:
        """Whether the whole value matches. Raises ValueError if it is too long."""
        if len(value) > MAX_REGEX_INPUT:
            raise ValueError(f"is over {MAX_REGEX_INPUT} characters long")
        text = Text(value, budget or Budget())
        return self.step(text, 1) >= text.end

    def _sequence(self, tree: Any, flags: int, depth: int) -> Step:
        if depth > MAX_REGEX_DEPTH:
            raise ValueError("it is nested too deeply")
        steps = [self._step(node, flags, depth + 1) for node in tree]

        def sequence(text: Text, at: int) -> int:
            text.budget.spend(text.step * (len(steps) + 2))
            for step in steps:
                at = at and step(text, at)
            return at

        return sequence

    def _step(self, node: Any, flags: int, depth: int) -> Step:
        kind, argument = str(node[0]), node[1]
        if kind == "SUBPATTERN":
            return self._sequence(argument[3], (flags | argument[1]) & ~argument[2], depth)
        if kind == "BRANCH":
            return _either([self._sequence(branch, flags, depth) for branch in argument[1]])
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            return _repeat(argument[0], argument[1], self._sequence(argument[2], flags, depth))
        if kind not in ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT"):
            raise ValueError("back-references, look-arounds and atomic groups are not supported")
        alone = self.compiler.compile(self.parser.SubPattern(self.parser.State(), [node]), flags)
        if kind == "AT":
            return lambda text, at: at & _places(alone, text)
        return lambda text, at: (at & text.where(alone.match)) << 1


def _places(anchor: re.Pattern[str], text: Text) -> int:
    if anchor.search not in text.known:
        text.budget.spend(text.step * (8 + len(text.backwards)))
        text.known[anchor.search] = sum(1 << found.start() for found in anchor.finditer(text.backwards[::-1]))
    return text.known[anchor.search]


def _either(branches: list[Step]) -> Step:
    def either(text: Text, at: int) -> int:
        reached = 0
        for branch in branches:
            reached |= branch(text, at)
        return reached

    return either


def _repeat(least: int, most: int, body: Step) -> Step:
    def repeat(text: Text, at: int) -> int:
        for _ in range(least):
            at = body(text, at)
        reached = at
        for _ in range(most - least):
            at = body(text, at) & ~reached
            if not at:
                break
            reached |= at
        return reached

    return repeat
