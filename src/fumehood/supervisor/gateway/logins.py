"""The files of OAuth logins, for a broker. Their content is opaque here. Failures are OSError.

A login's folder is named by a hash of the configured refresh token, so a broker can name only its own.
"""

import contextlib
import fcntl
import os

from fumehood.evidence.state import create, remove
from fumehood.policy import Policy

ROOM = 32 * 1024  # for a token of the largest size, set aside before the old one is spent
MAX_NAMES = 1024  # of logins and tokens that one sandbox makes; they change only when its secrets do


class Logins:
    def __init__(self, state: str, policy: Policy) -> None:
        secrets = (service.secret for service in policy.services.values())
        self.most_locks = sum(bool(one and one.oauth and one.oauth.refresh_token) for one in secrets)
        self.folder = f"{state}/oauth"
        self.locks: dict[str, int] = {}
        self.known: set[str] = set()

    def admit(self, name: str) -> None:
        if not self.most_locks:
            raise OSError(0, "this sandbox has no refresh token")
        if name not in self.known and len(self.known) >= MAX_NAMES:
            raise OSError(0, "this sandbox has had too many logins")
        self.known.add(name)

    def lock(self, login: str) -> bool:
        self.admit(login)
        if login in self.locks or len(self.locks) >= self.most_locks:
            return False
        os.makedirs(self.folder, 0o700, exist_ok=True)
        fd = create(f"{self.folder}/{login}/lock")
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self.locks[login] = fd
        return True

    def unlock(self, login: str) -> bool:
        fd = self.locks.pop(login)
        fcntl.flock(fd, fcntl.LOCK_UN)  # or a child that was forked meanwhile would keep it
        os.close(fd)
        return False

    def read(self, login: str, name: str) -> bytes | None:
        self.admit(login)
        with contextlib.suppress(FileNotFoundError), open(f"{self.folder}/{login}/{name}.json", "rb") as file:
            return file.read(4 * ROOM)
        return None

    def reserve(self, login: str) -> None:
        """So that a full disk shows before the exchange, while the stored token is still good."""
        with open(create(f"{self.held(login)}/next"), "wb") as file:
            file.write(bytes(ROOM))

    def store(self, login: str, name: str, data: bytes | None) -> None:
        self.admit(f"{login}/{name}")
        if data is None:
            remove(f"{self.folder}/{login}/{name}.json")
            return
        folder = self.held(login)
        with open(create(f"{folder}/next"), "wb") as file:
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())
        os.replace(f"{folder}/next", f"{folder}/{name}.json")
        for path in (folder, self.folder, os.path.dirname(self.folder)):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def held(self, login: str) -> str:
        if login not in self.locks:
            raise OSError(0, "it is not locked")
        return f"{self.folder}/{login}"

    def close(self) -> None:
        for login in list(self.locks):
            self.unlock(login)
