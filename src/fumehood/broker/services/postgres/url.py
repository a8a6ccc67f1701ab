"""Reads a connection URL. It is a secret, so no error repeats any part of it."""

import re
from urllib.parse import unquote

import msgspec

from fumehood.errors import SetupError
from fumehood.protocols.hosts import canonical_host, split_host_port

SHAPE = re.compile(r"(postgres(?:ql)?(?:\+\w{1,32})?)://(?:([^/?]*)@)?([^/?@]*)(?:/([^?@]*))?(?:\?([^@]*))?")
EXAMPLE = "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with % @ / ? in a part as %25 %40 %2F %3F"
# What each parameter may be. Any other would be ignored, and so is refused.
PARAMETERS = {
    "host": ".+",
    "port": "[0-9]{1,5}",
    "user": ".+",
    "password": ".*",
    "dbname": ".+",
    "application_name": ".*",
    "sslmode": "disable|allow|prefer|require|verify-ca|verify-full",
    "sslrootcert": "system|/.+",
    "channel_binding": "disable|prefer|require",
    "gssencmode": "disable|prefer",
    "target_session_attrs": "any",
    "connect_timeout": "[0-9]{1,4}",
}
OPTIONS = ("application_name", "sslmode", "sslrootcert", "channel_binding")  # kept in a Url as they are
ALIASES = {"ssl": "sslmode"}  # asyncpg's name for it
LOGIN_SECONDS = 30


class Url(msgspec.Struct, frozen=True):
    scheme: str
    host: str  # canonical
    port: int
    user: str
    password: str
    database: str
    application_name: str = ""
    sslmode: str = "prefer"
    sslrootcert: str = ""
    channel_binding: str = "prefer"
    seconds: int = LOGIN_SECONDS

    def __repr__(self) -> str:
        return "Url(...)"


def parse(secret: bytes, what: str) -> Url:
    """`what` names the secret in errors. Its source has bounded its length."""
    try:
        if not (match := SHAPE.fullmatch(secret.decode())):
            raise ValueError
        scheme, login, place, database, query = match.groups("")
        user, _, password = login.partition(":")
        parts = {"user": decoded(user), "password": decoded(password), "dbname": decoded(database)}
        given = parameters(query, what)
        parts |= given
        host = given.get("host") or decoded(place)
        if not host or host[0] in "/@" or "," in host:
            remedy = "name one host: Unix sockets and lists of hosts are not supported"
            raise SetupError(f"{what} does not name one server to reach by TCP", remedy)
        host, port = split_host_port(decoded(place)) if place else ("", None)
        host, port = canonical_host(given.get("host", host)), int(given.get("port", port or 5432))
        if not 0 < port < 65536:
            raise ValueError
    except ValueError:
        raise SetupError(f"{what} is not a PostgreSQL connection URL", EXAMPLE) from None
    if not parts["user"]:
        raise SetupError(f"{what} names no user", EXAMPLE)
    user, seconds = parts["user"], int(given.get("connect_timeout", 0)) or LOGIN_SECONDS
    options = {name: given[name] for name in OPTIONS if name in given}
    return Url(
        scheme, host, port, user, parts["password"], parts["dbname"] or user, **options, seconds=seconds
    )


def parameters(query: str, what: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for position, pair in enumerate(filter(None, query.split("&")), 1):
        name, _, value = map(decoded, pair.partition("="))
        name = ALIASES.get(name, name)
        if name not in PARAMETERS:
            problem = f"has a parameter that the gateway cannot honour (number {position} after the ?)"
            raise SetupError(f"{what} {problem}", f"remove it; these are known: {', '.join(PARAMETERS)}")
        if name in given:
            raise SetupError(f"{what} gives {name} twice", "remove one")
        if not re.fullmatch(PARAMETERS[name], value):
            remedy = f"remove it, or make it match {PARAMETERS[name]}"
            raise SetupError(f"{what} has a value of {name} that the gateway cannot honour", remedy)
        given[name] = value
    return given


def decoded(part: str) -> str:
    text = unquote(part, errors="strict")
    if "\0" in text:  # it would end a field of the start-up message, and begin another
        raise ValueError
    return text
