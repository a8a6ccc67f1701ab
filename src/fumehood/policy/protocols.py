"""The protocols that a service can speak: for each, its actions, its keys and its checks."""

from collections.abc import Callable, Mapping

import msgspec
from msgspec.structs import replace

from fumehood.errors import PolicyError
from fumehood.policy.kinds import AWS, GIT, HTTP, MCP, POSTGRES, Kind
from fumehood.policy.services import PLACEHOLDER, Secret, Service, is_loopback, parse_url

AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
AWS_SECRETS = (
    *AWS_KEYS,
    *("AWS_SECURITY_TOKEN", "AWS_BEARER_TOKEN_BEDROCK", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
WEB = ("url", "headers", "query", "basic")
FILTERS = ("screen", "block_secrets")
PROGRAM = ("command", "secret_env", "sandbox")


class Protocol(msgspec.Struct, frozen=True):
    kind: Kind  # its actions start with the protocol's name
    keys: tuple[str, ...]  # of `[services.NAME]`, besides protocol, secret, expose and untrusted
    settle: Callable[[Service], Service]  # checks what spans keys, and fills in the defaults
    server: str  # services share a host and port only if this is the same


def _http(service: Service) -> Service:
    if not service.url:
        raise PolicyError("url is missing", "add the key url")
    # Header names ignore case, so the later spelling replaces the earlier.
    headers = dict({key.lower(): (key, value) for key, value in service.headers.items()}.values())
    templates = [*headers.values(), *service.query.values(), *filter(None, [service.basic])]
    sent = any(PLACEHOLDER in template for template in templates)
    if service.basic and "authorization" in map(str.lower, headers):
        raise PolicyError("basic and headers both set Authorization", "keep one of them")
    if not service.secret and sent:
        raise PolicyError(f"{PLACEHOLDER} is used, but there is no secret", 'add secret = { env = "NAME" }')
    if service.secret and not templates:
        headers = {"Authorization": f"Bearer {PLACEHOLDER}"}
    elif service.secret and not sent:
        raise PolicyError("the secret is never sent", f"put {PLACEHOLDER} in headers, query or basic")
    return replace(service, headers=headers)


def _git(service: Service) -> Service:
    if service.secret and not (service.headers or service.query or service.basic):
        service = replace(service, basic=f"x-access-token:{PLACEHOLDER}")
    return _http(service)


def _postgres(service: Service) -> Service:
    if not service.secret or service.secret.oauth:
        remedy = 'write secret = { env = "DATABASE_URL" }, or file or command'
        raise PolicyError("needs a secret that holds the whole connection URL", remedy)
    return service


def _aws(service: Service) -> Service:
    secret = service.secret or Secret(env=AWS_KEYS[0])
    if not secret.aws_profile and secret.env not in AWS_KEYS[:2]:
        remedy = 'leave secret out to use the standard variables, or write secret = { aws_profile = "NAME" }'
        raise PolicyError("AWS keys come from the standard variables or from a profile", remedy)
    if set(service.expose) - set(AWS_KEYS[:2]):
        raise PolicyError("the stand-in keys always go in AWS's standard variables", "remove expose")
    if service.url and parse_url(service.url).path:
        raise PolicyError("the url of an AWS endpoint has no path", 'write it like "http://localhost:4566"')
    return replace(service, secret=secret if secret.aws_profile else Secret(env=AWS_KEYS[0]))


def _mcp(service: Service) -> Service:
    if bool(service.url) == bool(service.command):
        raise PolicyError("needs either url or command", "give url for a remote server, command for a local")
    if service.url:
        _refuse(service, PROGRAM, "a remote MCP server")
        return _http(service)
    _refuse(service, WEB, "a local MCP server")
    if not service.secret:
        if service.secret_env:
            raise PolicyError("secret_env is used, but there is no secret", 'add secret = { env = "NAME" }')
        return service
    if not (variable := service.secret_env or service.secret.env):
        raise PolicyError("the server is never given the secret", 'add secret_env = "NAME"')
    return replace(service, secret_env=variable)


PROTOCOLS = {
    "http": Protocol(HTTP, (*WEB, *FILTERS, "hide_fields"), _http, "http"),
    "git": Protocol(GIT, WEB, _git, "http"),
    "postgres": Protocol(POSTGRES, ("search_path",), _postgres, "postgres"),
    "aws": Protocol(AWS, ("url", "region"), _aws, "aws"),
    "mcp": Protocol(MCP, (*WEB, *FILTERS, *PROGRAM), _mcp, "mcp"),
}


def _refuse(service: Service, keys: tuple[str, ...], what: str) -> None:
    plain = Service()
    for key in keys:
        if getattr(service, key) != getattr(plain, key):
            owners = " or ".join(name for name, row in PROTOCOLS.items() if key in row.keys)
            elsewhere = "" if service.protocol in owners else f"; it goes with protocol {owners}"
            raise PolicyError(f"{key} means nothing for {what}", "remove it" + elsewhere)


def settled(name: str, service: Service, resolve: Mapping[str, str]) -> Service:
    """Checks one service once all of its keys are known, and fills in its defaults."""
    row = PROTOCOLS[service.protocol]
    foreign = tuple(key for other in PROTOCOLS.values() for key in other.keys if key not in row.keys)
    try:
        _refuse(service, foreign, f"protocol {service.protocol!r}")
        if service.secret and service.secret.aws_profile and service.protocol != "aws":
            raise PolicyError("only an aws service can use aws_profile", 'add protocol = "aws"')
        service = row.settle(service)
        if service.expose and not (service.secret or service.command):  # a local server exposes its URL
            raise PolicyError("expose is used, but there is no secret", 'add secret = { env = "NAME" }')
        if secret := service.secret:
            for url in filter(None, (service.url, secret.oauth and secret.oauth.token_url)):
                to = parse_url(url)
                if not (to.tls or is_loopback(resolve.get(to.host, to.host))):
                    raise PolicyError(f"a secret would go to {to.host} unencrypted", "use https://")
    except PolicyError as error:
        raise PolicyError(f"services.{name}: {error.message}", error.remedy) from None
    return replace(service, name="" if service.url else name, expose=tuple(dict.fromkeys(service.expose)))


def _is_listed(host: str) -> bool:
    from fumehood.policy.aws_hosts import listed_places

    return bool(listed_places(host))


def check_together(
    services: Mapping[str, Service], passed: tuple[str, ...], given: Mapping[str, str]
) -> None:
    """`passed` and `given` are the policy's env.pass and env.set."""
    owners = dict.fromkeys(passed, "env.pass") | dict.fromkeys(given, "env.set")
    servers: dict[tuple[str, int], tuple[Service, str]] = {}
    places: dict[tuple[str, int, str, str], tuple[str, str]] = {}
    for name, service in services.items():
        here, to, aws = f"services.{name}", service.endpoint, service.protocol == "aws"
        for variable in AWS_SECRETS if aws else [secret.env for secret in service.secrets()]:
            if variable in passed:
                stand_in = "stand-in keys are set" if aws else f'expose = "{variable}" sets a stand-in'
                raise PolicyError(
                    f"{here}: env.pass would put its secret, {variable}, inside the sandbox",
                    f"do not pass it; {stand_in} there",
                )
        for exposed in AWS_KEYS if aws else service.expose:
            if (owner := owners.setdefault(exposed, here)) != here:
                key = here if aws else f"{here}.expose"
                raise PolicyError(f"{key}: {owner} also sets {exposed}", "keep one of them")
        for rival, claimant in services.items():
            if (
                rival != name
                and claimant.protocol == "aws"
                and not claimant.url
                and claimant.claims(to.host, to.port)
                and _is_listed(to.host)  # on a host that only a rule set names, the other service wins
            ):
                raise PolicyError(f"{here}: services.{rival} already decides this host", "keep one of them")
        first, other = servers.setdefault((to.host, to.port), (service, here))
        if first.endpoint.tls != to.tls:
            raise PolicyError(f"{here}: {other} uses another scheme on this port", "use the same for both")
        if PROTOCOLS[first.protocol].server != PROTOCOLS[service.protocol].server:
            message = f"{here}: {other} speaks {first.protocol} on this host and port"
            raise PolicyError(message, "keep one of them; only http and git can share")
        place = to.host, to.port, to.path.lower(), service.protocol
        base, other = places.setdefault(place, (to.path, here))
        if other != here:
            # A server that ignores case would let one service's rules reach the other.
            same = "the same URL" if base == to.path else "a URL that differs only by case"
            raise PolicyError(f"{here}: {other} has {same}", "join them, or give each its own path")
