"""HTTPS for pulls, by urllib3: whom to trust, which proxy to use, and what a failure means.

It follows no redirect and makes no retry by itself, reads no .netrc, and keeps no cookie.
"""

import glob
import ipaddress
import logging
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import unquote

import urllib3
from urllib3 import BaseHTTPResponse, exceptions
from urllib3.util import parse_url

from fumehood.environment.images.documents import shown
from fumehood.errors import SetupError
from fumehood.evidence.state import cause

TIMEOUT = urllib3.Timeout(connect=15, read=60)  # seconds; the second is for each piece
NO_RETRY = urllib3.Retry(False)
CONNECTIONS = 4  # to one host
BODY_SECONDS = 120  # for anything but a layer
PLAIN = "FUMEHOOD_HTTP_REGISTRIES"
CA_FILES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR
SYSTEM_CAS = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
SYSTEM_CERTS_D = ("/etc/containers/certs.d", "/etc/docker/certs.d")
NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
WRONG_NAME = (62, 64)  # OpenSSL's codes for a certificate of another name or address
AGAIN = "try again: what was downloaded is kept"

_pulling = threading.local()
# These log whole URLs, and the one that a blob is redirected to is a credential.
for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.response"):
    logging.getLogger(_name).addFilter(lambda _: not getattr(_pulling, "is_on", False))


class Passing(SetupError):
    """A failure that another attempt may not meet."""

    after = 0.0  # the seconds that the server asks for


class Unreachable(Passing):
    """No connection was made."""


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin":
        with suppress(exceptions.LocationParseError):
            parts = parse_url(url)
            if parts.scheme in ("http", "https") and parts.host and not parts.auth:
                return cls(parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80))
        raise SetupError("the registry points to something that is not a plain URL", "tell its operator")

    def __str__(self) -> str:
        return shown(self.host if self.port == 443 else f"{self.host}:{self.port}")


def listed_in(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()


def config_home() -> str:
    chosen = os.environ.get("XDG_CONFIG_HOME", "")
    return chosen if os.path.isabs(chosen) else os.path.expanduser("~/.config")


class Transport:
    def __init__(self, registry: str, origin: Origin) -> None:
        self.registry, self.origin = registry, origin
        self.pools: dict[Origin, urllib3.PoolManager] = {}
        self.lock = threading.Lock()

    def close(self) -> None:
        with self.lock:
            for manager in self.pools.values():
                for key in manager.pools.keys():  # noqa: SIM118  it cannot be iterated
                    manager.pools[key].close()

    @contextmanager
    def request(
        self, url: str, headers: dict[str, str], form: str | None = None
    ) -> Iterator[BaseHTTPResponse]:
        origin = Origin.of(url)
        if origin.scheme != "https" and str(origin) not in listed_in(PLAIN) and origin != self.origin:
            raise SetupError(f"the registry points to {origin} by plain HTTP", _plain_remedy(str(origin)))
        with self.lock:
            pool = self.pools[origin] = self.pools.get(origin) or self._connect(origin)
        was_on, _pulling.is_on = getattr(_pulling, "is_on", False), True
        try:
            response = pool.urlopen(
                "GET" if form is None else "POST",
                url,
                body=form,
                headers={"User-Agent": "fumehood", **headers},
                redirect=False,
                retries=NO_RETRY,
                timeout=TIMEOUT,
                preload_content=False,
                decode_content=False,
            )
            try:
                yield response
            finally:
                response.close()  # a connection whose answer was read to its end is in the pool already
                response.release_conn()
        except exceptions.HTTPError as error:
            raise self._explain(origin, error) from None
        finally:
            _pulling.is_on = was_on

    def _connect(self, origin: Origin) -> urllib3.PoolManager:
        context = self._context(origin)
        if not (proxy := _proxy_for(origin)):
            return urllib3.PoolManager(maxsize=CONNECTIONS, ssl_context=context)
        with suppress(exceptions.HTTPError, ValueError):
            parts = parse_url(proxy if "://" in proxy else f"http://{proxy}")
            if parts.host and "@" not in f"{parts.path}{parts.query}{parts.fragment}":
                return urllib3.ProxyManager(
                    parts._replace(auth=None).url,
                    proxy_headers=urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth)),
                    proxy_ssl_context=_usual_context() if parts.scheme == "https" else None,
                    maxsize=CONNECTIONS,
                    ssl_context=context,
                )
        raise SetupError(  # its text may hold a password
            "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not the URL of an HTTP proxy",
            "set it to http://[user:password@]host:port, with the user and password percent-encoded",
        )

    def _context(self, origin: Origin) -> ssl.SSLContext:
        """The registry's CAs also hold for its token server and storage. Its client certificate does not."""
        context = _usual_context()
        own = self.registry if origin == self.origin else str(origin)
        for top in (
            f"{config_home()}/containers/certs.d",
            f"{config_home()}/docker/certs.d",
            *SYSTEM_CERTS_D,
        ):
            for name in {self.registry, own}:
                for file in glob.glob(f"{glob.escape(f'{top}/{name}')}/*.crt"):
                    with _loading(file):
                        context.load_verify_locations(file)
            for file in glob.glob(f"{glob.escape(f'{top}/{own}')}/*.cert"):
                with _loading(file):
                    context.load_cert_chain(file, f"{file.removesuffix('.cert')}.key", password="")
        return context

    def _explain(self, origin: Origin, error: exceptions.HTTPError) -> SetupError:
        """urllib3's own words may quote a URL or a server's bytes, so only the system's are passed on."""
        inner: BaseException = error
        while deeper := inner.__cause__ or next((a for a in inner.args if isinstance(a, OSError)), None):
            inner = deeper
        why = shown(getattr(inner, "strerror", None) or type(inner).__name__)
        folder = f"{config_home()}/containers/certs.d/{self.registry}"
        if isinstance(error, exceptions.ProxyError):
            why = shown(str(inner)) if str(inner).startswith("Tunnel") else why
            return Unreachable(
                f"the proxy does not lead to {origin}: {why}", "check HTTPS_PROXY and NO_PROXY"
            )
        if isinstance(inner, ssl.SSLCertVerificationError):
            remedy = f"put its CA's certificate in {folder}/ca.crt, or name it in SSL_CERT_FILE"
            if inner.verify_code in WRONG_NAME:
                remedy = "use the name that the certificate is for"
            elif "expired" in inner.verify_message or "not yet" in inner.verify_message:
                remedy = "check this machine's clock, or have the certificate renewed"
            return SetupError(f"the certificate of {origin} is not trusted: {inner.verify_message}", remedy)
        reason = str(getattr(inner, "reason", "")) if isinstance(inner, ssl.SSLError) else ""
        if reason in NOT_TLS:
            return SetupError(f"{origin} does not speak TLS", _plain_remedy(str(origin)))
        if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason:
            remedy = f"put client.cert and client.key in {os.path.dirname(folder)}/{origin}"
            return SetupError(f"{origin} wants a client certificate that it trusts", remedy)
        if isinstance(error, exceptions.ConnectTimeoutError):  # of which a refusal is a kind
            remedy = "check the name and the network; behind a proxy, set HTTPS_PROXY"
            return Unreachable(f"cannot reach {origin}: {why}", remedy)
        return Passing(f"the connection to {origin} failed: {why}", AGAIN)


