"""An access token from an OAuth 2 token endpoint (RFC 6749), by refresh token or client credentials."""

import asyncio
import base64
import contextlib
import socket
import ssl
import time
from typing import Any
from urllib.parse import quote, quote_plus, urlencode, urlsplit

import msgspec

from fumehood.authority import http_client
from fumehood.broker.dial import DialError
from fumehood.broker.gateway import Gateway
from fumehood.broker.logins import TokenStore
from fumehood.broker.sources import Source, remember, source_of
from fumehood.errors import DeniedError, SetupError
from fumehood.evidence.state import cause
from fumehood.policy.services import OAuth
from fumehood.protocols.hosts import canonical_host, join_host_port

MAX_ANSWER = 128 * 1024  # head and body: room for three large tokens
EXCHANGE_SECONDS = 30
HEADERS = {
    "User-Agent": "fumehood",
    "Accept": "application/json",
    "Content-Type": "application/x-www-form-urlencoded",
    "Connection": "close",
}
UNSTATED_SECONDS = 600  # for which other runs take an access token whose lifetime is not stated
# An error's text may echo what was sent, so only these words are ever repeated.
ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type", "invalid_target"),
)
Lease = tuple[bytes, float]  # a token, and the seconds that it lasts
Form = dict[str, str | bytes | tuple[str, ...]]


class Grant(msgspec.Struct):
    access_token: str | None = None
    refresh_token: str | None = None
    expires_in: Any = None  # an odd one must not cost the refresh token beside it
    error: Any = None

    def __repr__(self) -> str:
        return "Grant(...)"


