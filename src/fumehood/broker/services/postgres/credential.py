"""A PostgreSQL service's credential: the URL that the sandbox gets, and logins with the real one."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from urllib.parse import quote

from fumehood.broker.dial import DialError, cause
from fumehood.broker.gateway import Gateway
from fumehood.broker.secrets import needles_of
from fumehood.broker.services.postgres.login import CHECK_SERVER, LoginError, Upstream, start_tls
from fumehood.broker.services.postgres.scram import KeyCache
from fumehood.broker.services.postgres.url import Url, parse
from fumehood.broker.sources import source_of
from fumehood.broker.transport import Transport
from fumehood.errors import FumehoodError, SetupError
from fumehood.ipc.gateway import control
from fumehood.policy.services import Service, is_loopback

WRONG_HOST = (62, 64)  # OpenSSL's codes for a name and an address; Python's text for them names the host


class PostgresCredential:
    def __init__(self, name: str, service: Service, gateway: Gateway) -> None:
        assert service.secret
        self.service = service
        self.dialer, self.supervisor = gateway.dialer, gateway.supervisor
        self.source = source_of(f"services.{name}.secret", service.secret, gateway)
        self.stand_in = f"fumehood{os.urandom(16).hex()}"  # never exposed: clients inside need no password
        self.exposed: dict[str, str] = {}
        self.needles: tuple[bytes, ...] = ()
        self.user = self.database = ""  # as the sandbox knows them, even if the secret changes
        self.keys = KeyCache()
        self.contexts: dict[str, ssl.SSLContext] = {}
        self.secret = b""

    async def load(self) -> None:
        url, inside = await self.current(), self.service.endpoint
        self.user, self.database = url.user, url.database
        place = f"{quote(url.user, '')}@{inside.host}:{inside.port}/{quote(url.database, '')}"
        self.exposed = dict.fromkeys(self.service.expose, f"{url.scheme}://{place}")
        if sum(service.protocol == "postgres" for service in self.dialer.policy.services.values()) == 1:
            usual = {"PGHOST": inside.host, "PGUSER": url.user, "PGDATABASE": url.database}
            self.exposed = usual | self.exposed

    async def current(self) -> Url:
        if (secret := await self.source.get()) != self.secret:
            url = parse(secret, self.source.what)
            if url.sslmode == "disable" and self.needs_tls(url):
                problem = (
                    "has sslmode=disable, but its server is not on loopback or its other parameters need TLS"
                )
                raise self.source.error(problem, "remove sslmode, or use a tunnel on localhost")
            # Read now, before the workload could change the file.
            if url.sslrootcert.startswith("/") and url.sslrootcert not in self.contexts:
                self.contexts[url.sslrootcert] = await self.trusting(url.sslrootcert)
            self.secret, self.url = secret, url
            self.needles = needles_of([url.password.encode()])
        return self.url

    def needs_tls(self, url: Url) -> bool:
        """Loopback is judged without DNS, whose answer could be forged."""
        host = self.dialer.policy.network.resolve.get(url.host, url.host)
        asked = url.sslmode not in ("disable", "allow", "prefer") or url.channel_binding == "require"
        return asked or bool(url.sslrootcert) or not is_loopback(host)

    async def trusting(self, path: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            roots, _ = await self.supervisor.ask(control.ReadCertificates(path), bytes)
            context.load_verify_locations(cadata=roots.decode())
        except (OSError, ValueError):
            remedy = "make it the full path of a file of certificates in PEM"
            raise self.source.error("has an sslrootcert that cannot be read", remedy) from None
        return context

    async def connect(self, parameters: Mapping[str, str]) -> Upstream:
        """Logs in with these start-up parameters, as the secret's user and database. Raises LoginError."""
        try:
            url = await self.current()
            try:
                return await self.log_in(url, parameters)
            except LoginError as error:
                if not error.sqlstate.startswith("28"):
                    raise
                self.source.expire()  # the password may have been rotated
                if await self.current() == url:
                    raise
            return await self.log_in(self.url, parameters)
        except SetupError as error:
            raise LoginError(error.message, error.remedy, "secret_unavailable") from None

    async def log_in(self, url: Url, parameters: Mapping[str, str]) -> Upstream:
        default = {"application_name": url.application_name} if url.application_name else {}
        parameters = {**default, **parameters, "user": url.user, "database": url.database}
        async with self.reach(url) as upstream:
            await upstream.log_in(parameters, self.keys)
        return upstream

    async def cancel(self, upstream: Upstream) -> None:
        """Asks the server to stop what that connection is running. Nothing says whether it did."""
        with contextlib.suppress(FumehoodError):
            async with self.reach(upstream.url) as second:
                await second.cancel(upstream.key)

    @contextlib.asynccontextmanager
    async def reach(self, url: Url) -> AsyncIterator[Upstream]:
        """A connection that is safe for the password. It is closed if the block fails or takes too long."""
        try:
            with contextlib.ExitStack() as stack:
                async with asyncio.timeout(url.seconds):
                    transport = Transport(await self.dialer.dial(url.host, url.port, trusted=True))
                    stack.callback(transport.abort)
                    if self.needs_tls(url):
                        own = self.contexts.get(url.sslrootcert)
                        await start_tls(transport, own or self.dialer.tls_context(("postgresql",)), url.host)
                    yield Upstream(transport, url)
                stack.pop_all()
        except (OSError, ValueError) as error:
            raise explain(error, url) from None


def explain(error: OSError | ValueError, url: Url) -> LoginError:
    """The workload may read the message, so it leaves out the host."""
    if isinstance(error, ssl.SSLCertVerificationError):
        why = "it is for another host" if error.verify_code in WRONG_HOST else error.verify_message
        remedy = "check the host in the secret, or give its CA as network.ca_file or as the URL's sslrootcert"
        return LoginError(f"the server's certificate is not trusted: {why}", remedy, "upstream_certificate")
    if isinstance(error, DialError):
        return LoginError(str(error).replace(f" {url.host}:", " the server:"), error.remedy, error.code)
    if isinstance(error, ssl.SSLError):
        why = f"TLS failed ({error.reason})"
    else:
        why = cause(error) if isinstance(error, OSError) else str(error)
    return LoginError(f"the gateway could not log in to the server: {why}", CHECK_SERVER)
