"""An access token from an OAuth 2 token endpoint (RFC 6749), by refresh token or client credentials."""

import asyncio
import base64
import contextlib
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, quote_plus, urlencode, urlsplit

import httptools
import msgspec

from fumehood.errors import DeniedError
from fumehood.gateway.dial import Dialer, DialError
from fumehood.gateway.sources import Source, remember, source_of
from fumehood.policy.hosts import canonical_host, join_host_port
from fumehood.policy.services import OAuth

MAX_ANSWER = 128 * 1024  # head and body: room for three large tokens
EXCHANGE_SECONDS = 30
# An error's text may echo what was sent, so only these words are ever repeated.
ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope"),
    *("unauthorized_client", "unsupported_grant_type"),
)


class Grant(msgspec.Struct):
    access_token: str = ""
    refresh_token: str | None = None
    expires_in: float | None = None
    error: Any = None

    def __repr__(self) -> str:
        return "Grant(...)"


class Answer:
    """Collects one HTTP response."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type, unused-ignore]
        self.body = b""
        self.complete = False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = self.parser.get_status_code() >= 200


class AccessToken(Source):
    def __init__(self, key: str, oauth: OAuth, environ: Mapping[str, str], dialer: Dialer) -> None:
        super().__init__(f"{key}: the token endpoint's answer")
        self.key, self.oauth, self.dialer = key, oauth, dialer
        self.client_secret, self.refresh_token = (
            source_of(f"{key}.oauth.{name}", secret, environ) if secret else None
            for name, secret in (
                ("client_secret", oauth.client_secret),
                ("refresh_token", oauth.refresh_token),
            )
        )
        self.rotated: tuple[bytes, ...] = ()  # refresh tokens that the endpoint issued, newest first
        self.rotated_from = b""
        self.in_body = False  # where this endpoint takes the client's secret
        self.pending: asyncio.Task[tuple[bytes, float]] | None = None

    def known(self) -> tuple[bytes, ...]:
        inputs = [value for s in (self.client_secret, self.refresh_token) if s for value in s.known()]
        return (*self.recent, *self.rotated, *inputs)

    async def read(self) -> tuple[bytes, float]:
        client_secret = await self.client_secret.get() if self.client_secret else None
        refresh_token = await self.refresh_token.get() if self.refresh_token else None
        # The exchange outlives a request that is cancelled, or a rotated refresh token would be lost.
        if self.pending is None or self.pending.done():
            self.pending = asyncio.create_task(self.obtain(client_secret, refresh_token))
            self.pending.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self.pending)

    async def obtain(self, client_secret: bytes | None, refresh_token: bytes | None) -> tuple[bytes, float]:
        form: dict[str, str | bytes] = {"grant_type": "client_credentials"}
        if refresh_token:
            newest = self.rotated[0] if refresh_token == self.rotated_from else refresh_token
            form = {"grant_type": "refresh_token", "refresh_token": newest}
        if self.oauth.scope:
            form["scope"] = self.oauth.scope
        status, grant = await self.ask(form, client_secret, self.in_body)
        if client_secret and not self.value and status in (400, 401) and grant.error != "invalid_grant":
            # The standard requires Basic, but some endpoints read only the form.
            status, grant = await self.ask(form, client_secret, in_body=True)
            self.in_body = status == 200
        if status != 200 or not grant.access_token:
            for source in (self.client_secret, self.refresh_token):
                if source:
                    source.expire()
            word = f", {grant.error}" if grant.error in ERRORS else ""
            remedy = "check token_url, client_id, scope and the secrets; a refresh token may have run out"
            raise self.error(f"has no access token (status {status}{word})", remedy)
        if refresh_token and grant.refresh_token:
            self.rotated = remember(self.rotated, grant.refresh_token.encode())
            self.rotated_from = refresh_token
        lasts = grant.expires_in or 0
        return grant.access_token.encode(), lasts if lasts > 0 else float("inf")

    async def ask(
        self, form: dict[str, str | bytes], client_secret: bytes | None, in_body: bool
    ) -> tuple[int, Grant]:
        header = ""
        if client_secret and not in_body:
            pair = f"{quote_plus(self.oauth.client_id)}:{quote_plus(client_secret)}"
            header = f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}\r\n"
        else:
            form = form | {"client_id": self.oauth.client_id}
            if client_secret:
                form["client_secret"] = client_secret
        remedy = "check token_url and the network; for a private CA, set network.ca_file"
        try:
            async with asyncio.timeout(EXCHANGE_SECONDS):
                status, body = await self.post(header, urlencode(form))
        except DialError as error:
            raise self.error(f"did not come: {error}", error.remedy) from None
        except DeniedError as error:  # its remedy names the address, which the workload may not know
            remedy = "if that is right, add the host to network.private or network.resolve"
            raise self.error(f"did not come: {error}", remedy) from None
        except ssl.SSLCertVerificationError as error:
            raise self.error(f"did not come: bad certificate ({error.verify_message})", remedy) from None
        except OSError as error:
            raise self.error(f"did not come: {type(error).__name__}", remedy) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise self.error("is not HTTP", "check token_url") from None
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            return status, msgspec.json.decode(body, type=Grant, strict=False)  # "3600" is common
        return status, Grant()

    async def post(self, header: str, form: str) -> tuple[int, bytes]:
        """One exchange on its own connection. A redirect is only an answer without a token."""
        url = urlsplit(self.oauth.token_url)
        host, tls = canonical_host(url.hostname or ""), url.scheme == "https"
        authority = join_host_port(host, url.port or 0).removesuffix(":0")
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="/?&=%:@+,;$!*'()")
        context = self.dialer.tls_context(("http/1.1",)) if tls else None
        sock = await self.dialer.dial(host, url.port or (443 if tls else 80))
        try:
            reader, writer = await asyncio.open_connection(
                sock=sock, ssl=context, server_hostname=host if tls else None
            )
        except BaseException:
            sock.close()
            raise
        try:
            writer.write(
                f"POST {target} HTTP/1.1\r\nHost: {authority}\r\n{header}User-Agent: fumehood\r\n"
                "Accept: application/json\r\nContent-Type: application/x-www-form-urlencoded\r\n"
                f"Content-Length: {len(form)}\r\nConnection: close\r\n\r\n{form}".encode()
            )
            answer, size = Answer(), 0
            while not answer.complete and (data := await reader.read(MAX_ANSWER)):
                if (size := size + len(data)) > MAX_ANSWER:
                    raise self.error(f"is longer than {MAX_ANSWER // 1024} KiB", "check token_url")
                answer.parser.feed_data(data)
            return answer.parser.get_status_code(), answer.body
        finally:
            writer.transport.abort()
