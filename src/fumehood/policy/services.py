"""`[services.NAME]`: where a service is, where its secret comes from, and how that is sent."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.policy.reader import (
    ListOf,
    MapOf,
    Shape,
    Table,
    boolean,
    expected,
    one_of,
    path,
    shown,
    text,
    variable,
)
from fumehood.protocols.hosts import canonical_host, grant_host, is_ip, split_host_port

PLACEHOLDER = "{secret}"
INTERNAL = ".fumehood.internal"  # a service with no URL is reached by its name, then this
AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
GITHUB_FIELDS = ("temp_clone_token", "tempCloneToken")  # a credential that comes with a plain read
MAX_URL = MAX_TEMPLATE = 4096
# The gateway writes these itself: they say where a request goes and where it ends.
FRAMING = (
    *("host", "content-length", "transfer-encoding", "connection", "keep-alive", "upgrade", "te"),
    *("trailer", "expect", "proxy-connection", "http2-settings", "content-encoding", "accept-encoding"),
    *("x-http-method", "x-http-method-override", "x-method-override"),
)


class Endpoint(msgspec.Struct, frozen=True):
    host: str  # canonical, and "localhost" for the loopback literals
    port: int
    tls: bool
    path: str  # the base path, without a trailing slash
    address: str = ""  # the host as written, for dialling and certificates


class OAuth(msgspec.Struct, frozen=True):
    token_url: str
    client_id: str
    client_secret: "Secret | None" = None
    refresh_token: "Secret | None" = None
    scope: str | None = None
    resource: tuple[str, ...] = ()  # RFC 8707
    audience: str | None = None


class Secret(msgspec.Struct, frozen=True):
    """Where a secret is kept, never its value. Exactly one of the first five is set."""

    env: str | None = None
    file: str | None = None
    command: tuple[str, ...] = ()
    oauth: OAuth | None = None
    aws_profile: str | None = None
    folder: str = ""  # where the command runs


class Service(msgspec.Struct, frozen=True):
    url: str = ""
    protocol: str = "http"
    secret: Secret | None = None
    headers: dict[str, str] = {}
    query: dict[str, str] = {}
    basic: str | None = None
    expose: tuple[str, ...] = ()
    untrusted: bool = False  # reading from it taints the sandbox
    screen: bool = False
    block_secrets: bool = False
    region: str | None = None  # aws: the default region inside
    search_path: tuple[str, ...] = ("public",)  # postgres
    command: tuple[str, ...] = ()  # mcp: a local server
    secret_env: str | None = None  # the variable in which that gets the secret
    sandbox: str | None = None  # the policy file of its sandbox
    folder: str = ""  # where the paths in its command start
    name: str = ""  # set where there is no URL
    hide_fields: tuple[str, ...] = ()  # of JSON responses

    @property
    def endpoint(self) -> Endpoint:
        """Where the workload finds it."""
        if self.url:
            return parse_url(self.url)
        if self.protocol == "aws":
            return parse_url("https://amazonaws.com")
        host = self.name + INTERNAL
        port, base = (5432, "") if self.protocol == "postgres" else (80, "/mcp")
        return Endpoint(host, port, False, base, host)

    def claims(self, host: str, port: int | None = None) -> bool:
        """Whether a connection to this canonical host is the service's. With no port, whether any is."""
        to = self.endpoint
        if self.protocol == "aws" and not self.url:
            from fumehood.policy.aws_hosts import places_of

            return port in (None, to.port) and host.endswith(AWS_DOMAINS) and bool(places_of(host))
        return host == to.host and port in (None, to.port)

    def anchored(self, folder: str) -> "Service":
        """With its paths starting at `folder`, unless an earlier file has settled them."""
        return replace(
            self,
            secret=anchored(self.secret, folder),
            sandbox=self.sandbox and anchor(self.sandbox, folder),
            folder=self.folder or (anchor(folder, "") if self.command else ""),
        )

    def key_stores(self) -> list[str]:
        """Where the caller's own AWS keys may lie, whichever of them the service uses."""
        if self.protocol != "aws":
            return []
        named = ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
        paths = ("~/.aws", "~/.aws/credentials", "~/.aws/config", "~/.boto", *map(os.environ.get, named))
        return [os.path.abspath(os.path.expanduser(path)) for path in paths if path]

    def secrets(self) -> Iterator[Secret]:
        """The secret, and those that it is obtained with."""
        if self.secret:
            yield self.secret
            if oauth := self.secret.oauth:
                yield from filter(None, (oauth.client_secret, oauth.refresh_token))


