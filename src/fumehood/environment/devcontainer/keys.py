"""What each key of a devcontainer.json means here. Those that are not honoured are refused together."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from fumehood.environment.devcontainer.document import inside
from fumehood.environment.devcontainer.variables import MAX_VALUE, Variables
from fumehood.errors import PolicyError, UnsupportedError
from fumehood.model import plain
from fumehood.policy.environment import ENVIRONMENT, Environment
from fumehood.policy.reader import expected, nearest, shown, variable
from fumehood.workspace.files.host import within

Value = TypeVar("Value")
MAX_ENTRIES = 256  # of any one list or object
MAX_PORTS = 32  # each may be a question
MAX_PARALLEL = 32
MAX_NAMED = 40  # problems in one error

CREATE = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
START = ("postStartCommand", "postAttachCommand")
HONOURED = (
    *("image", "build", "dockerFile", "context", "containerEnv", "remoteEnv", "containerUser", "remoteUser"),
    *("forwardPorts", "appPort", "workspaceFolder", "workspaceMount", *CREATE, *START),
)
BUILD = ("dockerfile", "dockerFile", "context", "args", "target", "cacheFrom")
# For an editor, advice, or always so in a sandbox.
IGNORED = (
    *("$schema", "name", "customizations", "settings", "extensions", "devPort", "portsAttributes"),
    *("otherPortsAttributes", "shutdownAction", "waitFor", "userEnvProbe", "updateRemoteUserUID", "init"),
    *("secrets", "hostRequirements", "overrideFeatureInstallOrder", "overrideCommand"),
)
NO_PRIVILEGE = "a sandbox has no privileges"
COMPOSE = "compose files are not read; name the image with --image"
NOT_HONOURED = {
    "features": "install them with environment.setup, or prebuild an image and name it with --image",
    "mounts": "grant paths with --read or --write, and keep a home with --home",
    "runArgs": "use the policy's own flags, such as --env and --memory",
    "initializeCommand": "it would run outside the sandbox; read it, and run it yourself",
    **dict.fromkeys(("privileged", "capAdd", "securityOpt"), NO_PRIVILEGE),
    **dict.fromkeys(("dockerComposeFile", "service", "runServices"), COMPOSE),
}


class Hook(msgspec.Struct, frozen=True):
    """One lifecycle key. Its commands run at the same time, and still hold their variables."""

    key: str
    commands: dict[str, tuple[str, ...]]  # argv, by a name for messages


class Devcontainer(msgspec.Struct, frozen=True):
    path: str
    root: Environment  # only its image or Dockerfile
    user: str | None
    container_env: dict[str, str | None]  # these two still hold their variables; None unsets
    remote_env: dict[str, str | None]
    create: tuple[Hook, ...]
    start: tuple[Hook, ...]
    ports: tuple[int, ...]
    mount: str  # where the file expects the workspace
    subfolder: str  # of the workspace, where commands start

    def environment(self, image: Mapping[str, str], variables: Variables) -> dict[str, str]:
        env = dict(image)
        for key, table in (("containerEnv", self.container_env), ("remoteEnv", self.remote_env)):
            below = dict(env)
            for name, value in table.items():
                env.pop(name, None)
                try:
                    env |= {} if value is None else {name: variables.expand(value, below)}
                except PolicyError as error:
                    problem = f"{plain(self.path)}: {key}.{name} {error.message}"
                    raise PolicyError(problem, f"add --devcontainer-ignore {key}.{name}") from None
        return env


class Reading:
    """One file's keys. `chosen` is the policy's table, whose own image or Dockerfile replaces the file's."""

    def __init__(
        self, data: dict[str, Any], path: str, workspace: str, chosen: Environment, variables: Variables
    ) -> None:
        self.path, self.workspace, self.chosen, self.variables = path, workspace, chosen, variables
        self.ignored = ignored_keys(chosen)
        self.data = self.kept(data)
        self.problems: dict[str, str] = {}

    def result(self) -> Devcontainer:
        self.refuse_others()
        mount, subfolder = self.folders()
        self.variables.set_folder("container", os.path.normpath(os.path.join(self.workspace, subfolder)))
        users = [self.value(key, self.user) for key in ("remoteUser", "containerUser")]
        ports = [port for key in ("forwardPorts", "appPort") for port in self.value(key, self.ports) or ()]
        found = Devcontainer(
            self.path,
            self.root(),
            users[0] or users[1],
            self.env("containerEnv"),
            self.env("remoteEnv"),
            self.hooks(CREATE),
            self.hooks(START),
            tuple(dict.fromkeys(ports)),
            mount,
            subfolder,
        )
        if self.problems:
            raise self.refusal()
        if not (found.root.has_root or self.chosen.image or self.chosen.dockerfile):
            raise PolicyError(f"{plain(self.path)} names no image or Dockerfile", "name one with --image")
        return found

    def refusal(self) -> UnsupportedError:
        keys = list(self.problems)[:MAX_NAMED]
        listed = "; ".join(f"{key[:80]} ({self.problems[key]})" for key in keys)
        more = f"; and {len(self.problems) - len(keys)} more" * (len(self.problems) > len(keys))
        flag = shlex.quote(",".join(key[:300] for key in keys))
        return UnsupportedError(
            plain(f"{self.path}: cannot honour {listed}{more}"),
            plain(f"to go on without, add --devcontainer-ignore {flag} (environment.devcontainer_ignore)"),
        )

    def kept(self, table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return {key: value for key, value in table.items() if prefix + key not in self.ignored}

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        try:
            yield
        except PolicyError as error:
            self.problems[key] = "; ".join(filter(None, (error.message, error.remedy)))

    def value(self, key: str, read: Callable[[Any], Value], table: Any = None) -> Value | None:
        """None if the key is absent, null, empty or wrong."""
        given = (self.data if table is None else table).get(key.partition(".")[2] or key)
        if given not in (None, ""):
            with self.checking(key):
                return read(given)
        return None

    def table(self, key: str, parent: Any = None) -> dict[str, Any]:
        return self.kept(self.value(key, _object, parent) or {}, f"{key}.")

    def refuse_others(self) -> None:
        for key, value in self.data.items():
            if key in NOT_HONOURED:
                if value:
                    self.problems[key] = NOT_HONOURED[key]
            elif key not in HONOURED and key not in IGNORED and not key.startswith(("//", "#")):
                self.problems[key] = _unknown(key, (*HONOURED, *IGNORED, *NOT_HONOURED))
        if self.data.get("overrideCommand") is False:
            self.problems["overrideCommand"] = "the image's own command is not started"
        if self.table("hostRequirements").get("gpu") not in (None, False, "optional"):
            self.problems["hostRequirements.gpu"] = "a sandbox has no GPU"

    def fixed(self, value: object) -> str:
        """Text that decides the root."""
        return _text(self.variables.expand(_text(value), is_cached=True))

    def checked(self, key: str) -> Callable[[object], Any]:
        """As the policy's key of that name is."""
        read: Any = ENVIRONMENT.keys[key]
        return lambda value: read(self.fixed(value))

    def user(self, value: object) -> str:
        return str(self.checked("user")(str(value) if type(value) is int else value))

    def place(self, value: object) -> str:
        return inside(self.workspace, os.path.join(os.path.dirname(self.path), self.fixed(value)))

    def root(self) -> Environment:
        if self.chosen.image or self.chosen.dockerfile:
            return Environment()
        build = self.table("build")
        for key in build.keys() - BUILD:
            if build[key]:
                self.problems[f"build.{key}"] = _unknown(key, BUILD)
        dockerfile = (
            self.value("build.dockerfile", self.place, build)
            or self.value("build.dockerFile", self.place, build)
            or self.value("dockerFile", self.place)
        )
        if dockerfile is None:
            return Environment(image=self.value("image", self.checked("image")))
        context = self.value("build.context", self.place, build) or self.value("context", self.place)
        args = {}
        for name, value in self.table("build.args", build).items():
            with self.checking(f"build.args.{name}"):
                args[variable(name)] = self.fixed(_scalar(value))
        return Environment(
            dockerfile=dockerfile,
            context=context or self.value("context", self.place, {"context": "."}),
            args=args,
            target=self.value("build.target", self.checked("target"), build),
        )

    def env(self, key: str) -> dict[str, str | None]:
        env: dict[str, str | None] = {}
        for name, value in self.table(key).items():
            with self.checking(f"{key}.{name}"):
                env[variable(name)] = given = None if value is None else _text(_scalar(value))
                self.variables.expand(given or "", {})
        return env

    def hooks(self, keys: Iterable[str]) -> tuple[Hook, ...]:
        found = []
        for key in keys:
            is_object = isinstance(self.data.get(key), dict)
            named = {f"{key}.{name}": one for name, one in self.table(key).items()} if is_object else {}
            commands = {}
            if len(named) > MAX_PARALLEL:
                self.problems[key] = f"has more than {MAX_PARALLEL} commands"
            for name, given in (named if is_object else {key: self.data.get(key)}).items():
                if given not in (None, "", []):
                    with self.checking(name):
                        commands[name] = self.command(given, is_cached=key in CREATE)
            found += [Hook(key, commands)] if commands else []
        return tuple(found)

    def command(self, value: object, is_cached: bool) -> tuple[str, ...]:
        argv = tuple(map(_text, _list(value))) if isinstance(value, list) else ("/bin/sh", "-c", _text(value))
        for word in argv:
            self.variables.expand(word, {}, is_cached)
        return argv

    def ports(self, value: object) -> list[int]:
        given = _list(value) if isinstance(value, list) else [value]
        if len(given) > MAX_PORTS:
            raise PolicyError(f"has more than {MAX_PORTS} ports")
        return [_port(self.fixed(str(_scalar(one)).removesuffix(".0"))) for one in given]

    def folders(self) -> tuple[str, str]:
        """Where the file expects the workspace, and the folder in it where commands start."""
        mount = self.value("workspaceMount", self.mount)
        folder = self.value("workspaceFolder", self.folder)
        if folder is None:
            return mount or f"/workspaces/{os.path.basename(self.workspace) or 'root'}", ""
        if mount is None and within(folder, self.workspace):
            mount = self.workspace
        elif mount is None:
            mount = "/".join(folder.split("/")[:3]) if folder.startswith("/workspaces/") else folder
        if not within(folder, mount):
            self.problems["workspaceFolder"] = "is outside the workspace"
            return mount, ""
        return mount, folder[len(mount) + 1 :]

    def folder(self, value: object) -> str:
        path = "/" + os.path.normpath(given := self.fixed(value)).lstrip("/")
        if not given.startswith("/") or path == "/" or len(path.encode()) > 255:
            raise PolicyError("must be an absolute path below /, of at most 255 bytes")
        if path != self.workspace and within(self.workspace, path):
            raise PolicyError("is a folder above the workspace, which keeps its own path")
        return path

    def mount(self, value: object) -> str:
        options = dict(item.strip().partition("=")[::2] for item in self.fixed(value).split(","))
        source = options.get("source") or options.get("src") or "."
        is_workspace = source.startswith("/") and os.path.normpath(source) == self.workspace
        if options.get("type") != "bind" or not is_workspace:
            raise PolicyError("mounts something other than the workspace", "choose that with --workspace")
        if options.keys() & {"ro", "readonly"}:
            raise PolicyError("is read-only", "use --mode read-only")
        return self.folder(options.get("target") or options.get("dst") or options.get("destination") or "")


def ignored_keys(chosen: Environment) -> set[str]:
    entries = chosen.devcontainer_ignore
    return {*entries, *(key.strip() for entry in entries for key in entry.split(","))}


def _unknown(key: str, known: Iterable[str]) -> str:
    near = nearest(key[:100], known)
    return f"an unknown key; did you mean {near}?" if near else "a key that Fumehood does not take"


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise expected("an object", value, "")
    _list(list(value))
    return value


def _list(value: list[Any]) -> list[Any]:
    if len(value) > MAX_ENTRIES:
        raise PolicyError(f"has more than {MAX_ENTRIES} entries")
    return value


def _scalar(value: object) -> object:
    """Real files write `"DEBUG": true` and `"UID": 1000`, which the editors take."""
    return str(value).lower() if isinstance(value, int | float) else value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise expected("a string", value, "")
    if len(value) > MAX_VALUE:
        raise PolicyError(f"is longer than {MAX_VALUE:,} characters")
    if re.search("[\0\ud800-\udfff]", value):
        raise PolicyError("holds a NUL, or half of a surrogate pair")
    return value


def _port(text: str) -> int:
    found = re.fullmatch(
        r"(?:(?:localhost|127\.0\.0\.1|0\.0\.0\.0):)?(?:(\d{1,5}):)?(\d{1,5})(?:/tcp)?", text
    )
    if not found or not text.isascii() or not 0 < int(found[2]) < 65536:
        raise PolicyError(f"{shown(text)} is not a TCP port of the sandbox", "name each port with --publish")
    if found[1] and int(found[1]) != int(found[2]):
        raise PolicyError("a port has one number inside and outside", f"use --publish {int(found[2])}")
    return int(found[2])
