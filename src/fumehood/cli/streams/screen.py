"""The user's terminal as a place for a command's output."""

import codecs
import contextlib
import functools
import locale
import os
import termios
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fumehood.cli.streams.sinks import Sink, write_all

if TYPE_CHECKING:
    from fumehood.protocols.display import Display

STILL_SECONDS = 1.0  # with no redrawing, after which a display of progress is taken to be over
QUIET_SECONDS = 0.2  # with no output, after which the command is taken to have finished drawing
SAVES, RESTORES = (b"\x1b7", b"\x1b[s"), (b"\x1b8", b"\x1b[u")  # of the cursor
ON_LAST_ROW = b"\x1b7\x1b[999H\x1b[m\x1b(B\x0f\x1b[2K%s\x1b8"


class TerminalSink(Sink):
    def __init__(self, fd: int, shows_private_terminal: bool = False, can_ask: bool = False) -> None:
        super().__init__(fd)
        self.shows_private_terminal = shows_private_terminal  # whose output has carriage returns already
        self.encoding = encoding()
        self.can_ask = can_ask
        self.on_questions: Callable[[int], None] = lambda _: None  # told of queries to the terminal
        self.drawn_at = float("-inf")
        self.is_raw = False
        self.is_drawn_raw = False  # a program that takes single keys has moved the cursor about
        self.lock = threading.RLock()  # whoever holds it holds the command's output back
        self.written_at = float("-inf")
        self.status = b""  # a line of ours, kept on the last row
        self.is_status_shown = self.has_saved_cursor = False
        self.is_cleared = False  # the command must draw its screen anew

    @functools.cached_property
    def display(self) -> "Display":
        """Its patterns take a while to compile, which a command that prints nothing is spared."""
        from fumehood.protocols.display import Display

        return Display(self.encoding, can_ask=self.can_ask)

    def adds_returns(self) -> bool:
        try:
            flags = termios.tcgetattr(self.fd)[1]
        except termios.error:
            return False
        return bool(flags & termios.OPOST and flags & termios.ONLCR)

    def set_raw(self, is_raw: bool) -> None:
        if self.is_raw and not is_raw:
            self.is_drawn_raw, self.drawn_at = False, float("-inf")
        self.is_raw = is_raw

    def write(self, data: bytes, final: bool = False) -> None:
        with self.lock:
            if data := self.filtered(data, final):
                self.written_at = time.monotonic()
                write_all(self.fd, self.with_status(data) if self.status else data)

    def filtered(self, data: bytes, final: bool) -> bytes:
        moves, homes, may_hold = self.display.moves, self.display.homes, bool(data)
        questions = self.display.questions
        data, self.held = self.held + self.display.filter(data, final), b""
        self.on_questions(self.display.questions - questions)
        if self.display.moves > moves or (self.is_raw and self.display.homes > homes):
            self.is_drawn_raw, self.drawn_at = self.is_raw, time.monotonic()
        if self.shows_private_terminal and self.adds_returns():
            data = data.replace(b"\r\n", b"\n")
            if may_hold and data.endswith(b"\r"):  # perhaps half a line's end
                data, self.held = data[:-1], b"\r"
        return data

    def with_status(self, data: bytes) -> bytes:
        """The line is taken away first, or output that scrolls would carry copies of it up the screen."""
        saved, restored = (max(map(data.rfind, codes)) for codes in (SAVES, RESTORES))
        if saved != restored:  # a terminal saves one cursor, and ours would take its place
            self.has_saved_cursor = saved > restored
        before = ON_LAST_ROW % b"" if self.is_status_shown else b""
        self.is_status_shown = not self.has_saved_cursor
        return before + data + (self.status if self.is_status_shown else b"")

    def set_status(self, text: str) -> None:
        """Call it again and again: it draws only while the command does not."""
        with self.lock:
            status = b""
            if text:
                width = (os.get_terminal_size(self.fd).columns or 80) - 1
                line = text.encode("ascii", "backslashreplace")[:width].ljust(width)
                status = ON_LAST_ROW % (b"\x1b[7m" + line + b"\x1b[m")
            if status != self.status and self.is_status_shown:
                write_all(self.fd, status or ON_LAST_ROW % b"")
                self.is_status_shown = bool(status)
            elif status and not self.is_status_shown and time.monotonic() > self.written_at + QUIET_SECONDS:
                write_all(self.fd, status)
                self.is_status_shown, self.has_saved_cursor = True, False
            self.status = status

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Holds the command's output back, and takes its modes, keyboard protocols and colours off."""
        with self.lock:
            self.set_status("")
            write_all(self.fd, self.display.reset())
            try:
                yield
            finally:
                self.is_cleared |= self.display.is_alternate
                self.resume()

    def can_interject(self) -> bool:
        is_drawing = self.is_drawn_raw or time.monotonic() < self.drawn_at + STILL_SECONDS
        return not (self.display.is_alternate or is_drawing)

    def interject(self, lines: list[str]) -> None:
        with self.lock:
            self.set_status("")
            self.write(b"")
            end = "\n" if self.adds_returns() else "\r\n"
            text = end * self.display.is_mid_line + "".join(line + end for line in lines)
            self.display.is_mid_line = False
            write_all(self.fd, text.encode(self.encoding, "backslashreplace"))

    def release(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            self.set_status("")
            if "display" in vars(self):
                self.write(b"", final=True)
                write_all(self.fd, self.display.reset())

    def resume(self) -> None:
        with self.lock, contextlib.suppress(OSError):
            write_all(self.fd, self.display.resume())


def encoding() -> str:
    """The locale's. The C locale says nothing of the terminal, which by now is most likely UTF-8."""
    try:
        name = codecs.lookup(locale.getencoding()).name
    except LookupError:
        return "utf-8"
    return "utf-8" if name == "ascii" else name