@lru_cache(maxsize=256)
def parse_url(url: str) -> Endpoint:
    """Errors leave the URL out: a wrong one often holds a credential."""
    like = 'write it like "https://api.example.com/v1"'
    scheme, found, rest = url.partition("://")
    if not found or scheme.lower() not in ("http", "https") or len(url) > MAX_URL:
        raise PolicyError(f"is not an http:// or https:// URL of up to {MAX_URL} characters", like)
    if "?" in rest or "#" in rest:
        raise PolicyError("holds a query or a fragment", "remove it; `query` adds parameters to every call")
    authority, slash, base = rest.partition("/")
    if "@" in authority:
        raise PolicyError("holds a user name or password", 'use `secret`, with basic = "user:{secret}"')
    try:
        host, port = split_host_port(authority)
        host = canonical_host(host)
    except ValueError:
        raise PolicyError("has no valid host and port", like) from None
    base = (slash + base).removesuffix("/")
    segments = base.lower().replace("%2e", ".").split("/")[1:]
    plain = re.fullmatch(r"(?:[\w.~!$&'()+,;=:@/-]|%[0-9A-Fa-f]{2})*", base, re.ASCII)
    if not plain or {"", ".", ".."} & set(segments):
        raise PolicyError("has a path with an empty or dot segment, or a character that needs encoding", like)
    tls = scheme.lower() == "https"
    return Endpoint(grant_host(host), port or (443 if tls else 80), tls, base, host)


def is_loopback(host: str) -> bool:
    return grant_host(host) == "localhost" or (host.startswith("127.") and is_ip(host))


def anchor(name: str, folder: str) -> str:
    """A path made absolute. `..` is left for the host to resolve."""
    full = os.path.join(folder, os.path.expanduser(name).removeprefix("./"))
    if not full.startswith("/"):
        raise PolicyError("the current folder no longer exists", "change to one that does")
    return full


def anchored(secret: Secret | None, folder: str) -> Secret | None:
    """With its paths starting at `folder`, unless an earlier file has settled them."""
    if secret is None or secret.env or secret.aws_profile:
        return secret
    if oauth := secret.oauth:
        client, refresh = anchored(oauth.client_secret, folder), anchored(oauth.refresh_token, folder)
        return replace(secret, oauth=replace(oauth, client_secret=client, refresh_token=refresh))
    if secret.file:
        return replace(secret, file=anchor(secret.file, folder))
    return replace(secret, folder=secret.folder or anchor(folder, ""))


def _name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", name := text(value)):
        raise PolicyError(f"{shown(name)} cannot name a service", "use up to 63 of a-z, 0-9, - and _")
    return name


def plain_url(value: object) -> str:
    parse_url(url := text(value))
    return url


def _header(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}", name := text(value)):
        raise PolicyError("not a header name", 'write headers = { X-Api-Key = "{secret}" }')
    if name.lower().replace("_", "-") in FRAMING:
        raise PolicyError(f"{name} cannot be set: it steers or frames the request", "remove it")
    return name


def _parameter(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.~$\[\]-]{1,128}", name := text(value)):
        raise PolicyError("not a parameter name", 'write query = { api_key = "{secret}" }')
    return name


