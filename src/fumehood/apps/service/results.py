"""Finished commands, with their output: one file each in the state folder, to outlast the server.

A file's name is `SANDBOX.COMMAND.TENANT`. By the first, `fumehood prune` removes it with the sandbox's log.
By the last, servers that share the folder neither read nor prune each other's.
"""

import hashlib
import os
import threading
import time
from contextlib import suppress

import msgspec

from fumehood.apps.service.refusal import Refusal
from fumehood.evidence.state import create, remove
from fumehood.model import Result

SCHEMA = 1
MAX_BYTES = 1 << 30
MAX_COUNT = 10_000


class StoredResult(msgspec.Struct):
    schema: int
    result: msgspec.Raw


class Results:
    def __init__(self, state: str, keep: float, tenant: str = "") -> None:
        self._folder = f"{state}/results"
        self._suffix = "." + hashlib.sha256(os.fsencode(tenant)).hexdigest()[:32]
        self._keep = keep
        self._lock = threading.Lock()
        self._bytes = self._count = 0

    def save(self, result: Result) -> None:
        data = msgspec.msgpack.encode(StoredResult(SCHEMA, msgspec.Raw(msgspec.msgpack.encode(result))))
        path = f"{self._folder}/{result.sandbox_id}.{result.id}{self._suffix}"
        try:
            with open(create(f"{path}.draft", os.O_TRUNC), "wb") as file:
                file.write(data)
            os.rename(f"{path}.draft", path)
        except OSError:
            remove(f"{path}.draft")
            raise
        with self._lock:
            self._bytes += len(data)
            self._count += 1
        if self._bytes > MAX_BYTES or self._count > MAX_COUNT:
            self.prune()

    def load(self, id: str) -> Result:
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self._folder):
                if name.partition(".")[2] == id + self._suffix:
                    with open(f"{self._folder}/{name}", "rb") as file:
                        if time.time() - os.fstat(file.fileno()).st_mtime < self._keep:
                            return parse(file.read(), id)
        raise Refusal(404, "no such command", "give the whole ID; an old result may have been pruned")

    def prune(self) -> None:
        """Keeps the newest, and frees a tenth more than it must, so that not every save has to prune."""
        with self._lock:
            found = []
            with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
                for entry in (entry for entry in entries if self._suffix in entry.name):
                    with suppress(FileNotFoundError):  # others prune too
                        found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
            self._bytes = self._count = 0
            full = False
            for written, size, path in sorted(found, reverse=True):
                full |= self._bytes + size > 0.9 * MAX_BYTES or self._count >= 0.9 * MAX_COUNT
                if (full and self._count) or time.time() - written >= self._keep:
                    remove(path)
                else:
                    self._bytes += size
                    self._count += 1


def parse(data: bytes, id: str) -> Result:
    try:
        stored = msgspec.msgpack.decode(data, type=StoredResult)
        if stored.schema > SCHEMA:
            raise Refusal(
                422, f"the result of {id} was stored by a newer Fumehood", "serve with that version"
            )
        return msgspec.msgpack.decode(stored.result, type=Result)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise Refusal(
            422, f"the result of {id} is damaged", f"`fumehood show {id}` has how it ended"
        ) from None
