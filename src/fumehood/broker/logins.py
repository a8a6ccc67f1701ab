"""Keeps the refresh tokens that an OAuth server rotates, for every run that shares the state folder."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import AsyncIterator

import msgspec

from fumehood.evidence.state import create, remove

SCHEMA = 1
ROOM = 32 * 1024  # for a token of the largest size, set aside before the old one is spent
LOCK_SECONDS = 130  # another run may need four exchanges
POLL_SECONDS = 0.02
MIN_LIFE = 60  # of an access token that is worth sharing


class Stored(msgspec.Struct):
    schema: int
    token: str = ""
    expires: float | None = None  # in Unix time

    def __repr__(self) -> str:
        return "Stored(...)"


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class Login:
    """The tokens that descend from one configured refresh token. Failures are OSError, with no host path.

    The access token is shared as well, since some servers revoke it when they rotate the refresh token.
    """

    def __init__(self, state: str, identity: tuple[object, ...], purpose: tuple[object, ...]) -> None:
        self.folder = f"{state}/oauth/{digest(*identity)}"
        self.access_name = f"access-{digest(*purpose)}"

    @contextlib.asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """A server that sees a refresh token twice may revoke the whole login."""
        os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
        fd, deadline = create(f"{self.folder}/lock"), time.monotonic() + LOCK_SECONDS
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise OSError(0, "another run has been renewing it for minutes")
                await asyncio.sleep(POLL_SECONDS)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # or a child that was forked meanwhile would keep it
            os.close(fd)

    def read(self, name: str) -> Stored | None:
        try:
            with open(f"{self.folder}/{name}.json", "rb") as file:
                stored = msgspec.json.decode(file.read(), type=Stored)
        except FileNotFoundError:
            return None
        except (ValueError, msgspec.DecodeError):
            raise OSError(0, f"oauth/{os.path.basename(self.folder)} is damaged") from None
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
                remove(f"{self.folder}/{self.access_name}.json")

    def reserve(self) -> None:
        """So that a full disk shows before the exchange, while the stored token is still good."""
        with open(create(f"{self.folder}/next"), "wb") as file:
            file.write(bytes(ROOM))

    def write(self, name: str, token: str, expires: float | None = None) -> None:
        with open(create(f"{self.folder}/next"), "wb") as file:
            file.write(msgspec.json.encode(Stored(SCHEMA, token, expires)))
            file.truncate()
            os.fsync(file.fileno())
        os.replace(f"{self.folder}/next", f"{self.folder}/{name}.json")
        logins = os.path.dirname(self.folder)
        for folder in (self.folder, logins, os.path.dirname(logins)):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
