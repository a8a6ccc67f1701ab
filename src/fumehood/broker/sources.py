"""Where a secret comes from: a variable, a file or a command. Nothing here knows what it is used for."""

import asyncio
import os
import time
from collections.abc import Mapping

from fumehood.broker.failures import NoSecret
from fumehood.broker.gateway import Gateway
from fumehood.broker.supervisor import SupervisorClient
from fumehood.errors import SetupError
from fumehood.ipc.gateway import control
from fumehood.policy.services import MAX_SECRET, Secret

PAUSE_SECONDS = 1.0  # between re-reads, because the workload can provoke them
REREAD_SECONDS = 2.0  # how soon a login that another program has renewed in its file is noticed
REMEMBERED = 8


class Source:
    """A value that can be read again. One read runs at a time, and all who wait share its outcome."""

    def __init__(self, what: str) -> None:
        self.what = what  # names it in errors, which the workload may see: so no host paths
        self.value = b""
        self.recent: tuple[bytes, ...] = ()
        self.renew_at = self.expires_at = self.not_before = 0.0
        self.failure: SetupError | None = None
        self.lock = asyncio.Lock()

    async def read(self) -> tuple[bytes, float]:
        """The value, and the seconds that it lasts."""
        raise NotImplementedError

    def known(self) -> tuple[bytes, ...]:
        """Every secret that this has lately handled."""
        return self.recent

    def close(self) -> None:
        """The sandbox is ending."""

    def expire(self) -> None:
        self.renew_at = min(self.renew_at, now())

    def rejected(self) -> None:
        """The service has answered 401."""
        self.expire()

    async def get(self) -> bytes:
        if now() >= self.renew_at:
            async with self.lock:
                if now() >= max(self.renew_at, self.not_before):
                    await self.renew()
            if self.failure and now() >= self.expires_at:
                raise SetupError(self.failure.message, self.failure.remedy)
        return self.value

    async def renew(self) -> None:
        started, first = now(), not self.value
        try:
            value, seconds = await self.read()
            self.value, self.failure = self.checked(value), None
        except SetupError as error:
            self.failure = error
        else:
            self.recent = remember(self.recent, self.value)
            self.expires_at = started + seconds
            self.renew_at = self.expires_at - min(60, seconds / 2)
        if self.failure or not first:
            self.not_before = now() + PAUSE_SECONDS
            if not self.failure:
                self.not_before = min(self.not_before, self.renew_at)

    def checked(self, raw: bytes) -> bytes:
        value = raw.removeprefix(b"\xef\xbb\xbf").strip()
        if len(raw) > MAX_SECRET:
            raise self.error(f"is longer than {MAX_SECRET // 1024} KiB", "give it the secret alone")
        if not value:
            raise self.error("is empty", "give it the secret")
        if any(byte < 0x20 or byte == 0x7F for byte in value):
            raise self.error(
                "has several lines or a control character", "give it the secret alone, as one line of UTF-8"
            )
        return value

    def error(self, problem: str, remedy: str) -> SetupError:
        return SetupError(f"{self.what} {problem}", remedy)


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # tokens age while a laptop sleeps


def remember(recent: tuple[bytes, ...], value: bytes) -> tuple[bytes, ...]:
    return (value, *(old for old in recent if old != value))[:REMEMBERED]


class Variable(Source):
    def __init__(self, key: str, name: str, environ: Mapping[str, str]) -> None:
        super().__init__(f"{key}: the variable {name}")
        self.name, self.text = name, environ.get(name)

    async def read(self) -> tuple[bytes, float]:
        if self.text is None:
            raise self.error("is not set", f"export {self.name} where Fumehood is started")
        return os.fsencode(self.text), float("inf")


class Fetched(Source):
    """From a file or a command, which the supervisor opens or runs."""

    def __init__(self, key: str, what: str, supervisor: SupervisorClient) -> None:
        super().__init__(f"{key}: {what}")
        self.key, self.supervisor = key, supervisor

    async def read(self) -> tuple[bytes, float]:
        try:
            fd = (await self.supervisor.ask(control.ReadSecret(self.key)))[1][0]
            os.set_blocking(fd, False)  # the command may have left an agent that holds its output open
            with open(fd, "rb") as file:
                return file.read(MAX_SECRET + 1) or b"", float("inf")
        except SetupError as error:
            raise self.error(error.message, error.remedy) from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}", "check its source") from None


class KeptLogin(Fetched):
    """A token that another program keeps and renews. This only ever reads it."""

    def __init__(self, key: str, what: str, secret: Secret, supervisor: SupervisorClient) -> None:
        super().__init__(key, what, supervisor)
        self.secret = secret

    async def read(self) -> tuple[bytes, float]:
        value, seconds = await super().read()
        if self.secret.field:
            is_cut = len(value) > MAX_SECRET
            expiry, _, token = value.partition(b"\n")
            value, seconds = value if is_cut else token, float(expiry) - time.time()
        if seconds <= 0:
            raise self.error("has a login that has expired", "renew it with the program that keeps it")
        return value, seconds

    async def renew(self) -> None:
        await super().renew()
        if self.secret.file:  # its keeper's renewal may revoke the old token long before that expires
            self.renew_at = min(self.renew_at, now() + REREAD_SECONDS)

    def rejected(self) -> None:
        """With `renew`, the workload does not see the 401, at which it would refresh or drop its stand-in.

        Clients retry a 502, and each try reads the token again.
        """
        self.expire()
        if self.secret.renew:
            raise NoSecret(f"{self.what} has a login that the service refused", self.secret.renew)

    def error(self, problem: str, remedy: str) -> SetupError:
        return super().error(problem, self.secret.renew or remedy)


def source_of(key: str, secret: Secret, gateway: Gateway) -> Source:
    """`key` is the secret's place in the policy."""
    if secret.env:
        return Variable(key, secret.env, gateway.environ)
    what = "the file" if secret.file else f"the command {os.path.basename(secret.command[0])}"
    if secret.field or secret.renew:
        return KeptLogin(key, what, secret, gateway.supervisor)
    return Fetched(key, what, gateway.supervisor)