def _field(value: object) -> str:
    if not re.fullmatch(r"[\w$@-]{1,128}", name := text(value), re.ASCII):
        raise PolicyError(f"{shown(name)} is not a field's name", 'write one such as "token", with no path')
    return name


def _template(value: object) -> str:
    template = text(value)
    if not (template.isascii() and template.isprintable() and 0 < len(template.strip()) <= MAX_TEMPLATE):
        raise PolicyError(f"is not 1 to {MAX_TEMPLATE} printable ASCII characters", "write it on one line")
    if re.search(r"\{\s*\w*\s*\}|\$\{|\{\{secret", template.replace(PLACEHOLDER, "{secret-}")):
        raise PolicyError("has an unknown placeholder", f"the only one is {PLACEHOLDER}, written just so")
    return template.strip()


def _basic(value: object) -> str:
    if ":" not in (template := _template(value)):
        raise PolicyError("needs a colon after the user", 'write "user:{secret}", or "{secret}:"')
    return template


def command(value: object) -> tuple[str, ...]:
    remedy = 'write the program and its arguments: ["pass", "show", "token"]; no shell is used'
    if not isinstance(value, list | tuple):
        raise expected("a list", value, remedy)
    if not value or not text(value[0]):
        raise PolicyError("names no program", remedy)
    return tuple(map(text, value))


def _secret_variable(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,254}", name := text(value)):
        raise PolicyError("not a variable name", "give the variable's name, without $, and not its value")
    return name


def _word(value: object) -> str:
    if not re.fullmatch(r"[\w.@+=,:/-]{1,128}", name := text(value), re.ASCII):
        raise PolicyError("not the name of a profile", 'write one such as "default"')
    return name


def _region(value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,62}", name := text(value)):
        raise PolicyError(f"{shown(name)} is not a region", 'write one such as "eu-west-1"')
    return name


def _search_path(value: object) -> tuple[str, ...]:
    names = tuple(map(text, value if isinstance(value, list | tuple) else [value]))
    plain = (re.fullmatch(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,62}", name) for name in names)
    if not 0 < len(names) <= 16 or not all(plain):
        remedy = 'write ["app", "public"]; "$user" and the pg_ schemas cannot be listed'
        raise PolicyError("is not a list of 1 to 16 plain schema names", remedy)
    return names


def _one_source(secret: Secret) -> None:
    if sum(map(bool, (secret.env, secret.file, secret.command, secret.oauth, secret.aws_profile))) != 1:
        remedy = 'write { env = "NAME" }, or file, command, oauth or aws_profile'
        raise PolicyError("needs exactly one source", remedy)


def _some_grant(oauth: OAuth) -> None:
    if not (oauth.client_secret or oauth.refresh_token):
        raise PolicyError("has nothing to get a token with", "add client_secret, refresh_token or both")


_SOURCES = {"env": _secret_variable, "file": path, "command": command}
_STORED = Table(Secret, _SOURCES, whole=_one_source)
_OAUTH = Table(
    OAuth,
    {
        "token_url": plain_url,
        "client_id": text,
        "client_secret": _STORED,
        "refresh_token": _STORED,
        "scope": text,
        "resource": ListOf(text),
        "audience": text,
    },
    whole=_some_grant,
)
_KEYS: dict[str, Shape] = {
    "url": plain_url,
    "secret": Table(Secret, {**_SOURCES, "oauth": _OAUTH, "aws_profile": _word}, whole=_one_source),
    "headers": MapOf(_header, _template),
    "query": MapOf(_parameter, _template),
    "basic": _basic,
    "expose": ListOf(variable),
    "untrusted": boolean,
    "screen": boolean,
    "block_secrets": boolean,
    "hide_fields": ListOf(_field),
    "region": _region,
    "search_path": _search_path,
    "command": command,
    "secret_env": _secret_variable,
    "sandbox": path,
}


def services_of(*protocols: str) -> MapOf:
    return MapOf(_name, Table(Service, {"protocol": one_of(*protocols), **_KEYS}))
