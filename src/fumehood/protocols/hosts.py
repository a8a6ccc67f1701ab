"""Hosts and ports, in the one form that serves the decision, the dial and the log."""

import _socket
import re

MAX_NAME = 253  # what DNS can carry
WEB_PORTS = (80, 443)  # what a grant with no port means

_LABEL = r"[a-z0-9_-]{1,63}"
_NUMBER = r"[0-9]+|0x[0-9a-f]*"
_READ_TWO_WAYS = "\u00df\u1e9e\u03c2\u200c\u200d"  # IDNA 2003 and 2008 turn these into different names


def canonical_host(host: str) -> str:
    """Lower case, IDNA, no final dot; an address in its shortest text. Raises ValueError on anything odd."""
    if len(host) > 4 * MAX_NAME:
        raise ValueError("the name is too long")
    if host.startswith("[") and host.endswith("]"):
        return _address(_socket.AF_INET6, host[1:-1])
    if ":" in host:
        return _address(_socket.AF_INET6, host)
    name = (host if host.isascii() else _idna(host)).lower().removesuffix(".")
    if len(name) > MAX_NAME:
        raise ValueError("the name is too long")
    if not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise ValueError("a name is letters, digits, - and _, in parts of 1 to 63 between dots")
    # A resolver would read 0x7f.1 or 2130706433 as an address, and not the one that was decided on.
    if re.fullmatch(_NUMBER, name.rpartition(".")[2]):
        return _address(_socket.AF_INET, name)
    return name


def _idna(host: str) -> str:
    try:
        if not any(letter in host for letter in _READ_TWO_WAYS):
            return host.encode("idna").decode()
    except (UnicodeError, LookupError):
        pass
    raise ValueError("this name must be written in its xn-- form")


def _address(family: int, host: str) -> str:
    try:
        packed = _socket.inet_pton(family, host)
    except (OSError, ValueError):
        raise ValueError("an address is written as 192.0.2.1 or [2001:db8::1]") from None
    if packed.startswith(bytes(10) + b"\xff\xff"):
        return _socket.inet_ntop(_socket.AF_INET, packed[12:])
    return _socket.inet_ntop(family, packed)


def is_ip(host: str) -> bool:
    """Whether a canonical host is an address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def grant_host(host: str) -> str:
    """The name under which a canonical host is granted: the three spellings of loopback are one."""
    return "localhost" if host in ("127.0.0.1", "::1") else host


def split_host_port(place: str) -> tuple[str, int | None]:
    """The host as written, less its brackets, and the port. Raises ValueError."""
    host, port = _split(place)
    return host, None if port is None else _port(port)


def _split(place: str) -> tuple[str, str | None]:
    if place.startswith("["):
        host, bracket, rest = place[1:].partition("]")
        if not bracket or ":" not in host or "[" in host or rest[:1] not in ("", ":"):
            raise ValueError("an IPv6 address is written as [2001:db8::1]:443")
        return host, rest[1:] if rest else None
    host, _, port = place.partition(":")
    return (host, port) if place.count(":") == 1 else (place, None)


def _port(port: str) -> int:
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError("a port is a number from 1 to 65535")
    return int(port)


def join_host_port(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")


def host_pattern(pattern: str) -> tuple[str, int | str | None]:
    """The canonical host pattern of a net:connect rule, and its port: a number, "*" or None."""
    host, port = _split(pattern)
    if "*" not in host:
        host = grant_host(canonical_host(host))
    else:
        labels = host.lower().removesuffix(".").split(".")
        host = ".".join(label if label.isascii() or "*" in label else _idna(label) for label in labels)
        if len(host) > MAX_NAME or not re.fullmatch(r"[a-z0-9_*:-]+(\.[a-z0-9_*-]+)*", host):
            raise ValueError("a pattern is letters, digits, -, _ and *, between dots")
    return host, port if port in (None, "*") else _port(port or "")


def without_scheme(entry: str, usual_port: bool = True) -> str:
    """The host and port of a URL that says no more than those. Anything else is left as it is."""
    if not (url := re.fullmatch(r"(?i)http(s?)://([^/?#@]+?)(:[0-9]+)?/?", entry)):
        return entry
    return url[2] + (url[3] or ((":443" if url[1] else ":80") if usual_port else ""))
