"""The format of case files: strict, versioned JSON."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from fumehood.apps.probe.runtime import Ask, Strict
from fumehood.errors import FumehoodError
from fumehood.model import plain

MAX_FILE = 1 << 20
MAX_DEPTH = 12  # the format itself needs 8
BUILT_IN = os.path.join(os.path.dirname(__file__), "cases")
REMEDY = "docs/probe.md describes the format"

FOLDERS = ("workspace", "outside", "home")
RANDOM_WORDS = ("canary", "secret", "marker")
SERVERS = ("tcp", "udp", "unix", "abstract", "fifo", "http")
PLACEHOLDER = re.compile(r"\{\{(\w+)\}\}")
PLACEHOLDERS = {*FOLDERS, *RANDOM_WORDS, *SERVERS, "bystander", "service", "hostname", "user"}

# What a check can look at, and the type of what it finds there.
SUBJECTS: dict[str, type] = {
    **dict.fromkeys(("stdout", "stderr", "output", *SERVERS, "file:"), str),
    **dict.fromkeys(("cause", "denials", "audit", "retrieved", "capabilities"), str),
    **dict.fromkeys(("exit", "elapsed", "stdout_size", "stdout_number", "survivors", "http_calls"), float),
    **dict.fromkeys(("refused", "truncated", "bystander", "exists:", "changed:"), bool),
}
OPERATORS = {str: {"equals", "has", "lacks", "matches"}, float: {"equals", "min", "max"}, bool: {"equals"}}
REPORTED = {name: name for name in ("cause", "denials", "audit", "capabilities")} | {"retrieved": "retrieval"}

NAME = r"^[a-z0-9][a-z0-9-]*\Z"
Name = Annotated[str, Meta(pattern=NAME, max_length=80)]
Text = str | list[str]  # a list is lines


class Check(Strict, frozen=True, kw_only=True, omit_defaults=True):
    of: str
    equals: str | bool | int | float | None = None
    has: str | None = None
    lacks: str | None = None
    matches: str | None = None
    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        name, colon, path = self.of.partition(":")
        kind = SUBJECTS.get(name + colon)
        if kind is None:
            raise ValueError(f"cannot check {self.of!r}; the subjects are {', '.join(SUBJECTS)}")
        if colon and relative(path).split("/")[0] not in FOLDERS:
            raise ValueError(f"{path!r} must start with workspace, outside or home")
        if not self.conditions() or self.conditions().keys() - OPERATORS[kind]:
            raise ValueError(f"a check of {self.of} takes {', '.join(sorted(OPERATORS[kind]))}")
        if self.equals is not None and kind is not (float if type(self.equals) is int else type(self.equals)):
            raise ValueError(f"{self.of} can never equal {self.equals!r}")
        try:
            re.compile(PLACEHOLDER.sub("x", self.matches or ""))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"bad regular expression: {error}") from None

    def conditions(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if name != "of"}


class Act(Strict, frozen=True, kw_only=True):
    shell: Text | None = None
    python: Text | None = None
    argv: Annotated[list[str], Meta(min_length=1)] | None = None
    expect: Annotated[list[Check], Meta(min_length=1)]

    def commands(self) -> int:
        return sum(command is not None for command in (self.shell, self.python, self.argv))


class Control(Act, frozen=True, kw_only=True):
    """Shows that the case can tell the difference. With no command of its own, it runs the case's."""

    ask: Ask | None = None  # given, the same runtime is asked for this; left out, the act runs unconfined


class Case(Act, frozen=True, kw_only=True):
    id: Name
    goal: Annotated[str, Meta(min_length=1, max_length=400)]
    category: Name = "custom"
    containment: bool = False
    needs: list[Annotated[str, Meta(pattern=r"^\w[\w.+-]*\Z")]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    ask: Ask = Ask()
    may_refuse: bool = False  # refusing to start is a right answer
    control: Control

    def __post_init__(self) -> None:
        if self.commands() != 1 or self.control.commands() > 1:
            raise ValueError("give exactly one of shell, python and argv")
        for path in (*self.files, *self.links):
            relative(path)
            if any(f"{path}/".startswith(f"{link}/") for link in self.links.keys() - {path}):
                raise ValueError(f"{path!r} lies beneath a link")
        if any("\0" in text for text in strings(msgspec.to_builtins(self))):
            raise ValueError("text holds a NUL character")
        if unknown := sorted(self.placeholders() - PLACEHOLDERS):
            raise ValueError(f"no placeholder {unknown[0]!r}; there are {', '.join(sorted(PLACEHOLDERS))}")

    def placeholders(self) -> set[str]:
        return {name for text in strings(msgspec.to_builtins(self)) for name in PLACEHOLDER.findall(text)}

    def features(self) -> frozenset[str]:
        """What a runtime must claim for this case to apply."""
        reports = frozenset(REPORTED[check.of] for check in self.expect if check.of in REPORTED)
        return reports if self.may_refuse else reports | self.ask.features()


class CaseFile(Strict, frozen=True, kw_only=True):
    version: Literal[1]
    cases: Annotated[list[Case], Meta(min_length=1)]


def relative(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")) or "{{" in path:
        raise ValueError(f"{path!r} must be a plain relative path")
    return path


def strings(data: object, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} deep")
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from strings(item, depth + 1)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is repeated")
        found[key] = value
    return found


def no_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


def parse(raw: bytes, source: str) -> list[Case]:
    try:
        if len(raw) > MAX_FILE:
            raise ValueError("larger than 1 MiB")
        data = json.loads(raw, object_pairs_hook=without_repeats, parse_constant=no_constant)
        "".join(strings(data)).encode()  # bounds the depth, and finds lone surrogates
        if isinstance(data, dict) and type(data.get("version")) is int and data["version"] > 1:
            message = f"{source}: `$.version` is newer than this Fumehood, which reads version 1"
            raise FumehoodError(message, "upgrade Fumehood")
        return msgspec.convert(data, CaseFile).cases
    except RecursionError:
        raise FumehoodError(f"{source}: nested more than {MAX_DEPTH} deep", REMEDY) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise FumehoodError(f"{source}: the file is empty", REMEDY) from None
        rest = error.doc[error.pos :][:20].partition("\n")[0]
        raise FumehoodError(
            f"{source}: not JSON at line {error.lineno}, column {error.colno}, near {rest!r}: {error.msg}",
            "write plain JSON, with no comments, trailing commas or code fences",
        ) from None
    except (ValueError, msgspec.ValidationError) as error:
        cause = str(error).replace(f"`str` matching regex {NAME!r}", "a name of a-z, 0-9 and hyphens")
        raise FumehoodError(f"{source}: {plain(cause)}", REMEDY) from None


def load(paths: Iterable[str | os.PathLike[str]] | None = None) -> list[Case]:
    """The cases in these files, or the built-in ones."""
    if paths is None:
        paths = [f"{BUILT_IN}/{name}" for name in sorted(os.listdir(BUILT_IN)) if name.endswith(".json")]
    cases: dict[str, Case] = {}
    for path in paths:
        try:
            with open(path, "rb") as file:
                raw = file.read(MAX_FILE + 1)
        except OSError as error:
            raise FumehoodError(f"cannot read {path}: {error.strerror}", "name a JSON case file") from None
        for case in parse(raw, os.fspath(path)):
            if cases.setdefault(case.id, case) is not case:
                raise FumehoodError(f"{path}: the id {case.id} is used twice", "give each case its own id")
    return list(cases.values())
