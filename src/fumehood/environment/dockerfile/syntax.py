"""A Dockerfile's lines as instructions: directives, comments, continuations, flags and here-documents.

The dockerfile-parse package knows no here-documents, and skips the lines that it cannot read.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from fumehood.environment.dockerfile import words
from fumehood.errors import PolicyError
from fumehood.model import plain

MAX_BYTES = 1 << 20
MAX_INSTRUCTIONS = 2000
MAX_FLAGS = 100  # of one instruction
DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
# Any other is a program that Docker would download, and that gives the file another meaning.
STANDARD_SYNTAX = r"(docker\.io/)?docker/dockerfile(-upstream)?([:@]\S+)?"
HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")


class Heredoc(NamedTuple):
    word: str  # as it is in the instruction
    name: str
    lines: str  # as written
    strips_tabs: bool
    expands: bool

    @property
    def text(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.lines) if self.strips_tabs else self.lines


class Instruction(NamedTuple):
    place: str  # FILE:LINE
    name: str  # in capitals
    flags: tuple[tuple[str, str], ...]
    text: str  # what follows the flags
    heredocs: tuple[Heredoc, ...]
    escape: str

    @property
    def title(self) -> str:
        first = self.heredocs[0].text.strip().partition("\n")[0] if self.heredocs else ""
        return " ".join([self.place, self.name, *f"{self.text[:400]} {first[:100]}".split()])

    def flag(self, name: str) -> list[str]:
        return [value for flag, value in self.flags if flag == name]

    def as_list(self) -> list[str] | None:
        """The JSON form. As in Docker, what is not valid JSON is the shell form."""
        if not self.text.startswith("["):
            return None
        try:
            items = msgspec.json.decode(self.text, type=list[str])
        except msgspec.DecodeError:
            return None
        if any("\0" in item for item in items):
            raise PolicyError("it holds a NUL character", "remove that")
        return items


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(plain(f"{place}: {error.message}"), error.remedy) from None


def parse(content: bytes, file: str) -> list[Instruction]:
    with located(file):
        lines = decoded(content).split("\n")
    escape = escape_of(lines, file)
    rest, instructions = enumerate(lines, 1), list[Instruction]()
    for number, line in rest:
        if is_blank(line):
            continue
        with located(place := f"{file}:{number}"):
            if len(instructions) == MAX_INSTRUCTIONS:
                raise PolicyError(f"there are more than {MAX_INSTRUCTIONS} instructions", "use a script")
            if text := joined(line, rest, escape):
                instructions.append(instruction(place, text, rest, escape))
    return instructions


def decoded(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise PolicyError("it is larger than 1MiB", "move long scripts to files, and COPY those")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise PolicyError("it is not UTF-8 text", "save it as UTF-8")
    if "\r" in text and "\n" not in text:
        raise PolicyError("its lines end in carriage returns", "save it with LF or CRLF line endings")
    return text.replace("\r\n", "\n")


def escape_of(lines: list[str], file: str) -> str:
    """Reads the parser directives, which end at the first line that is not one."""
    stated: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not (found := DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = found[1].lower(), found[2]
        with located(f"{file}:{number}"):
            if name in stated:
                raise PolicyError(f"the {name} directive is there twice", "remove one")
            if name == "escape" and value not in ("\\", "`"):
                raise PolicyError(f"{value[:80]!r} cannot be the escape character", "write \\ or `")
            if name == "syntax" and not re.fullmatch(STANDARD_SYNTAX, value):
                raise PolicyError(
                    f"the syntax {value[:200]!r} is not supported",
                    "remove the line if the file is a usual Dockerfile; or build it, and name the image",
                )
        stated[name] = value
    return stated.get("escape", "\\")


def is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def joined(line: str, rest: Iterator[tuple[int, str]], escape: str) -> str:
    """With the lines that continue it. Comments and empty lines among those are dropped."""
    pieces = []
    while (bare := line.rstrip(" \t")).endswith(escape) and not bare.endswith(escape * 2):
        pieces.append(bare[:-1])
        line = next((later for _, later in rest if not is_blank(later)), "")
    return "".join([*pieces, line]).strip()


def instruction(place: str, line: str, rest: Iterator[tuple[int, str]], escape: str) -> Instruction:
    name = line.split(None, 1)[0]
    text, flags = line[len(name) :].lstrip(), list[tuple[str, str]]()
    for word in words.split(text, escape):
        if not word.startswith("--"):
            break
        text = text[len(word) :].lstrip()
        if word == "--":
            break
        if len(flags) == MAX_FLAGS:
            raise PolicyError(f"it has more than {MAX_FLAGS} flags", "split the instruction")
        flag, _, value = word[2:].partition("=")
        flags.append((flag, value))
    found = Instruction(place, name[:80].upper(), tuple(flags), text, (), escape)
    if found.name not in ("RUN", "COPY", "ADD") or "<<" not in text or found.as_list() is not None:
        return found
    return found._replace(heredocs=tuple(heredoc(opening, rest) for opening in openings(text)))


def openings(text: str) -> Iterator[re.Match[str]]:
    found = words.split(text)
    for word, following in zip(found, [*found[1:], ""], strict=True):
        if re.fullmatch(r"\d*<<-?", word) and re.fullmatch(r"""(['"]?)[A-Za-z_]\w*\1""", following):
            word += following  # `cat << EOF`, but not the shift in `$((1 << 2))`
        if opening := HEREDOC.fullmatch(word):
            yield opening


def heredoc(opening: re.Match[str], rest: Iterator[tuple[int, str]]) -> Heredoc:
    name, strips_tabs, lines = re.sub(r"""['"\\]""", "", opening[2]), bool(opening[1]), list[str]()
    for _, line in rest:
        if (line.lstrip("\t") if strips_tabs else line) == name:
            return Heredoc(opening[0], name, "".join(lines), strips_tabs, expands=name == opening[2])
        lines.append(line + "\n")
    raise PolicyError(f"the here-document {name[:80]!r} does not end", "end it with a line of only that word")
