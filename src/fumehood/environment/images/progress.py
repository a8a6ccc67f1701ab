"""One line about a pull. Any thread may count bytes, and only the caller's calls back."""

import threading
import time
from collections.abc import Callable

from fumehood.model import plain

OnProgress = Callable[[str, bool], object]  # gets a line of text, and whether it is the last
QUIET_SECONDS = 0.3  # what takes less shows nothing
REDRAW_SECONDS = 0.1
BAR = 12  # characters
MAX_NAME = 30  # characters, so that the line fits a terminal of 80 and can be redrawn


class Progress:
    def __init__(self, name: str, on_progress: OnProgress | None) -> None:
        self.name = plain(name if len(name) <= MAX_NAME else f"...{name[3 - MAX_NAME :]}")
        self.on_progress, self.has_shown = on_progress, False
        self.due = time.monotonic() + QUIET_SECONDS
        self.lock = threading.Lock()
        self.begin("finding")

    def begin(self, verb: str, total: int = 0) -> None:
        self.verb, self.total, self.done = verb, total, 0

    def count(self, size: int) -> None:
        with self.lock:
            self.done += size

    def advance(self, size: int) -> None:
        self.count(size)
        self.show()

    def pause(self, seconds: float) -> None:
        self.show()
        time.sleep(seconds)

    def wait_for_another(self, seconds: float) -> None:
        self.begin("waiting for another pull of")
        self.pause(seconds)

    def show(self) -> None:
        if self.on_progress and time.monotonic() >= self.due:
            self.due, self.has_shown = time.monotonic() + REDRAW_SECONDS, True
            line = f"{self.verb} {self.name}"
            if self.total:
                filled = BAR * min(self.done, self.total) // self.total
                line += f" [{'#' * filled:<{BAR}}] {self.done / 1e6:.0f}/{self.total / 1e6:.0f} MB"
            self.on_progress(line, False)

    def end(self, outcome: str) -> None:
        if self.on_progress and self.has_shown:
            self.on_progress(f"{self.name} {outcome}", True)
