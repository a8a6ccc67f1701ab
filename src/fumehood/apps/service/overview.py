"""What the page shows of all of this user's sandboxes, read from the state folder."""

import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from fumehood.apps.service import shapes
from fumehood.apps.service.recent import Followed, latest
from fumehood.authority import pending
from fumehood.errors import FumehoodError
from fumehood.evidence.outcomes import Outcomes
from fumehood.evidence.reader import first_event, is_running, stored_ids
from fumehood.evidence.state import log_path
from fumehood.model import timestamp


class Running(msgspec.Struct):
    id: str
    started: str
    labels: dict[str, str]


class Overview:
    """Its methods block, and may be called from any thread."""

    def __init__(self, state: str, on_damaged: Callable[[FumehoodError], object]) -> None:
        self._state, self._on_damaged, self._started = state, on_damaged, timestamp()
        self._lock = threading.Lock()
        self._followed: dict[str, Followed] = {}  # the sandboxes that have been seen to ask
        self._outcomes: list[shapes.Call] = []  # of those that have ended since
        self._ended: set[str] = set()

    def approvals(self) -> shapes.Approvals:
        with self._lock:
            requests = pending.waiting(self._state, self._on_damaged)
            for id in {request.sandbox_id for request in requests} - self._followed.keys():
                with suppress(OSError, FumehoodError):
                    labels = running.labels if (running := self._running(id)) else {}
                    self._followed[id] = Followed(open(log_path(self._state, id), "rb"), Outcomes(id), labels)  # noqa: SIM115
            recent = []
            for id, followed in list(self._followed.items()):
                calls = followed.calls()
                if followed.outcomes.ended:
                    self._followed.pop(id).log.close()
                    kept = {call.id: call for call in self._outcomes + calls}
                    self._outcomes = latest(list(kept.values()))
                else:
                    recent += calls
            return shapes.Approvals(requests, latest(self._outcomes + recent), [], self._started, timestamp())

    def sandboxes(self) -> list[Running]:
        """The oldest first."""
        with self._lock:
            stored = set(stored_ids(self._state))
            self._ended &= stored
            found = filter(None, map(self._running, stored - self._ended))
            return sorted(found, key=lambda sandbox: sandbox.started)

    def _running(self, id: str) -> Running | None:
        with suppress(OSError), open(log_path(self._state, id), "rb") as log:
            if not (first := first_event(log)):  # its writer may be about to lock it
                return None
            if not is_running(log):
                self._ended.add(id)
                return None
            labels = first["labels"] if isinstance(first.get("labels"), dict) else {}
            about = {key: first[key] for key in ("name", "workspace") if first.get(key)} | labels
            return Running(id, first["time"], {key: str(value) for key, value in about.items()})
        return None
