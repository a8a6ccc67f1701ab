"""The live copy of a log that `--events` asks for. Its reader can never hold up the supervisor."""

import os
import select
import threading
import time

MAX_BACKLOG = 4 * 1024 * 1024  # over a second of a busy gateway's decisions
LINGER_S = 2.0  # how long a reader has to catch up after the last event


class Mirror:
    """Owns a descriptor. What reaches it is always a prefix of the log: it may stop, but never skips."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._backlog = bytearray()  # a thread drains it for as long as it is not empty
        self._stopped = False
        self._deadline: float | None = None
        os.set_blocking(fd, False)

    def write(self, line: bytes) -> None:
        with self._lock:
            self._stopped |= len(self._backlog) > MAX_BACKLOG
            if self._stopped:
                return
            draining = bool(self._backlog)
            self._backlog += line
            if not draining and not self._flush():
                try:
                    threading.Thread(target=self._drain, name="fumehood-events", daemon=False).start()
                except RuntimeError:
                    self._stop()

    def close(self) -> None:
        with self._lock:
            self._deadline = time.monotonic() + LINGER_S
            if not self._backlog:
                os.close(self._fd)

    def _stop(self) -> None:
        self._stopped = True
        self._backlog.clear()

    def _flush(self) -> bool:
        """Writes what the descriptor takes now. True when nothing is left."""
        try:
            while self._backlog:
                del self._backlog[: os.write(self._fd, self._backlog)]
        except BlockingIOError:
            return False
        except OSError:
            self._stop()
        return True

    def _drain(self) -> None:
        writable = select.poll()
        writable.register(self._fd, select.POLLOUT)
        while True:
            writable.poll(100)
            with self._lock:
                if self._deadline is None and not threading.main_thread().is_alive():
                    self._stop()  # the process is leaving without a seal
                if self._deadline is not None and time.monotonic() > self._deadline:
                    self._stop()
                if self._flush():
                    if self._deadline is not None:
                        os.close(self._fd)
                    return
