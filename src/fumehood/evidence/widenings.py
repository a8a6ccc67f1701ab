"""What a sandbox could reach, by its whole log and not only by the first event.

The log may be forged, so no field's type is trusted.
"""

from typing import Any, BinaryIO

from fumehood.evidence.audit import SEAL
from fumehood.evidence.reader import lines_backwards, parse
from fumehood.model import Event

UPDATE = "rules.update"
UNLISTED = "network.unlisted"
MAX_LISTED = 10_000  # of the hosts that a person approved, and of the changes
IN_FORCE = ("allow", "publish", "unlisted")


class NetworkHistory:
    def __init__(self) -> None:
        self.mode: object = None
        self.allow: dict[str, None] = {}  # all that was in force at any time, in order
        self.publish: dict[int, None] = {}
        self.approved: dict[str, None] = {}
        self.changes: list[dict[str, Any]] = []
        self.has_asked = self.is_cut_short = False

    def add(self, event: Event) -> None:
        kind = event["type"]
        if kind == "sandbox.start":
            self.mode = event.get("network")
            self._note(event)
        elif kind == UPDATE and "allow" in event:  # earlier releases logged only the policy's hash
            self._note(event)
            if self._has_room(self.changes):
                self.changes.append(
                    {name: event.get(name) for name in ("time", "by", "added", "policy_hash")}
                )
        elif kind == "decision" and (event.get("effect"), event.get("rule")) == ("allow", UNLISTED):
            place = str(event.get("resource"))
            if place not in self.approved and self._has_room(self.approved):
                self.approved[place] = None

    def facts(self) -> dict[str, Any]:
        """The keys after the first three are there only if they say something."""
        more = {
            "unlisted": "ask" * self.has_asked,
            "approved": list(self.approved),
            "changes": self.changes,
            "truncated": self.is_cut_short,
        }
        reach = {"mode": self.mode, "allow": list(self.allow), "publish": list(self.publish)}
        return reach | {name: value for name, value in more.items() if value}

    def _note(self, event: Event) -> None:
        self.allow |= dict.fromkeys(_items(event.get("allow"), str))
        self.publish |= dict.fromkeys(_items(event.get("publish"), int))
        self.has_asked |= event.get("unlisted") == "ask"

    def _has_room(self, listed: list[Any] | dict[str, None]) -> bool:
        self.is_cut_short |= len(listed) >= MAX_LISTED
        return len(listed) < MAX_LISTED


def _items(value: object, kind: type) -> list[Any]:
    return [item for item in value if type(item) is kind] if isinstance(value, list) else []


def last_in_force(file: BinaryIO, first: Event) -> dict[str, Any]:
    """The fields of the first event that later ones replaced. A seal can spare the search."""
    for number, line in enumerate(lines_backwards(file) if first.get("network") == "proxy" else ()):
        if (number and f'"type":"{UPDATE}"'.encode() not in line) or not (event := parse(line)):
            continue
        if event["type"] == SEAL and event.get("policy_hash") == first.get("policy_hash"):
            break
        if event["type"] == UPDATE:
            now = {name: event[name] for name in (*IN_FORCE, "policy_hash") if name in event}
            return now | {"rules_changed": event["time"]}
    return {}
