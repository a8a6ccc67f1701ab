"""One channel: a pipe from the sender, the log, and a pipe to the receiver.

The two never hold the same pipe, and the receiver's is never read here, so no data can go backwards.
"""

import asyncio
import collections
import fcntl
import os
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from fumehood.apps.compose.file import Channel
from fumehood.apps.compose.framing import DroppedMessage, Lines
from fumehood.errors import SetupError
from fumehood.kernel.pipes import unread

CHUNK = 65536


class ChannelRelay:
    """`record` logs an event. If it raises, the message is not delivered and `fail` is told."""

    def __init__(
        self, name: str, channel: Channel, record: Callable[..., object], fail: Callable[[Exception], object]
    ) -> None:
        self.name, self.channel, self._record, self._fail = name, channel, record, fail
        self.counts = dict.fromkeys(("delivered", "bytes", "too_large", "unfinished", "undelivered"), 0)
        self._loop = asyncio.get_running_loop()
        self._lines = Lines(channel.max_message)
        self._source, self._sending_end = os.pipe()  # lasts through the sender's restarts
        os.set_blocking(self._source, False)
        self._read = 0
        self._ends: collections.deque[tuple[int, bool]] = collections.deque()  # of runs: offset, and if clean
        self._sender_done = self._closed = False
        self._sink = self._receiving_end = -1  # new for each run of the receiver
        self._message: bytes | None = None  # logged, and not yet wholly read by the receiver
        self._written = self._number = 0

    def open_sender(self) -> int:
        os.set_blocking(self._sending_end, True)  # whatever its last run made of it
        return self._sending_end

    def sender_ended(self, cleanly: bool, for_good: bool) -> None:
        if not self._closed:
            self._ends.append((self._read + unread(self._source), cleanly))
            self._sender_done = for_good
            self._pump()

    def attach_receiver(self) -> int:
        self._receiving_end, self._sink = os.pipe()
        # A pipe of one page is writable only when empty. That tells when the receiver has taken a message,
        # and keeps its buffered reads from taking several, which a crash would lose.
        fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, 1)
        os.set_blocking(self._sink, False)
        self._pump()
        return self._receiving_end

    def detach_receiver(self) -> None:
        """A message that it had not read to the end goes to its next run, from the start."""
        if self._sink >= 0 and not unread(self._sink):
            self._count_if_delivered()
        self._written = 0
        self._close_sink()
        if self._receiving_end >= 0:
            os.close(self._receiving_end)
        self._receiving_end = -1

    def close(self) -> None:
        """Nobody will receive any more, so the sender finds a broken pipe."""
        if self._closed:
            return
        self._closed = True
        self.detach_receiver()
        self._loop.remove_reader(self._source)
        left = self._lines.held + self._receive(unread(self._source))
        self.counts["undelivered"] = (
            (self._message is not None) + left.count(b"\n") + (left[-1:] not in b"\n")
        )
        os.close(self._source)

    def release(self) -> None:
        """Once the sender will not start again either."""
        self.close()
        os.close(self._sending_end)

    def summary(self) -> dict[str, Any]:
        return {"from": self.channel.sender, "to": self.channel.receiver, **self.counts}

    def _pump(self) -> None:
        """Does one step, and waits for whichever end is next. Nothing is read while a message waits."""
        if self._sink < 0:
            return
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._sink)
        try:
            if self._message is None:
                self._take()
            if self._message is not None:
                self._loop.add_writer(self._sink, self._deliver)
            elif self._ends or b"\n" in self._lines.held[-CHUNK:]:
                self._loop.call_soon(self._pump)
            elif self._sender_done:
                self._close_sink()  # the receiver reads the end of the file
            else:
                self._loop.add_reader(self._source, self._pump)
        except (SetupError, OSError) as error:
            self._fail(error)

    def _take(self) -> None:
        found = self._lines.pop()
        if found is None:
            data = self._receive(min(CHUNK, self._ends[0][0] - self._read) if self._ends else CHUNK)
            self._lines.feed(data)
            found = self._lines.cut(self._ends.popleft()[1]) if self._ends and not data else self._lines.pop()
        about = {"channel": self.name, "from": self.channel.sender, "to": self.channel.receiver}
        if isinstance(found, DroppedMessage):
            self.counts[found.reason] += 1
            self._record("channel.drop", **about, reason=found.reason, size=found.size)
        elif found is not None:
            self._number += 1
            digest = sha256(found).hexdigest()
            self._record("channel.message", **about, number=self._number, size=len(found), sha256=digest)
            self._message, self._written = found + b"\n", 0

    def _receive(self, size: int) -> bytes:
        try:
            data = os.read(self._source, size)
        except BlockingIOError:
            return b""
        self._read += len(data)
        return data

    def _deliver(self) -> None:
        assert self._message is not None
        if self._count_if_delivered():
            return self._pump()
        try:  # noqa: SIM105
            self._written += os.write(self._sink, memoryview(self._message)[self._written :])
        except BlockingIOError:  # the receiver has written into its own pipe
            pass

    def _count_if_delivered(self) -> bool:
        """Called when the pipe is empty. Whether the receiver has now read the whole message."""
        if self._message is None or self._written < len(self._message):
            return False
        self.counts["delivered"] += 1
        self.counts["bytes"] += self._written - 1
        self._message = None
        return True

    def _close_sink(self) -> None:
        if self._sink >= 0:
            self._loop.remove_reader(self._source)
            self._loop.remove_writer(self._sink)
            os.close(self._sink)
        self._sink = -1
