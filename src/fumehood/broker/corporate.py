"""The corporate proxy that the caller's environment names, and tunnels through it."""

import asyncio
import base64
import contextlib
import ipaddress
import re
import socket
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes, urlsplit

from fumehood.errors import SetupError, UnsupportedError
from fumehood.protocols.hosts import canonical_host, is_ip, join_host_port, split_host_port

MAX_ANSWER = 16 * 1024


class Proxy:
    """Its URL may hold a password, so errors name only the variable."""

    def __init__(self, variable: str, url: str) -> None:
        self.variable = variable
        remedy = f"set {variable} to http://[user:password@]host:port, or unset it"
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self.host, self.port = canonical_host(parts.hostname or ""), parts.port or 80
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("part of the password would be taken for the host")
            login = b":".join(unquote_to_bytes(part or "") for part in (parts.username, parts.password))
        except ValueError:
            remedy += "; percent-encode the user and the password"
            raise SetupError(f"{variable} is not a proxy's URL", remedy) from None
        if parts.scheme != "http":
            raise UnsupportedError(f"{variable} names a proxy that is not http://", remedy)
        self.login = b"" if login == b":" else b"Proxy-Authorization: Basic %s\r\n" % base64.b64encode(login)

    async def tunnel(self, sock: socket.socket, host: str, port: int) -> None:
        loop, place = asyncio.get_running_loop(), join_host_port(host, port).encode()
        request = b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (place, place, self.login)
        await loop.sock_sendall(sock, request)
        answer = b""
        while not answer.endswith((b"\n\r\n", b"\n\n")):
            # One at a time: what follows the head is the server's, and must stay in the socket.
            if len(answer) >= MAX_ANSWER or not (byte := await loop.sock_recv(sock, 1)):
                raise ConnectionError("its answer is cut short or too long")
            answer += byte
        if not (status := re.match(rb"HTTP/1\.[01] ([0-9]{3})\s", answer)):
            raise ConnectionError("its answer is not HTTP")
        if not status[1].startswith(b"2"):
            raise ConnectionError(f"it answered {status[1].decode()}")


class Proxies:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.exempt = (setting(environ, "no_proxy") or ("", ""))[1].replace(",", " ").split()
        self.for_http, self.for_the_rest = (
            Proxy(*found)
            if (found := setting(environ, name, "all_proxy")) and "*" not in self.exempt
            else None
            for name in ("http_proxy", "https_proxy")
        )

    def choose(self, host: str, port: int) -> Proxy | None:
        proxy = self.for_http if port == 80 else self.for_the_rest
        return proxy if proxy and not any(exempts(entry, host, port) for entry in self.exempt) else None


def preset_proxy(proxies: tuple[tuple[str, str], ...], host: str, port: int) -> Proxy | None:
    """The proxy that a package manager on this machine uses for that host."""
    place = join_host_port(host, port)
    for entry, url in proxies:
        if place == entry or (entry.startswith("*.") and place.endswith(entry[1:])):
            return Proxy("apt's proxy setting", url) if url else None
    return None


def setting(environ: Mapping[str, str], *names: str) -> tuple[str, str] | None:
    """The first of these variables that has a value. Lower case wins, as it does in curl."""
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next(((name, value) for name in spellings if (value := environ.get(name, "").strip())), None)


def exempts(entry: str, host: str, port: int) -> bool:
    with contextlib.suppress(ValueError):  # other programs read NO_PROXY too, each with its own extras
        if "/" in entry:
            return is_ip(host) and ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
        name, only_port = split_host_port(entry.lstrip("*."))
        name = canonical_host(name)
        return only_port in (None, port) and (host == name or host.endswith(f".{name}"))
    return False
