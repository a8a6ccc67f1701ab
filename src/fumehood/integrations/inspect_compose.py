"""The one service of an Inspect task's compose file. What is not honoured is refused by name."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from fumehood.errors import PolicyError, UnsupportedError
from fumehood.model import plain
from fumehood.policy import Policy
from fumehood.policy.reader import expected, shown, text, variable

MAX_BYTES = 256 * 1024
METADATA = "SAMPLE_METADATA_"
VARIABLE = re.compile(
    r"\$(?:(\$)|([A-Za-z_]\w*+)|\{([A-Za-z_]\w*+)(?:(:?[-?+])([^${}]*+))?\}|(\{))", re.ASCII
)
# Commands that only keep a container alive, which a sandbox does not need.
IDLE = re.compile(
    r"((\S*/)?(ba)?sh -l?c )?(exec )?(\S*/)?(tail -[fF] /dev/null|sleep (inf|infinity|\d+d?)|(ba)?sh)|"
)
HONOURED = ("image", "build", "working_dir", "environment", "user", "network_mode", "command", "entrypoint")
LIMITS = {"mem_limit": "memory", "cpus": "cpus", "pids_limit": "processes"}
# For Docker's own use, or always so in a sandbox.
IGNORED = (
    "init",
    "stop_grace_period",
    "tty",
    "stdin_open",
    "container_name",
    "restart",
    "pull_policy",
    "labels",
)
PLATFORMS = {"x86_64": ("amd64", "x86_64"), "aarch64": ("arm64", "aarch64")}


class Service(msgspec.Struct):
    environment: dict[str, Any]  # in the shape of the policy's table
    limits: dict[str, Any] = {}
    variables: dict[str, str] = {}
    workdir: str = ""
    is_offline: bool = False


class NeedsSample(Exception):
    """The file uses a sample's metadata, and no sample has begun."""


def load(path: str) -> object:
    import yaml

    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            raw = file.read(MAX_BYTES + 1) or b""
        if len(raw) > MAX_BYTES:
            raise PolicyError(f"{path} is larger than 256KiB", "check that this is the compose file")
        return yaml.safe_load(raw)
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}", "check the task's sandbox") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # its text would quote the line
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise PolicyError(f"{path} is not valid YAML{line}", "check the indentation and quotes") from None


