"""Reads what the user has set for an agent on the host: variables, and fields of its own files."""

import os
import stat
from collections.abc import Sequence

from fumehood.apps.agent.formats import parse_toml
from fumehood.apps.agent.placeholders import host_path
from fumehood.apps.agent.profile import Setting
from fumehood.errors import SetupError
from fumehood.policy.fields import MAX_DOCUMENT, field_of, parse_json


class HostSettings:
    def __init__(self, folder: str) -> None:
        self.folder = folder  # the profile's
        self.documents: dict[str, object] = {}  # by path, also of the files that were missing

    def path(self, template: str) -> str:
        return host_path(template, self.folder)

    def value(self, setting: Setting) -> str | None:
        """None if it is unset or empty."""
        if setting.env:
            return os.environ.get(setting.env, "").strip() or None
        found = self.field(self.path(setting.file or ""), setting.field)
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
        return setting.env or " in ".join(
            filter(None, (".".join(setting.field), self.path(setting.file or "")))
        )

    def field(self, path: str, keys: Sequence[str]) -> object:
        if not keys:
            self.documents.setdefault(path, None)
            return os.path.isfile(path) or None
        if self.documents.get(path) is None:
            self.documents[path] = _document(path)
        return field_of(self.documents[path], keys)


def _document(path: str) -> object:
    """A file that cannot be read is an error: it might name another login, or another server for the key."""
    is_toml = path.endswith(".toml")
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(0, "it is not an ordinary file")
        with open(path, "rb") as file:
            raw = file.read(MAX_DOCUMENT + 1)
        if not raw.strip():
            return None
        return parse_toml(raw) if is_toml else parse_json(raw)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}", "check it and its permissions") from None
    except (ValueError, RecursionError):  # without the parser's words, which may quote a secret
        message = f"{path} is not valid {'TOML' if is_toml else 'JSON'}, or is too long"
        raise SetupError(message, "repair it, or sign in again with the agent, outside the sandbox") from None