class AccessToken(Source):
    def __init__(self, key: str, oauth: OAuth, gateway: Gateway) -> None:
        super().__init__(f"{key}: the token endpoint's answer")
        self.key, self.oauth, self.dialer = key, oauth, gateway.dialer
        self.supervisor = gateway.supervisor
        client, refresh = oauth.client_secret, oauth.refresh_token
        self.client_secret = source_of(f"{key}.oauth.client_secret", client, gateway) if client else None
        self.refresh_token = source_of(f"{key}.oauth.refresh_token", refresh, gateway) if refresh else None
        self.rotated: tuple[bytes, ...] = ()  # refresh tokens that the endpoint issued, newest first
        self.login: TokenStore | None = None
        self.unsaved: dict[str, str] = {}  # a refresh token that could not be stored, by its login's folder
        self.in_body = False  # where this endpoint takes the client's secret
        self.pending: asyncio.Task[Lease] | None = None
        self.rotating = False  # the next refresh token may be on its way, and is not stored yet

    def close(self) -> None:
        """A renewal that has yet to begin never does. The broker waits for one that is `rotating`."""
        if self.pending and not self.rotating:
            self.pending.cancel()

    def known(self) -> tuple[bytes, ...]:
        inputs = [value for s in (self.client_secret, self.refresh_token) if s for value in s.known()]
        return (*self.recent, *self.rotated, *inputs)

    def expire(self) -> None:
        super().expire()
        if self.login:
            self.login.forget(self.value)

    async def read(self) -> Lease:
        client_secret = await self.client_secret.get() if self.client_secret else None
        refresh_token = await self.refresh_token.get() if self.refresh_token else None
        # The exchange outlives a request that is cancelled, or a rotated refresh token would be lost.
        if self.pending is None or self.pending.done():
            self.pending = asyncio.create_task(self.obtain(client_secret, refresh_token))
            self.pending.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self.pending)

    async def obtain(self, client_secret: bytes | None, refresh_token: bytes | None) -> Lease:
        if not refresh_token:
            status, grant = await self.exchange({"grant_type": "client_credentials"}, client_secret)
            return self.access_token_in(status, grant)
        oauth = self.oauth
        login = self.login = TokenStore(
            self.supervisor,
            (oauth.token_url, oauth.client_id, refresh_token),
            (oauth.scope, oauth.resource, oauth.audience, client_secret),
        )
        try:
            async with login.locked():
                self.rotating = True
                return await self.refresh(login, client_secret, refresh_token)
        except OSError as error:
            remedy = "make room in the state folder; if a login in its oauth folder is damaged, remove that"
            message = f"{self.key}: cannot keep the login in the state folder: {cause(error)}"
            raise SetupError(message, remedy) from None
        finally:
            self.rotating = False

    async def refresh(self, login: TokenStore, client_secret: bytes | None, first: bytes) -> Lease:
        """`first` is the configured refresh token."""
        if login.folder in self.unsaved:
            await login.write("refresh", self.unsaved[login.folder])
            del self.unsaved[login.folder]
        newest = login.refresh_token() or first
        self.rotated = remember(self.rotated, newest)
        if (shared := login.access_token()) and shared[0] != self.value:
            return shared
        login.reserve()
        began = time.time()
        for token in dict.fromkeys((newest, first)):  # the first may outlive those that descend from it
            form: Form = {"grant_type": "refresh_token", "refresh_token": token}
            status, grant = await self.exchange(form, client_secret)
            if grant.error != "invalid_grant":
                break
        issued = grant.refresh_token or token.decode(errors="replace")
        if status != 200 or issued == newest.decode(errors="replace"):
            return self.access_token_in(status, grant)
        self.rotated = remember(self.rotated, issued.encode())
        self.unsaved[login.folder] = issued
        await login.write("refresh", issued)
        del self.unsaved[login.folder]
        access, lasts = self.access_token_in(status, grant)
        expires = began + (lasts if lasts < float("inf") else UNSTATED_SECONDS)
        await login.write(login.access_name, self.checked(access).decode(), expires)
        return access, lasts

    async def exchange(self, form: Form, client_secret: bytes | None) -> tuple[int, Grant]:
        wanted = {"scope": self.oauth.scope, "audience": self.oauth.audience}
        form = form | {name: value for name, value in wanted.items() if value}
        form["resource"] = self.oauth.resource
        status, grant = await self.post_form(form, client_secret, self.in_body)
        if client_secret and not self.value and status in (400, 401) and grant.error != "invalid_grant":
            # The standard requires Basic, but some endpoints read only the form.
            status, grant = await self.post_form(form, client_secret, in_body=True)
            self.in_body = status == 200
        return status, grant

    def access_token_in(self, status: int, grant: Grant) -> Lease:
        if status != 200 or not grant.access_token:
            for source in (self.client_secret, self.refresh_token):
                if source:
                    source.expire()
            word = f", {grant.error}" if grant.error in ERRORS else ""
            remedy = "check token_url, client_id, scope and the secrets; a refresh token may have run out"
            raise self.error(f"has no access token (status {status}{word})", remedy)
        try:
            lasts = float(grant.expires_in)  # "3600" is common
        except (TypeError, ValueError, OverflowError):
            lasts = 0
        return grant.access_token.encode(), lasts if lasts > 0 else float("inf")

    async def post_form(self, form: Form, client_secret: bytes | None, in_body: bool) -> tuple[int, Grant]:
        headers = {}
        if client_secret and not in_body:
            pair = f"{quote_plus(self.oauth.client_id)}:{quote_plus(client_secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form = form | {"client_id": self.oauth.client_id}
            if client_secret:
                form["client_secret"] = client_secret
        remedy = "check token_url and the network; for a private CA, set network.ca_file"
        try:
            async with asyncio.timeout(EXCHANGE_SECONDS):
                status, body = await self.post(headers, urlencode(form, doseq=True))
        except DialError as error:
            raise self.error(f"did not come: {error}", error.remedy) from None
        except DeniedError as error:  # its remedy names the address, which the workload may not know
            remedy = "if that is right, add the host to network.private or network.resolve"
            raise self.error(f"did not come: {error}", remedy) from None
        except ssl.SSLCertVerificationError as error:
            raise self.error(f"did not come: bad certificate ({error.verify_message})", remedy) from None
        except OSError as error:
            raise self.error(f"did not come: {type(error).__name__}", remedy) from None
        except http_client.BadReply as error:
            raise self.error(str(error), "check token_url") from None
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            return status, msgspec.json.decode(body, type=Grant)
        return status, Grant()

    async def post(self, headers: dict[str, str], form: str) -> tuple[int, bytes]:
        """One exchange on its own connection. A redirect is only an answer without a token."""
        url = urlsplit(self.oauth.token_url)
        host, tls = canonical_host(url.hostname or ""), url.scheme == "https"
        authority = join_host_port(host, url.port or 0).removesuffix(":0")
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="/?&=%:@+,;$!*'()")
        headers = {"Host": authority, **headers, **HEADERS}
        deadline = time.monotonic() + EXCHANGE_SECONDS
        with await self.dialer.dial(host, url.port or (443 if tls else 80)) as plain:
            if tls:
                wrap = self.dialer.tls_context(("http/1.1",)).wrap_socket
                sock: socket.socket = wrap(plain, server_hostname=host, do_handshake_on_connect=False)
            else:
                sock = plain.dup()

        def exchange() -> http_client.Reply:
            with sock:
                return http_client.post(sock, target, headers, form.encode(), deadline, MAX_ANSWER)

        reply = await asyncio.to_thread(exchange)
        return reply.status, reply.body