def _plain_remedy(place: str) -> str:
    return f"serve it with TLS; or set {PLAIN}={place}, to pull with no encryption and no login"


def _usual_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Docker accepts the home-made CAs that this refuses
    files = [os.environ.get(name, "") for name in CA_FILES]
    if not (ssl.get_default_verify_paths().cafile or {"SSL_CERT_FILE", "SSL_CERT_DIR"} & set(os.environ)):
        files += filter(os.path.exists, SYSTEM_CAS)  # this Python was built for another system's paths
    for file in filter(None, files):
        with _loading(file):
            context.load_verify_locations(*((None, file) if os.path.isdir(file) else (file,)))
    return context


@contextmanager
def _loading(file: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "make it a PEM file that you can read, or remove it; NAME.cert needs a plain NAME.key"
        raise SetupError(f"cannot use the certificate {file}: {cause(error)}", remedy) from None


def _proxy_for(origin: Origin) -> str | None:
    """As in Docker, this machine is never reached through a proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.get("no", "").replace(",", " ").replace("*.", ".").split()
    with suppress(ValueError):
        address = ipaddress.ip_address(origin.host.strip("[]"))
        for network in ("127.0.0.0/8", "::1", *exempt):
            with suppress(ValueError):
                if address in ipaddress.ip_network(network, strict=False):
                    return None
    for entry in ("localhost", *(entry.lstrip(".").lower() for entry in exempt)):
        names = (f".{origin.host}", f".{origin.host}:{origin.port}")
        if entry == "*" or any(name.endswith(f".{entry}") for name in names):
            return None
    return proxies.get(origin.scheme) or proxies.get("all")


def read_body(response: BaseHTTPResponse, limit: int) -> bytes:
    """At most one byte more than `limit`, so that the caller can tell."""
    data, deadline = bytearray(), time.monotonic() + BODY_SECONDS
    while len(data) <= limit and (piece := response.read1(limit + 1 - len(data))):
        data += piece
        if time.monotonic() > deadline:
            raise SetupError(f"the registry took more than {BODY_SECONDS} s over a short answer", AGAIN)
    return bytes(data)
