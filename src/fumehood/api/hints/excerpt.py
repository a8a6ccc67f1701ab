"""The part of a command's output that hints are drawn from."""

import os
from contextlib import suppress

MAX_END = 16 << 10  # bytes that are read of each end of each stream


class Excerpt:
    """The start and the end of a command's output, where errors usually are."""

    def __init__(self) -> None:
        self._heads, self._tails = {1: b"", 2: b""}, {1: b"", 2: b""}

    def add(self, stream: int, data: bytes) -> None:
        if room := MAX_END - len(self._heads[stream]):
            self._heads[stream] += data[:room]
        # One byte more than is read, which shows that there is a gap.
        tail = self._tails[stream] + data[max(room, len(data) - MAX_END - 1) :]
        self._tails[stream] = tail[-MAX_END - 1 :]

    def add_file(self, stream: int, fd: int, start: int) -> None:
        """Output that went straight to a file, which had `start` bytes before."""
        with suppress(OSError), open(f"/proc/self/fd/{fd}", "rb") as file:
            self.add(stream, os.pread(file.fileno(), MAX_END, start))
            rest = max(os.fstat(fd).st_size - MAX_END - 1, start + MAX_END)
            self.add(stream, os.pread(file.fileno(), MAX_END + 1, rest))

    def of(self, stream: int) -> bytes:
        """Whole lines, as part of a path may be another path."""
        head, tail = self._heads[stream], self._tails[stream]
        if len(tail) <= MAX_END:
            return head + tail
        return head[: head.rfind(b"\n") + 1] + tail.partition(b"\n")[2]
