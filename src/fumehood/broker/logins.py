"""Keeps the refresh tokens that an OAuth server rotates, for every run that shares the state folder."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator

import msgspec

from fumehood.broker.supervisor import SupervisorClient
from fumehood.ipc.gateway import control

SCHEMA = 1
LOCK_SECONDS = 130  # another run may need four exchanges
POLL_SECONDS = 0.02
MIN_LIFE = 60  # of an access token that is worth sharing


class StoredToken(msgspec.Struct):
    schema: int
    token: str = ""
    expires: float | None = None  # in Unix time

    def __repr__(self) -> str:
        return "StoredToken(...)"


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class TokenStore:
    """The tokens that descend from one configured refresh token. Failures are OSError, with no host path.

    The access token is shared as well, since some servers revoke it when they rotate the refresh token.
    """

    def __init__(
        self, supervisor: SupervisorClient, identity: tuple[object, ...], purpose: tuple[object, ...]
    ) -> None:
        self.supervisor = supervisor
        self.folder = digest(*identity)
        self.access_name = f"access-{digest(*purpose)}"

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """A server that sees a refresh token twice may revoke the whole login."""
        deadline = time.monotonic() + LOCK_SECONDS
        while not self.supervisor.call(control.LockLogin(self.folder, wanted=True), bool):
            if time.monotonic() > deadline:
                raise OSError(0, "another run has been renewing it for minutes")
            await asyncio.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            self.supervisor.call(control.LockLogin(self.folder, wanted=False), bool)

    def read(self, name: str) -> StoredToken | None:
        if (data := self.supervisor.call(control.ReadToken(self.folder, name), bytes | None)) is None:
            return None
        try:
            stored = msgspec.json.decode(data, type=StoredToken)
        except (ValueError, msgspec.DecodeError):
            raise OSError(0, f"oauth/{self.folder} is damaged") from None
        if stored.schema != SCHEMA:
            raise OSError(0, "it was stored by a newer Fumehood")
        return stored

    def refresh_token(self) -> bytes | None:
        stored = self.read("refresh")
        return stored.token.encode() if stored else None

    def access_token(self) -> tuple[bytes, float] | None:
        """With the seconds that it has left."""
        stored = self.read(self.access_name)
        left = (stored.expires or 0) - time.time() if stored else 0
        return (stored.token.encode(), left) if stored and left > MIN_LIFE else None

    def forget(self, access_token: bytes) -> None:
        with contextlib.suppress(OSError):
            if (stored := self.read(self.access_name)) and stored.token.encode() == access_token:
                self.supervisor.call(control.StoreToken(self.folder, self.access_name, None))

    def reserve(self) -> None:
        """So that a full disk shows before the exchange, while the stored token is still good."""
        self.supervisor.call(control.ReserveToken(self.folder))

    async def write(self, name: str, token: str, expires: float | None = None) -> None:
        data = msgspec.json.encode(StoredToken(SCHEMA, token, expires))
        await self.supervisor.ask(control.StoreToken(self.folder, name, data))
