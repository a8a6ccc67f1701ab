"""Reads what the user has set for an agent on the host: variables, and fields of its own files."""

import os
import re
import stat
from collections.abc import Iterator, Sequence

from fumehood.apps.agent.formats import parse_dotenv, parse_toml
from fumehood.apps.agent.placeholders import filled, host_path
from fumehood.apps.agent.profile import Overlay, Setting
from fumehood.errors import SetupError
from fumehood.planner.grants import caller_home
from fumehood.policy.fields import MAX_DOCUMENT, field_of, parse_json
from fumehood.policy.reader import shown
from fumehood.workspace.files.host import lineage


class HostSettings:
    def __init__(self, folder: str, workspace: str, overlay: Overlay | None, arguments: list[str]) -> None:
        self.workspace, self.overlay, self.arguments = workspace, overlay, arguments
        self.folder = folder  # the profile's
        self.documents: dict[str, object] = {}  # by path, also of the files that were missing

    def path(self, template: str) -> str:
        return host_path(template, self.folder)

    def value(self, setting: Setting) -> str | None:
        """None if it is unset or empty."""
        if setting.env:
            return os.environ.get(setting.env, "").strip() or None
        found = self.find(setting)[1]
        if isinstance(found, dict | list):  # only that it is there: what it holds may be secret
            return "true" if found else None
        return (
            None if found is None else (str(found).lower() if isinstance(found, bool) else str(found)) or None
        )

    def holds(self, setting: Setting) -> bool:
        value = self.value(setting)
        if setting.equals is not None:
            return value == setting.equals
        return value is not None and value.lower() not in ("0", "false")

    def name(self, setting: Setting) -> str:
        return setting.env or " in ".join(filter(None, (".".join(setting.field), self.find(setting)[0])))

    def find(self, setting: Setting) -> tuple[str, object]:
        """Where a file's setting is in force, and its value."""
        path = self.path(setting.file or "")
        if setting.upward:
            return next(self.upward(setting), (setting.file or "", None))
        is_overlaid = self.overlay and setting.field and path == self.path(self.overlay.file)
        if self.overlay and is_overlaid and (found := next(self.over(self.overlay, setting.field), None)):
            return found
        return path, self.field(path, setting.field)

    def upward(self, setting: Setting) -> Iterator[tuple[str, object]]:
        """Every file counts, or a workload could mask one with a nearer one. The home's own is left out."""
        home = os.path.realpath(caller_home(os.environ))
        for folder in sorted({self.workspace, *lineage(self.workspace), "/"} - {home}, key=len, reverse=True):
            path = os.path.join(folder, setting.file or "")
            if os.path.exists(path) and (found := field_of(_document(path), setting.field)):
                yield path, found

    def over(self, overlay: Overlay, keys: tuple[str, ...]) -> Iterator[tuple[str, object]]:
        for assignment in reversed(_option_values(self.arguments, overlay.set_by)):
            field, _, value = assignment.partition("=")
            if field.strip() == ".".join(keys):
                yield "the agent's arguments", value.strip().strip("\"'")
        names: list[object] = [*_option_values(self.arguments, overlay.named_by)]
        if overlay.name_field and not names:
            names.append(self.field(self.path(overlay.file), overlay.name_field))
        if not (names and (name := str(names[-1] or ""))):
            return
        if not re.fullmatch(r"\w[\w. -]{0,99}", name):
            raise SetupError(
                f"{shown(name)} cannot name the agent's settings", "use letters, digits, - and _"
            )
        for place in filled(overlay.places, {"name": name}):
            path = self.path(place.file or "")
            if (found := self.field(path, (*place.field, *keys))) is not None:
                yield path, found

    def field(self, path: str, keys: Sequence[str]) -> object:
        if not keys:
            self.documents.setdefault(path, None)
            return os.path.isfile(path) or None
        if self.documents.get(path) is None:
            self.documents[path] = _document(path)
        return field_of(self.documents[path], keys)


def _option_values(arguments: list[str], options: tuple[str, ...]) -> list[str]:
    """From `--long VALUE`, `--long=VALUE`, `-s VALUE` and `-sVALUE`, up to `--`."""
    values, words = [], iter(arguments)
    while (word := next(words, "--")) != "--":
        option, value = word.partition("=")[::2] if word.startswith("--") else (word[:2], word[2:])
        if option in options:
            values.append(next(words, "") if word == option else value.removeprefix("="))
    return values


def _document(path: str) -> object:
    """A file that cannot be read is an error: it might name another login, or another server for the key."""
    formats = {".toml": ("TOML", parse_toml), ".env": ("dotenv", parse_dotenv)}
    kind, parse = formats.get("." + path.rpartition(".")[2], ("JSON", parse_json))
    if kind == "dotenv" and os.path.isdir(path):  # a virtual environment
        return None
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(0, "it is not an ordinary file")
        with open(path, "rb") as file:
            raw = file.read(MAX_DOCUMENT + 1)
        if not raw.strip():
            return None
        return parse(raw)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}", "check it and its permissions") from None
    except (ValueError, RecursionError):  # without the parser's words, which may quote a secret
        message = f"{path} is not valid {kind}, or is too long"
        raise SetupError(message, "repair it, or sign in again with the agent, outside the sandbox") from None
