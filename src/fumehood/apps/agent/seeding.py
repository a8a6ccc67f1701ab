"""Puts a profile's files in the agent's home.

A workload has written that home, and may be running in it now. So each name is opened beneath the one
before it, no link is followed, and a file is only ever replaced by a rename.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fumehood.apps.agent.formats import as_json, as_toml, parse_toml
from fumehood.apps.agent.profile import SeedFile
from fumehood.errors import SetupError
from fumehood.policy.fields import MAX_DOCUMENT, parse_json
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import READING


class Home:
    def __init__(self, path: str) -> None:
        self.path = path
        self.notes: list[str] = []

    def seed(self, file: SeedFile) -> None:
        with self._holder(file.path) as (at, name):
            old = self._read(at, name, file.path)
            if file.text is not None:
                if old is None or (file.force and old != file.text.encode()):
                    _write(at, name, file.text.encode())
                return
            try:
                before = _parsed(file, old)
                if (after := _merged(before, file.json or file.toml or {}, file.force)) != before or not old:
                    _write(at, name, _encoded(file, after))
            except (ValueError, RecursionError):
                if not file.force:
                    self.notes.append(f"~/{file.path} cannot be parsed, so it was left as it is")
                    return
                self._set_aside(at, name, file.path, "cannot be parsed")
                _write(at, name, _encoded(file, file.json or file.toml or {}))

    def take_back(self, file: SeedFile, signs: Iterable[str], wanted: Iterable[SeedFile]) -> None:
        """Removes what a forced file states and no `wanted` one does, if it holds a stand-in of `signs`."""
        stated = file.json or file.toml or {}
        for other in (other for other in wanted if other.path == file.path and other.force):
            if file.text is not None or other.text is not None:
                return
            stated = _without(stated, other.json or other.toml or {})
        with (
            suppress(OSError, ValueError, RecursionError),
            nofollow.holder(self.path, file.path) as (at, name),
        ):
            old = _content(at, name)
            if not (old and any(sign.encode() in old for sign in signs)):
                return
            before = _parsed(file, old) if file.text is None else {}
            if not (rest := _without(before, stated)):
                os.unlink(name, dir_fd=at)
            elif rest != before:
                _write(at, name, _encoded(file, rest))

    @contextmanager
    def _holder(self, path: str) -> Iterator[tuple[int, str]]:
        *folders, last = path.split("/")
        try:
            for depth, name in enumerate(folders):
                with nofollow.folder(self.path, "/".join(folders[:depth])) as at:
                    if (found := nofollow.status(at, name)) and not stat.S_ISDIR(found.st_mode):
                        self._set_aside(at, name, "/".join(folders[: depth + 1]), "is not a folder")
                    with suppress(FileExistsError):
                        os.mkdir(name, 0o700, dir_fd=at)
            with nofollow.folder(self.path, "/".join(folders)) as at:
                yield at, last
        except OSError as error:
            message = f"cannot write {path} in the agent's home: {error.strerror}"
            raise SetupError(message, f"repair or remove {self.path}, or use --home NAME") from None

    def _read(self, at: int, name: str, path: str) -> bytes | None:
        if (found := nofollow.status(at, name)) and not stat.S_ISREG(found.st_mode):
            self._set_aside(at, name, path, "is not an ordinary file")
        return _content(at, name)

    def _set_aside(self, at: int, name: str, path: str, why: str) -> None:
        ending = f".moved-{os.urandom(4).hex()}"
        os.rename(name, name + ending, src_dir_fd=at, dst_dir_fd=at)
        self.notes.append(f"~/{path} {why}, so it was moved to ~/{path}{ending}")


def _content(at: int, name: str) -> bytes | None:
    try:
        fd = os.open(name, READING, dir_fd=at)
    except FileNotFoundError:
        return None
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(0, "it is not an ordinary file")
        with open(fd, "rb", closefd=False) as file:
            return file.read(MAX_DOCUMENT + 1)
    finally:
        os.close(fd)


def _write(at: int, name: str, content: bytes) -> None:
    temporary = f".fumehood-{os.urandom(8).hex()}"
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at)
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(fd)  # the file may hold the agent's own settings too
        os.rename(temporary, name, src_dir_fd=at, dst_dir_fd=at)
    except OSError:
        os.unlink(temporary, dir_fd=at)
        raise


def _parsed(file: SeedFile, raw: bytes | None) -> dict[str, Any]:
    if not (raw and raw.strip()):
        return {}
    data = parse_json(raw) if file.toml is None else parse_toml(raw)
    if not isinstance(data, dict):
        raise ValueError("not a table")
    return data


def _encoded(file: SeedFile, data: dict[str, Any]) -> bytes:
    return as_json(data) if file.toml is None else as_toml(data)


def _merged(own: dict[str, Any], stated: dict[str, Any], force: bool) -> dict[str, Any]:
    """`own` is the agent's."""
    result = dict(own)
    for key, value in stated.items():
        if isinstance(value, dict) and isinstance(own.get(key), dict):
            result[key] = _merged(own[key], value, force)
        elif force or key not in own:
            result[key] = value
        elif isinstance(value, list) and isinstance(own[key], list):
            result[key] = own[key] + [item for item in value if item not in own[key]]
    return result


def _without(own: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in own.items() if key not in stated}
    for key in own.keys() & stated.keys():
        are_tables = isinstance(own[key], dict) and isinstance(stated[key], dict)
        if are_tables and (inner := _without(own[key], stated[key])):
            rest[key] = inner
    return rest
