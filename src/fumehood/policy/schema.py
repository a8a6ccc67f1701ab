"""What a policy holds, and the keys that set it."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, get_args

import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.document import Document
from fumehood.policy.reader import Key, ListOf, MapOf, Reader, Table, boolean, one_of, or_word, shown, text
from fumehood.policy.units import parse_count, parse_duration, parse_number, parse_size

VERSION = 1

Isolation = Literal["namespaces"]
FilesystemMode = Literal["read-only", "workspace-write", "ephemeral"]
NetworkMode = Literal["disabled", "unmanaged"]
Keep = Literal["always", "failures", "never"]

# Refused, never ignored: the values listed, or the whole key where none is.
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "include": (),
    "principal": (),
    "services": (),
    "rules": (),
    "budgets": (),
    "approvals": (),
    "deciders": (),
    "isolation": ("landlock",),
    "filesystem.mode": ("staged",),
    "filesystem.staging": (),
    "network.mode": ("proxy",),
    "network.allow": (),
    "network.resolve": (),
    "network.ca_file": (),
    "network.publish": (),
}


class Filesystem(msgspec.Struct, frozen=True):
    """Paths are as written. With no mode, the way in chooses one."""

    mode: FilesystemMode | None = None
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    home: str | None = None
    watch: bool = False


class Env(msgspec.Struct, frozen=True):
    passed: tuple[str, ...] = msgspec.field(default=(), name="pass")
    set: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Env(passed={self.passed!r}, set={dict.fromkeys(self.set, '...')!r})"

    def __rich_repr__(self) -> Iterator[tuple[str, object]]:  # type: ignore[override]
        yield "passed", self.passed
        yield "set", dict.fromkeys(self.set, "...")


class Limits(msgspec.Struct, frozen=True):
    """Seconds and bytes. None is not stated, so a default applies; "none" switches that default off."""

    timeout: float | None = None
    lifetime: float | None = None
    memory: int | Literal["none"] | None = None
    cpus: float | Literal["none"] | None = None
    processes: int | Literal["none"] | None = None
    scratch: int | None = None
    output: int | None = None


class Audit(msgspec.Struct, frozen=True):
    keep: float | Keep = 30 * 86400.0


class Network(msgspec.Struct, frozen=True):
    mode: NetworkMode = "disabled"


class Policy(msgspec.Struct, frozen=True):
    """What a sandbox may do. `Policy()` is all the defaults; `load` and `from_dict` check the rest."""

    version: int = VERSION
    isolation: Isolation = "namespaces"
    filesystem: Filesystem = Filesystem()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    audit: Audit = Audit()
    network: Network = Network()
    sources: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Reads a TOML or JSON file."""
        if not isinstance(path, str | os.PathLike):
            raise PolicyError("Policy.load takes a path", "for a dict, use Policy.from_dict")
        document = Document(path)
        return _read(document.data, cls(sources=(document.path,)), document.locate)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Policy":
        """Reads data that has the file's shape."""
        return cls().merged(data)

    def merged(self, overrides: Mapping[str, Any]) -> "Policy":
        """A copy with `overrides`, in the file's shape, on top: lists add up, single values replace."""
        return _read(overrides, self, lambda key: "")

    def digest(self) -> str:
        """Names what the policy says. Defaults are left out, so a release that adds keys changes nothing."""
        import hashlib

        # Names only: a short value could be guessed from a hash in a log.
        nameless = Env(self.env.passed, dict.fromkeys(self.env.set, ""))
        stated = _stated(msgspec.structs.replace(self, env=nameless, sources=()), Policy())
        return "sha256:" + hashlib.sha256(msgspec.json.encode(stated, order="sorted")).hexdigest()


def _stated(value: object, default: object) -> object:
    if isinstance(value, tuple):
        return [_stated(item, None) for item in value]
    if isinstance(value, dict):
        return {name: _stated(item, None) for name, item in value.items()}
    if not isinstance(value, msgspec.Struct):
        return value
    names = value.__struct_fields__
    # A table in a list has no default of its own, only those of its fields.
    defaults = dict(zip(reversed(names), reversed(value.__struct_defaults__), strict=False))
    stated = {}
    for key, name in zip(value.__struct_encode_fields__, names, strict=True):
        item, usual = getattr(value, name), getattr(default, name, defaults.get(name))
        if item != usual and item not in ({}, ()):
            stated[key] = _stated(item, usual)
    return stated


def _read(data: object, earlier: Policy, locate: Callable[[Key], str]) -> Policy:
    if isinstance(data, Mapping) and "version" in data:
        # First, because a newer version explains any unknown key.
        data = {"version": data["version"], **data}
    policy: Policy = Reader(FORMAT, UNSUPPORTED, locate).read(data, earlier)
    return policy


def _version(value: object) -> int:
    if type(value) is int and value > VERSION:
        raise PolicyError(f"is newer than this Fumehood, which reads version {VERSION}", "upgrade Fumehood")
    if isinstance(value, bool) or value not in (VERSION, str(VERSION)):
        raise PolicyError("unknown version", f"write version = {VERSION}")
    return VERSION


def _path(value: object) -> str:
    path = text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not path.strip():
        raise PolicyError("the path is empty", 'remove it, or write "." for the workspace')
    if len(path.encode()) >= 4096:
        raise PolicyError("the path is too long", "keep it under 4096 bytes")
    return path


def _home(value: object) -> str:
    name = text(value)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise PolicyError(
            f"{shown(name)} is not a simple name",
            'write a name such as "my-agent", not a path: a letter or digit, then up to 63 of those or ._-',
        )
    return name


def _variable(value: object) -> str:
    """The error leaves the text out: a wrong name is often NAME=secret."""
    name = text(value)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,254}", name):
        raise PolicyError(
            "not a variable name",
            'write whole names, without $, * or =: pass = ["CI"], or set = { NODE_ENV = "test" }',
        )
    return name


FORMAT = Table(
    Policy,
    {
        "version": _version,
        "isolation": one_of(*get_args(Isolation)),
        "filesystem": Table(
            Filesystem,
            {
                "mode": one_of(*get_args(FilesystemMode)),
                "read": ListOf(_path),
                "write": ListOf(_path),
                "hide": ListOf(_path),
                "protect": ListOf(_path),
                "home": _home,
                "watch": boolean,
            },
        ),
        "env": Table(Env, {"pass": ListOf(_variable), "set": MapOf(_variable, text)}),
        "limits": Table(
            Limits,
            {
                "timeout": parse_duration,
                "lifetime": parse_duration,
                # The floors of these two catch a forgotten unit: memory = 512.
                "memory": or_word(partial(parse_size, least=1024 * 1024), "none"),
                "scratch": partial(parse_size, least=4096),
                # The kernel's smallest CPU quota, and its largest process ID.
                "cpus": or_word(partial(parse_number, least=0.01, most=8192), "none"),
                "processes": or_word(partial(parse_count, most=4 * 1024 * 1024), "none"),
                "output": parse_size,
            },
        ),
        "audit": Table(Audit, {"keep": or_word(parse_duration, *get_args(Keep))}),
        "network": Table(Network, {"mode": one_of(*get_args(NetworkMode))}),
    },
)