class Reading:
    """`file` is None for a `ComposeConfig`, in which nothing is a variable."""

    def __init__(self, file: str | None, policy: Policy, metadata: Mapping[str, object] | None) -> None:
        self.file, self.policy, self.metadata = file, policy, metadata
        self.folder = os.path.dirname(file) if file else os.getcwd()
        self.problems: dict[str, str] = {}
        self.needs_sample = False

    def service(self, data: object) -> Service:
        found = Service({})
        with self.checking("services"):
            top = _table(data)
            self.refuse_others(top, ("services", "version", "name"), "")
            services = _table(top.get("services"))
            if len(services) != 1:
                raise PolicyError(f"there must be one, and there are {len(services)}")
            self.read(_table(*services.values()), found)
        if self.problems:
            listed = "; ".join(
                f"{key[:80]}{why and f' ({why})'}" for key, why in list(self.problems.items())[:40]
            )
            raise UnsupportedError(
                plain(f"{self.file or 'the ComposeConfig'}: cannot honour {listed}"),
                'remove them, or name the image in a policy: sandbox=("fumehood", "policy.toml")',
            )
        if self.needs_sample:
            raise NeedsSample
        return found

    @contextmanager
    def checking(self, key: str) -> Iterator[None]:
        try:
            yield
        except NeedsSample:
            self.needs_sample = True
        except PolicyError as error:
            self.problems[key] = "; ".join(filter(None, (error.message, error.remedy)))

    def refuse_others(self, table: dict[str, Any], known: tuple[str, ...], prefix: str) -> None:
        for key, value in table.items():
            if key not in known and not key.startswith("x-") and value not in (None, False, [], {}):
                self.problems[prefix + key] = ""

    def read(self, keys: dict[str, Any], found: Service) -> None:
        self.refuse_others(keys, (*HONOURED, *LIMITS, *IGNORED, "deploy", "platform"), "")
        with self.checking("build" if keys.get("build") is not None else "image"):
            build = keys.get("build")
            found.environment |= (
                {"image": self.text(keys.get("image"))} if build is None else self.build(build)
            )
        with self.checking("user"):
            found.environment |= {"user": self.text(keys["user"])} if keys.get("user") is not None else {}
        with self.checking("environment"):
            found.variables = self.pairs(keys.get("environment"))
        with self.checking("working_dir"):
            found.workdir = self.text(keys.get("working_dir") or "")
            if found.workdir and not found.workdir.startswith("/"):
                raise PolicyError("must be an absolute path")
        with self.checking("network_mode"):
            if (mode := self.text(keys.get("network_mode") or "bridge")) not in ("none", "bridge"):
                raise PolicyError("the policy decides the network; only none and bridge are taken")
            found.is_offline = mode == "none"
        with self.checking("platform"):
            platform = self.text(keys.get("platform") or "").removeprefix("linux/").partition("/")[0]
            if platform and platform not in PLATFORMS.get(os.uname().machine, ()):
                raise PolicyError("is not this machine's")
        with self.checking("command"):
            words = [word for key in ("entrypoint", "command") for word in self.words(keys.get(key))]
            if not IDLE.fullmatch(" ".join(words)):
                raise PolicyError("no command or entrypoint is started; use the sample's setup script")
        self.limits(keys, found)

    def limits(self, keys: dict[str, Any], found: Service) -> None:
        given = {key: (name, keys.get(key)) for key, name in LIMITS.items()}
        with self.checking("deploy"):
            self.refuse_others(deploy := _table(keys.get("deploy") or {}), ("resources",), "deploy.")
            resources = _table(deploy.get("resources") or {})
            self.refuse_others(resources, ("limits",), "deploy.resources.")
            limits, prefix = _table(resources.get("limits") or {}), "deploy.resources.limits."
            names = {"memory": "memory", "cpus": "cpus", "pids": "processes"}
            self.refuse_others(limits, tuple(names), prefix)
            given |= {prefix + key: (name, limits.get(key)) for key, name in names.items()}
        for key, (name, value) in given.items():
            with self.checking(key):
                if value not in (None, 0, -1):
                    amount = re.sub(r"(?i)([kmgt])b?$", r"\1iB", self.text(value))  # Docker's are binary
                    found.limits[name] = getattr(Policy.from_dict({"limits": {name: amount}}).limits, name)

    def build(self, value: object) -> dict[str, Any]:
        keys = {"context": value} if isinstance(value, str) else _table(value)
        self.refuse_others(keys, ("context", "dockerfile", "args", "target", "cache_from", "tags"), "build.")
        if "://" in (named := self.text(keys.get("context") or ".")) or named.startswith("git@"):
            raise PolicyError("the context must be a folder")
        context = os.path.realpath(os.path.join(self.folder, named))
        dockerfile = os.path.join(context, self.text(keys.get("dockerfile") or "Dockerfile"))
        target = {"target": self.text(keys["target"])} if keys.get("target") else {}
        return {"dockerfile": dockerfile, "context": context, "args": self.pairs(keys.get("args")), **target}

    def pairs(self, value: object) -> dict[str, str]:
        """A name with no value asks for the host's."""
        if isinstance(value, list):
            split = (self.text(item).partition("=") for item in value)
            given = {name: rest if equals else None for name, equals, rest in split}
        else:
            given = {
                name: one if one is None else self.text(one) for name, one in _table(value or {}).items()
            }
        bare = {name for name, one in given.items() if one is None} - {*self.policy.env.passed}
        if missing := sorted(name for name in bare if self.variable(name) is None):
            raise _not_given(missing[0])
        given |= {name: self.variable(name) for name in bare}
        return {variable(name): one for name, one in given.items() if one is not None}

    def words(self, value: object) -> list[str]:
        try:
            return (
                list(map(self.text, value))
                if isinstance(value, list)
                else shlex.split(self.text(value or ""))
            )
        except ValueError:
            raise PolicyError("has an unclosed quote") from None

    def text(self, value: object) -> str:
        given = str(value).lower() if isinstance(value, int | float) else text(value)
        return text(VARIABLE.sub(self.replacement, given)) if self.file else given

    def replacement(self, found: re.Match[str]) -> str:
        dollar, bare, braced, operator, operand, unread = found.groups()
        if dollar:
            return "$"
        if unread:
            raise PolicyError("has a ${...} that is nested or malformed")
        value = self.variable(name := bare or braced)
        is_set = bool(value) if operator and operator[0] == ":" else value is not None
        if operator and operator[-1] == "+":
            return operand if is_set else ""
        if is_set or (not operator and name.startswith(METADATA)):
            return value or ""
        if operator and operator[-1] == "-":
            return operand
        raise _not_given(name)

    def variable(self, name: str) -> str | None:
        """The sample's metadata, or what the policy sets."""
        if not name.startswith(METADATA):
            return self.policy.env.set.get(name)
        if self.metadata is None:
            raise NeedsSample
        named = {METADATA + key.replace(" ", "_").upper(): value for key, value in self.metadata.items()}
        return str(named[name]) if name in named else None


def _not_given(name: str) -> PolicyError:
    return PolicyError(f"needs the variable {shown(name)}", "set it under [env] in $FUMEHOOD_POLICY's file")


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise expected("a mapping", value, "")
    return {str(key): one for key, one in value.items()}
