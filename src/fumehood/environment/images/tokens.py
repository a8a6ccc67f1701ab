"""Answers a registry's challenge. A login goes only to the registry or its token server, and only by TLS."""

import re
import threading
from collections.abc import Sequence
from urllib.parse import urlencode

import msgspec

from fumehood.environment.images import logins
from fumehood.environment.images.references import HUB, Remote
from fumehood.environment.images.transport import AGAIN, Origin, Passing, Transport, listed_in, read_body
from fumehood.errors import FumehoodError, SetupError
from fumehood.protocols.hosts import is_ip

TOKEN_HOSTS = "FUMEHOOD_TOKEN_HOSTS"
MAX_ANSWER = 256 << 10  # bytes
MAX_CHALLENGE = 4096  # characters
PARAMETER = r'(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))'


class Grant(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class Tokens:
    def __init__(self, source: Remote, transport: Transport, writable: Sequence[str]) -> None:
        self.source, self.transport, self.writable = source, transport, writable
        self.header = ""  # the value of Authorization
        self.login: logins.Login | None = None
        self.obstacle: SetupError | None = None  # why no login was sent, though there may be one
        self.has_looked = False
        self.lock = threading.Lock()

    def renew(self, refused: str, challenges: Sequence[str]) -> None:
        """Call it only with the registry's own challenges, never those of a host that it redirected to."""
        with self.lock:
            if self.header != refused:  # another download has renewed it
                return
            text = ", ".join(challenges)[:MAX_CHALLENGE]
            if bearer := re.search(r"(?i)(?:^|,)\s*bearer\s(.*)", text):
                pairs = reversed(re.findall(PARAMETER, bearer[1]))
                self.header = f"Bearer {self._token({key.lower(): a or b for key, a, b in pairs})}"
            elif re.search(r"(?i)\bbasic\b", text) and (login := self._login_for(self.transport.origin)):
                self.header = f"Basic {login.basic}"
            else:
                raise self.refusal()

    def refusal(self) -> FumehoodError:
        log_in = f"`docker login {self.source.registry}` or `podman login {self.source.registry}`"
        if self.obstacle:
            return self.obstacle.within("it needs a login, or does not exist")
        if self.login:
            return SetupError(
                f"it does not exist, or the registry refuses the login in {self.login.place}",
                f"check the name and that account's rights, or renew the login with {log_in}",
            )
        return SetupError("it needs a login, or does not exist", f"check the name, or run {log_in}")

    def _login_for(self, origin: Origin) -> logins.Login | None:
        """A public image needs none, so a fault is reported only if the registry then refuses."""
        if "http" in (origin.scheme, self.transport.origin.scheme):
            self.obstacle = SetupError("no login is sent by plain HTTP", "serve the registry with TLS")
            return None
        if not self.has_looked:
            self.has_looked = True
            try:
                self.login = logins.find(self.source, self.writable)
            except SetupError as error:
                self.obstacle = error
        is_listed = origin.host in listed_in(TOKEN_HOSTS)
        if self.login and not (is_listed or is_related(origin.host, self.transport.origin.host)):
            self.obstacle = SetupError(
                f"the registry wants your login sent to another host, {origin}",
                f"if you trust that host with it, set {TOKEN_HOSTS}={origin._replace(port=443)}",
            )
            return None
        return self.login

    def _token(self, challenge: dict[str, str]) -> str:
        origin = Origin.of(realm := challenge.get("realm", ""))
        login = self._login_for(origin)
        if login and login.registry_token:
            return login.registry_token
        # Not the challenge's scope: a token that can only read this repository is all that a pull needs.
        fields = {"scope": f"repository:{self.source.repository}:pull"}
        fields |= {"service": challenge["service"]} if "service" in challenge else {}
        token = self._ask(realm, fields, login)
        if not token and login:  # a login that has expired must not stand in the way of a public image
            token = self._ask(realm, fields, None)
        if not token:
            raise self.refusal()
        return token

    def _ask(self, realm: str, fields: dict[str, str], login: logins.Login | None) -> str | None:
        """None if it is refused. A redirect is not followed."""
        form, headers, origin = None, {}, Origin.of(realm)
        if login and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            form = urlencode({**fields, **grant, "client_id": "fumehood"})
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        else:
            realm += ("&" if "?" in realm else "?") + urlencode(fields)
            headers |= {"Authorization": f"Basic {login.basic}"} if login else {}
        with self.transport.request(realm, headers, form) as response:
            if response.status in (400, 401, 403, 404):
                return None
            if response.status != 200:
                kind = Passing if response.status == 429 or response.status >= 500 else SetupError
                raise kind(f"the token server {origin} answered {response.status}", AGAIN)
            data = read_body(response, MAX_ANSWER)
        try:
            answer = msgspec.json.decode(data, type=Grant)
        except (msgspec.DecodeError, ValueError, RecursionError):
            answer = Grant()
        if not re.fullmatch(r"[!-~]+", token := answer.token or answer.access_token or ""):
            raise SetupError(f"the token server {origin} gave no usable token", "tell its operator")
        return token


def is_related(host: str, registry: str) -> bool:
    """The registry's own host, or a domain above it, whose holder controls the registry's name anyway.

    A sibling is not: under a hosting company's domain, it is another customer's.
    """
    if host == registry or (host, registry) == (f"auth.{HUB}", f"registry-1.{HUB}"):
        return True
    return "." in host and registry.endswith(f".{host}") and not is_ip(registry.strip("[]"))
