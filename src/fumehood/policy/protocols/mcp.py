"""`protocol = "mcp"`: a remote MCP server at a URL, or a local one that Fumehood runs."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.model import Action
from fumehood.policy.kinds import Kind, whole_service
from fumehood.policy.protocols.http import FILTER_KEYS, WEB_KEYS, WebSettings
from fumehood.policy.reader import Shape, path
from fumehood.policy.rule_types import Rule
from fumehood.policy.services import LocalServer, anchor, command, matches_nothing, secret_variable

LOCAL_KEYS: dict[str, Shape] = {"command": command, "secret_env": secret_variable, "sandbox": path}


class McpKind(Kind):
    name, verbs = "mcp", ("call", "read", "prompt")
    fields = ("args",)
    counts_once = True

    def implied_by(self, pattern: str) -> list[str]:
        return whole_service(pattern)

    def actions_for(self, described: Action, base_path: str) -> list[Action]:
        from fumehood.protocols.mcp import uri_readings

        name, _, uri = described.resource.partition("/")
        readings = uri_readings(uri) if described.name == "mcp:read" else ()
        return [replace(described, resource=f"{name}/{reading}") for reading in readings] or [described]


class McpSettings(WebSettings, frozen=True, tag="mcp"):
    kind = McpKind()
    keys: ClassVar[Mapping[str, Shape]] = {**WEB_KEYS, **FILTER_KEYS, **LOCAL_KEYS}
    internal_path = "/mcp"

    command: tuple[str, ...] = ()  #: a local server to run, in place of `url`
    folder: str = ""  # where the paths in `command` start
    sandbox: str | None = None  #: the local server's own policy file
    secret_env: str | None = None  #: the variable in which it gets the secret; default: `secret.env`

    @property
    def front_modules(self) -> tuple[str, ...]:
        stdio = ["fumehood.protocols.mcp_stdio"] if self.command else []
        return (*super().front_modules, "fumehood.protocols.mcp", *stdio)

    @property
    def broker_class(self) -> str:
        name = "local:LocalService" if self.command else "service:McpService"
        return f"fumehood.broker.services.mcp.{name}"

    @property
    def local_server(self) -> LocalServer | None:
        return LocalServer(self.command, self.folder, self.sandbox, self.secret_env) if self.command else None

    @staticmethod
    def anchored_keys(stated: dict[str, Any], folder: str) -> dict[str, Any]:
        paths = {"sandbox": anchor(stated["sandbox"], folder)} if "sandbox" in stated else {}
        if "command" in stated and "folder" not in stated:
            paths["folder"] = anchor(folder, "")
        return paths

    def completed(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise PolicyError(
                "needs either url or command", "give url for a remote server, command for a local"
            )
        where, unused = ("remote", LOCAL_KEYS) if self.url else ("local", WEB_KEYS)
        for key in unused:
            if getattr(self, key):
                raise PolicyError(f"{key} means nothing for a {where} MCP server", "remove it")
        if self.url:
            return super().completed()
        if not self.secret:
            if self.secret_env:
                raise PolicyError(
                    "secret_env is used, but there is no secret", 'add secret = { env = "NAME" }'
                )
            return self
        if not (variable := self.secret_env or self.secret.env):
            raise PolicyError("the server is never given the secret", 'add secret_env = "NAME"')
        return replace(self, secret_env=variable)

    def resource_error(self, pattern: str, name: str, rule: Rule) -> PolicyError | None:
        named = pattern.partition("/")[2] or "**" in pattern
        return None if named else matches_nothing(pattern, f'name a tool, or write "{name}/**"')

    @property
    def location(self) -> str:
        return self.url or f"http://{self.endpoint.host}{self.endpoint.path} (runs {self.command[0]})"

    def facts(self) -> dict[str, Any]:
        if not self.command:
            return super().facts()
        local = {"program": self.command[0], "secret_env": self.secret_env, "sandbox": self.sandbox}
        return super().facts() | local
