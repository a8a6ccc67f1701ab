"""Patterns with `*`. The workload chooses the text, so no match backtracks: the hard ones go to RE2."""

import re
from functools import cached_property
from typing import Any

MAX_WORK = 120_000  # steps in one decision: some tens of milliseconds
WILDCARDS = {"*": ".*", "/": "(?:/.*)?"}  # `**` and `/**`, by their first character
SPACE = "\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # RE2's \s is only ASCII


class UnreadableError(Exception):
    """What a rule needs cannot be judged. The message holds no value."""


class WorkLimit:
    """Bounds the work of one decision. Each item or text is charged, in steps, before it is examined."""

    left = MAX_WORK

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise UnreadableError("the request takes too long to judge; send fewer or shorter values")

    def read(self, text: str) -> None:
        """One pass over the text. Python has faster loops for ASCII."""
        self.spend(2 + len(text) // (32 if text.isascii() else 16))


def literal(text: str) -> str:
    """As RE2 writes it."""
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def re2_compile(source: str) -> Any:
    import re2  # late: few policies need it, and it would add to every start

    options = re2.Options()
    options.log_errors, options.dot_nl, options.never_capture = False, True, True
    try:
        return re2.compile(source.encode(), options)
    except re2.error:
        raise UnreadableError("a rule's pattern takes too long to judge; write it more simply") from None


class Pattern:
    """`**` matches anything, and `*` anything outside the set `stop`. With `folders`, `a/**` includes `a`."""

    def __init__(self, source: str, stop: str | None, folders: bool = False) -> None:
        self.stop = stop
        self.lead = "/" if folders and source.startswith("**/") else ""
        wildcards = r"(/\*{2,}(?=/|\Z)|\*+)" if folders else r"(\*+)"
        self.head, *self.middle = re.split(wildcards, self.lead + source)
        self.tail = self.middle.pop() if self.middle else ""

    def passes(self, text: str) -> bool:
        return not (self.stop and re.search(f"[{self.stop}]", text))

    def matches(self, text: str, work: WorkLimit | None = None) -> bool:
        text = self.lead + text
        end = len(text) - len(self.tail)
        if end < len(self.head) or not text.startswith(self.head) or not text.endswith(self.tail):
            return False
        text = text[len(self.head) : end]
        work = work or WorkLimit()
        if len(self.middle) > 1 and self.stop:
            if not self._search(text, work):  # so rules about other things cost next to nothing
                return False
            work.spend(20 + len(text) * (64 + self._program.programsize) // 1024)
            return self._program.fullmatch(text.encode(errors="surrogatepass")) is not None
        work.read(text)
        if len(self.middle) > 1:
            return self._search(text, work)
        if not text or not self.middle:
            return not text
        return self.passes(text) if self.middle[0] == "*" else self.middle[0][0] in ("*", text[0])

    def _search(self, text: str, work: WorkLimit) -> bool:
        """Where nothing stops a star, the first place that each part fits is the best."""
        work.spend(len(self.middle) + len(text) // 256)
        at = 0
        for part in self.middle[1::2]:
            if (at := text.find(part, at)) < 0:
                return False
            at += len(part)
        return True

    @cached_property
    def _program(self) -> Any:
        parts = [
            literal(part) if index % 2 else f"[^{self.stop}]*" if part == "*" else WILDCARDS[part[0]]
            for index, part in enumerate(self.middle)
        ]
        return re2_compile("".join(parts))


def resource_pattern(source: str, wide: bool) -> Pattern:
    """A wide pattern, that of a deny or ask rule, is for text that has been case-folded."""
    return Pattern(source.casefold() if wide else source, "/", folders=True)


def value_pattern(source: str, wide: bool) -> Pattern:
    return Pattern(source.casefold(), None) if wide else Pattern(source, ",;@/" + SPACE)


def readings(path: str, work: WorkLimit) -> set[str]:
    """Each path that a server might take this one for. A deny rule has to match only one."""
    found, fresh = {path.casefold()}, {path} if "%" in path else set()
    while fresh:  # each proxy on the way may decode it once more
        one = fresh.pop()
        work.spend(40 + 4 * one.count("%") + len(one) // 8)
        decoded = decodings(one) - found
        found |= decoded
        fresh |= {new for new in decoded if "%" in new}
    found |= {re.sub(r";[^/]*", "", one) for one in found if ";" in one}
    found |= {re.sub(r"/+", "/", one) for one in found if "//" in one}
    return found | {one[:-1] for one in found if one.endswith("/")}


def decodings(path: str) -> set[str]:
    if "%" not in path:
        return {path.casefold()}
    from urllib.parse import unquote

    parts = [unquote(part) for part in re.split("%2[Ff]", path)]
    return {path.casefold(), "%2f".join(parts).casefold(), "/".join(parts).casefold()}


def as_sent(pattern: str) -> str:
    """As the gateway normalizes paths: unreserved characters bare, and every other escape in upper case."""

    def normalize(found: re.Match[str]) -> str:
        raw = bytes.fromhex(found[1]) if found[1] else found[0].encode()
        return raw.decode() if re.fullmatch(rb"[\w.~-]", raw) else "".join(f"%{byte:02X}" for byte in raw)

    return re.sub(r"%([0-9a-fA-F]{2})|[^!-~]", normalize, pattern)
