"""Docker's quoting and variable substitution."""

import re
from collections.abc import Mapping

from fumehood.errors import PolicyError

MAX_VALUE = 128 * 1024  # the kernel's bound for one variable; it also stops `ENV A=$A$A` from doubling on
MAX_NESTING = 32
MAX_TRIMMED = 4096  # of a value that a pattern is matched against, at each of its lengths
NAME = re.compile(r"\d+|[@*#?$!-]|\w+")
OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|\}")
FORMS = "write $NAME, ${NAME}, or ${NAME:-default}; \\$ is a dollar sign"


def expand(text: str, variables: Mapping[str, str], escape: str = "\\", *, has_quotes: bool = True) -> str:
    """One word, with its variables replaced and its quotes removed. A here-document has no quotes."""
    return Expansion(text, variables, escape, has_quotes).until("")


def split(text: str, escape: str = "\\") -> list[str]:
    """At the spaces outside quotes. The words keep their quotes and escapes."""
    mark = re.escape(escape)
    word = rf"""(?:{mark}.?|'[^']*+'?|"(?:{mark}.?|[^"{mark}]|(?!))*+"?|[^\s'"{mark}]|(?!))++"""
    return re.findall(word, text, re.DOTALL)


class Expansion:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, has_quotes: bool) -> None:
        self.text, self.variables, self.escape, self.has_quotes = text, variables, escape, has_quotes
        self.at = self.depth = self.produced = 0

    def take(self) -> str:
        self.at += 1
        return self.text[self.at - 1 : self.at]

    def until(self, end: str, *, is_pattern: bool = False) -> str:
        """Reads past `end`, which is empty for the end of the text. A pattern keeps its escapes."""
        pieces = []
        while (char := self.take()) != end:
            if not char:
                raise PolicyError(f"a substitution lacks its {end!r}", FORMS)
            if char == "$":
                pieces.append(self.substitution())
            elif char == self.escape:
                pieces.append("\\" * is_pattern + self.take())
            elif char in "'\"" and self.has_quotes:
                pieces.append(self.quoted(char))
            else:
                pieces.append(char)
        return "".join(pieces)

    def quoted(self, quote: str) -> str:
        pieces = []
        while (char := self.take()) != quote:
            if not char:
                raise PolicyError(f"a {quote} is not closed", f"close it, or write {self.escape}{quote}")
            if quote == '"' and char == "$":
                char = self.substitution()
            elif quote == '"' and char == self.escape and self.text.startswith(('"', "$", char), self.at):
                char = self.take()
            pieces.append(char)
        return "".join(pieces)

    def substitution(self) -> str:
        if self.text.startswith("{", self.at):
            self.at += 1
            value = self.braced()
        else:
            value = self.variables.get(name, "") if (name := self.read(NAME)) else "$"
        self.produced += len(value)
        if self.produced > MAX_VALUE:
            raise too_long()
        return value

    def read(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def braced(self) -> str:
        name, operator = self.read(NAME), self.read(OPERATOR)
        if not name or not operator:
            raise PolicyError(f"Docker has no substitution that starts ${{{name[:80]}{self.take()}", FORMS)
        value = self.variables.get(name, "")
        if operator == "}":
            return value
        if self.depth == MAX_NESTING:
            raise PolicyError(f"substitutions are nested more than {MAX_NESTING} deep", "use another ARG")
        self.depth += 1
        word = self.until("/" if operator[0] == "/" else "}", is_pattern=operator[0] in "#%/")
        replacement = self.until("}") if operator[0] == "/" else ""
        self.depth -= 1
        if operator[0] in "#%/":
            return edited(value, operator, word, replacement)
        is_set = bool(value) if operator[0] == ":" else name in self.variables
        if operator[-1] == "+":
            return word if is_set else ""
        if operator[-1] == "?" and not is_set:
            raise PolicyError(f"{name}: {word[:200] or 'it needs a value'}", "give one in environment.args")
        return value if is_set else word


def edited(value: str, operator: str, pattern: str, replacement: str) -> str:
    """`${NAME#pattern}` and its kin. RE2 takes linear time, whatever the pattern."""
    import re2

    if max(len(value), len(pattern), len(replacement)) > MAX_TRIMMED:
        raise PolicyError(f"a pattern works on at most {MAX_TRIMMED} characters", "do this in a RUN")
    star = ".*?" if operator in ("#", "%") else ".*"
    parts = [
        {"*": star, "?": "."}.get(part) or re2.escape(part[-1]) for part in re.findall(r"(?s)\\?.", pattern)
    ]
    if operator[0] == "/":
        count = 1 if operator == "/" else 0
        return str(re2.sub("(?s)" + "".join(parts), lambda _: replacement, value, count)) if parts else value
    step = 1 if operator[0] == "#" else -1  # a suffix is a prefix of the reversed text
    found = re2.match("(?s)" + "".join(parts[::step]), value[::step])
    return value[::step][found.end() :][::step] if found else value


def too_long() -> PolicyError:
    return PolicyError(f"its variables add up to more than {MAX_VALUE // 1024}KiB", "put the text in a file")
