"""A policy file on disk: its bytes, its encoding, and its TOML or JSON syntax."""

import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from fumehood.errors import PolicyError
from fumehood.policy.reader import Key, nearest, shown

MAX_BYTES = 1024 * 1024  # room for thousands of rules
MAX_DEPTH = 16  # the format itself needs fewer than half as many levels
MAX_KEY_PARTS = 64  # tomllib takes quadratic time and memory over a.b.c..., so this is checked first

_LONG_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.|(?!))*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
_SYNTAX_HINTS = (
    (r"^\s*```", "remove the Markdown code fence"),
    ("[\u2018\u2019\u201c-\u201e\u00ab\u00bb]", 'replace the curly (smart) quotes with straight ones: "'),
    ("[\u00a0\u2000-\u200f\u202f\u3000\ufeff]", "retype the line: it holds a no-break or invisible space"),
    (r"^\s*(//|/\*|;)", "a comment starts with # in TOML, and JSON has none"),
    (r"^\s*[\w-]+:(\s|$)", 'this looks like YAML: write key = "value" in TOML, or "key": "value" in JSON'),
    (r"=\s*(True|False|TRUE|FALSE)\b", "write true and false in lower case"),
    (r"""=\s*\[?\s*(?!true\b|false\b)([0-9.]+ ?)?[a-zA-Z~/]""", 'put text in double quotes: "2GiB"'),
    (r"\\", r"write a backslash as \\"),
)


class Part(NamedTuple):
    """One of the files, presets or dicts that a policy is made of."""

    data: object
    locate: Callable[[Key], str]
    folder: str  # where its relative paths start
    source: str | None = None
    consulted: tuple[str, ...] = ()  # other files that the data was taken from
    generated: tuple[tuple[str, str], ...] = ()  # settings files for the sandbox: path and text
    notes: tuple[str, ...] = ()
    proxies: tuple[tuple[str, str], ...] = ()  # an allowed host and port, and the proxy to try for it
    from_image: tuple[str, ...] = ()  # see `Network.from_image`


class Document:
    """One file, parsed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = os.fspath(path)
        self.name = path if path and path.isprintable() else repr(path)
        self.text = self._decode(self._read(path))
        self.path = os.path.abspath(path)
        if os.path.realpath(self.path) != os.path.realpath(path):
            # abspath drops "link/..", and would then name another file than the one just read.
            self.path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        self.data = self._parse(path.lower().endswith(".json") or self.text.lstrip().startswith("{"))

    def locate(self, key: Key) -> str:
        """The file, and the line if only one can be meant: the parsers keep no positions."""
        names = [step for step in key if isinstance(step, str)]
        if not names or len(names[-1]) > 100:
            return self._place()
        # The gap is bounded, because an empty or blank name matches at every space of a long run.
        pattern = re.compile(rf"""(?<![\w-]){re.escape(names[-1])}["']?\s{{0,80}}+[=:.\]]""")
        lines = [
            number
            for number, line in enumerate(self.text.split("\n"), 1)
            if pattern.search(line) and not line.lstrip().startswith("#")
        ]
        return self._place(lines[0] if len(lines) == 1 else None)

    def _place(self, line: int | None = None) -> str:
        return f"{self.name}:{line}: " if line else f"{self.name}: "

    def _error(self, message: str, remedy: str, line: int | None = None) -> PolicyError:
        return PolicyError(self._place(line) + message, remedy)

    def _read(self, path: str) -> bytes:
        try:
            os.path.abspath(path).encode()
            # Before opening, which would wait on a FIFO and can have effects on a device.
            mode = os.stat(path).st_mode
            if not stat.S_ISREG(mode):
                kind = "a folder, not a policy file" if stat.S_ISDIR(mode) else "not a regular file"
                raise self._error(f"is {kind}", "give the path of a TOML or JSON file")
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
                raw = file.read(MAX_BYTES + 1) or b""
        except FileNotFoundError:
            remedy = "check the path, or write a starter policy with `fumehood init`"
            raise self._error(f"no such policy file{_similar_file(path)}", remedy) from None
        except OSError as error:
            remedy = "check the path and its permissions"
            raise self._error(f"cannot read: {error.strerror}", remedy) from None
        except ValueError:
            raise self._error("not a usable path", "give a path in UTF-8, with no NUL character") from None
        if len(raw) > MAX_BYTES:
            raise self._error("is larger than 1MiB", "check that this is the policy file")
        return raw

    def _decode(self, raw: bytes) -> str:
        import json  # late: a run with no policy file needs no parser

        try:
            text = raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            message = f"is not valid {error.encoding.upper()}"
            raise self._error(message, "save the file as UTF-8", line) from None
        if "\0" in text:
            raise self._error("is not text: it holds NUL bytes", "save the file as UTF-8")
        return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")

    def _parse(self, as_json: bool) -> object:
        import json

        too_deep = self._error(f"nests deeper than {MAX_DEPTH} levels", "check that this is the policy file")
        try:
            if as_json:
                data = json.loads(self.text, object_pairs_hook=self._without_repeats)
            else:
                import tomllib

                if has_long_key(self.text):
                    raise too_deep
                data = tomllib.loads(self.text)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise self._syntax_error("JSON" if as_json else "TOML", str(error)) from None
        level = [data]
        for _ in range(MAX_DEPTH + 1):
            level = [inner for outer in level for inner in _children(outer)]
        if level:
            raise too_deep
        return data

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = {}
        for name, value in pairs:
            if name in table:
                raise self._error(f"the key {shown(name)} is given twice", "keep one, or join the two")
            table[name] = value
        return table

    def _syntax_error(self, syntax: str, cause: str) -> PolicyError:
        """Never quotes the line, which may hold a secret."""
        found = re.findall(r"line ([0-9]+),? column", cause)
        lines = self.text.rstrip("\n").split("\n")
        line = min(int(found[-1]), len(lines)) if found else None
        source = lines[(line or 0) - 1][:200]
        # From Python 3.13 on, the line is the comma's and not the bracket's.
        comma = "trailing comma" in cause
        if cause.startswith(("Cannot overwrite", "Cannot declare")):
            remedy = "a key or table is given twice: keep one, or join the two"
        elif syntax == "JSON" and (
            comma or re.search(r",\s*[]}]", "".join(lines[max((line or 0) - 2, 0) : line]))
        ):
            remedy = "remove the comma before the closing bracket"
        else:
            hints = (hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, source))
            remedy = next(hints, "check the quotes, commas and brackets there")
        return self._error(f"not valid {syntax}: {cause[:200]}", remedy, line)


def has_long_key(toml: str) -> bool:
    return toml.count(".") >= MAX_KEY_PARTS and re.search(_LONG_KEY, toml) is not None


def _children(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _similar_file(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        names = [entry for entry in os.listdir(folder or ".") if ".toml" in entry or ".json" in entry]
    except OSError:
        return ""
    near = nearest(name, (entry for entry in names[:1000] if entry != name))
    return f"; did you mean {os.path.join(folder, near)!r}?" if near else ""
