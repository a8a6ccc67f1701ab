"""The live copy of a log that `--events` asks for. Its reader can never hold up the supervisor."""

import os
import select
import threading
import time

from fumehood.evidence.state import cause

MAX_BACKLOG = 4 * 1024 * 1024  # over a second of a busy gateway's decisions
LINGER_S = 2.0  # how long a reader has to catch up after the last event


class Mirror:
    """Owns a descriptor. What reaches it is always a prefix of the log: it may stop, but never skips."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._backlog = bytearray()  # a thread drains it for as long as it is not empty
        self.failure = ""  # why it has stopped, or is about to
        self._deadline: float | None = None
        os.set_blocking(fd, False)

    def write(self, line: bytes) -> None:
        with self._lock:
            if len(self._backlog) > MAX_BACKLOG:
                self.failure = self.failure or f"its reader fell {MAX_BACKLOG >> 20} MiB behind"
            if self.failure:
                return
            draining = bool(self._backlog)
            self._backlog += line
            if not draining and not self._flush():
                try:
                    threading.Thread(target=self._drain, name="fumehood-events", daemon=False).start()
                except RuntimeError:
                    self._stop("no thread could be started for its slow reader")

    @property
    def is_behind(self) -> bool:
        with self._lock:
            return bool(self._backlog)

    def close(self) -> None:
        with self._lock:
            if self._deadline is not None:
                return
            self._deadline = time.monotonic() + LINGER_S
            if not self._backlog:
                os.close(self._fd)

    def _stop(self, why: str) -> None:
        self.failure = self.failure or why
        self._backlog.clear()

    def _flush(self) -> bool:
        """Writes what the descriptor takes now. True when nothing is left."""
        try:
            while self._backlog:
                del self._backlog[: os.write(self._fd, self._backlog)]
        except BlockingIOError:
            return False
        except OSError as error:
            self._stop("its reader has left" if isinstance(error, BrokenPipeError) else cause(error))
        return True

    def _drain(self) -> None:
        writable = select.poll()
        writable.register(self._fd, select.POLLOUT)
        while True:
            writable.poll(100)
            with self._lock:
                if self._deadline is None and not threading.main_thread().is_alive():
                    self._stop("the process is leaving without a seal")
                if self._deadline is not None and time.monotonic() > self._deadline:
                    self._stop(f"its reader had not caught up {LINGER_S:g} seconds after the seal")
                if self._flush():
                    if self._deadline is not None:
                        os.close(self._fd)
                    return
