"""What became of the calls that waited on this server, and of those that its last stop cut off.

Each live sandbox has a file, `served/TENANT/SANDBOX`, with its labels. A server that stops or is killed
leaves these files, so the next one knows which sandboxes were dropped.
"""

import hashlib
import os
import threading
from contextlib import suppress
from typing import BinaryIO

import msgspec
from msgspec.structs import asdict

from fumehood.apps.service.shapes import Call, Dropped
from fumehood.evidence.outcomes import Outcomes
from fumehood.evidence.reader import first_event, is_running
from fumehood.evidence.state import create, log_path, remove

MAX_RECENT = 100


class Followed(msgspec.Struct):
    log: BinaryIO  # kept open, as a log that is not kept goes when its sandbox ends
    outcomes: Outcomes
    labels: dict[str, str]

    def calls(self) -> list[Call]:
        with suppress(OSError):
            self.outcomes.read(self.log)
        over = (call for call in self.outcomes.calls.values() if call.outcome != "waiting")
        return [Call(**asdict(call), labels=self.labels) for call in over]


class Recent:
    """Its methods block, and may be called from any thread."""

    def __init__(self, state: str, tenant: str) -> None:
        self._state = state
        self._folder = f"{state}/served/{hashlib.sha256(os.fsencode(tenant)).hexdigest()[:32]}"
        self._lock = threading.Lock()
        self._live: dict[str, Followed] = {}
        self._ended: list[Call] = []
        self.dropped: list[Dropped] = []
        with suppress(OSError):
            for id in sorted(os.listdir(self._folder)):
                self._recover(id)

    def follow(self, id: str) -> None:
        labels: dict[str, str] = {}  # from the log, where they are redacted
        with suppress(OSError), open(log_path(self._state, id), "rb") as log:
            labels = (first_event(log) or {}).get("labels") or {}
        with suppress(OSError), open(create(f"{self._folder}/{id}"), "wb") as file:
            file.write(msgspec.json.encode(labels))
        with suppress(OSError), self._lock:
            self._live[id] = self._open(id, labels)

    def finish(self, id: str, dropped: bool) -> None:
        """Once the sandbox has ended."""
        with self._lock:
            if followed := self._live.pop(id, None):
                self._keep(followed)
        if not dropped:
            with suppress(OSError):
                remove(f"{self._folder}/{id}")

    def calls(self) -> list[Call]:
        """The latest first."""
        with self._lock:
            return latest(self._ended + [call for one in self._live.values() for call in one.calls()])

    def _open(self, id: str, labels: dict[str, str]) -> Followed:
        return Followed(open(log_path(self._state, id), "rb"), Outcomes(id), labels)

    def _keep(self, followed: Followed) -> None:
        with followed.log:
            followed.calls()
            followed.outcomes.end(None)
            self._ended = latest(self._ended + followed.calls())

    def _recover(self, id: str) -> None:
        path, labels = f"{self._folder}/{id}", {}
        with suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            labels = msgspec.json.decode(file.read(), type=dict[str, str])
        with suppress(OSError):
            followed = self._open(id, labels)
            if is_running(followed.log):  # another server's, with the same token and workspace
                return followed.log.close()
            self._keep(followed)
        self.dropped.append(Dropped(id, labels))
        remove(path)


def latest(calls: list[Call]) -> list[Call]:
    return sorted(calls, key=lambda call: call.time, reverse=True)[:MAX_RECENT]
