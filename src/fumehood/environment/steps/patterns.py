"""Docker's path patterns, for sources, `.dockerignore` and `inputs`. RE2 matches them in linear time."""

import posixpath
import re
from collections.abc import Callable, Iterable

from fumehood.errors import PolicyError

MAX_PATTERNS = 2000
MAX_PATTERN = 1024
PIECE = re.compile(r"\*\*+/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)


def is_wild(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def tidied(path: str) -> str:
    """From the top, which `..` cannot leave. The top itself is the empty path."""
    return posixpath.normpath("/" + path).lstrip("/")


def matcher(pattern: str, *, covers_beneath: bool = False) -> Callable[[str], bool]:
    if not is_wild(pattern) and "\\" not in pattern:
        return lambda path: path == pattern or (covers_beneath and path.startswith(pattern + "/"))
    import re2

    if len(pattern) > MAX_PATTERN:
        raise PolicyError(f"a pattern is longer than {MAX_PATTERN} characters", "shorten it")
    options = re2.Options()
    options.log_errors, options.dot_nl = False, True
    source = "".join(map(expression, PIECE.findall(pattern))) + "(?:/.*)?" * covers_beneath
    try:
        compiled = re2.compile(source.encode(errors="replace"), options)
    except re2.error:
        raise PolicyError(f"{pattern[:200]!r} is not a pattern", "write [[] for a bracket") from None
    return lambda path: compiled.fullmatch(path.encode(errors="replace")) is not None


def expression(piece: str) -> str:
    if piece.startswith("**"):
        return "(?:.*/)?" if piece.endswith("/") else ".*"
    if piece.startswith("[") and piece != "[":
        is_negated = piece.startswith("[^")
        members = re.findall(r"(?s)\\?.", piece[1 + is_negated : -1])
        return "[" + "^/" * is_negated + "".join(m if m == "-" else quoted(m[-1]) for m in members) + "]"
    return {"*": "[^/]*", "?": "[^/]"}.get(piece) or quoted(piece[-1])


def quoted(char: str) -> str:
    return char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}"


class Ignored:
    """The lines of a `.dockerignore`. The last that matches a path, or a folder above it, decides."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.rules: list[tuple[bool, Callable[[str], bool]]] = []
        self.exceptions: list[str] = []  # what each starts with, before any wildcard
        for line in lines:
            is_exception = line.strip().startswith("!")
            if line.startswith("#") or not (pattern := tidied(line.strip()[is_exception:].strip())):
                continue
            if len(self.rules) == MAX_PATTERNS:
                raise PolicyError(f"it has more than {MAX_PATTERNS} patterns", "name whole folders")
            self.rules.insert(0, (not is_exception, matcher(pattern, covers_beneath=True)))
            if is_exception:
                self.exceptions.append(re.split(r"[*?\[\\]", pattern)[0])

    def __contains__(self, path: str) -> bool:
        return bool(path) and next((ignores for ignores, matches in self.rules if matches(path)), False)

    def may_except_beneath(self, folder: str) -> bool:
        return any(
            start.startswith(folder + "/") or folder.startswith(start.rstrip("/"))
            for start in self.exceptions
        )
