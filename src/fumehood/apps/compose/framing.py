"""Cuts a sender's bytes into messages, which are lines. No I/O."""

from typing import NamedTuple


class DroppedMessage(NamedTuple):
    reason: str  # too_large, or unfinished
    size: int


class Lines:
    """Holds at most `limit` bytes, and one `feed`, if `pop` is called until None between feeds."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = bytearray()
        self._searched = 0
        self._skipped = 0  # of a line that is already too long

    def feed(self, data: bytes) -> None:
        self.held += data

    def pop(self) -> bytes | DroppedMessage | None:
        """The next whole message, without its newline."""
        end = self.held.find(b"\n", self._searched)
        if end >= 0:
            return self._take(end)
        if self._skipped or len(self.held) > self.limit:
            self._skipped += len(self.held)
            self.held.clear()
        self._searched = len(self.held)
        return None

    def cut(self, cleanly: bool) -> bytes | DroppedMessage | None:
        """The sender has ended, and `pop` gave None. A last line with no newline counts after a clean end."""
        if not (self.held or self._skipped):
            return None
        last = self._take(len(self.held))
        return (
            last if cleanly or isinstance(last, DroppedMessage) else DroppedMessage("unfinished", len(last))
        )

    def _take(self, end: int) -> bytes | DroppedMessage:
        size = self._skipped + end
        message = bytes(self.held[:end]) if size <= self.limit else DroppedMessage("too_large", size)
        del self.held[: end + 1]
        self._searched = self._skipped = 0
        return message
