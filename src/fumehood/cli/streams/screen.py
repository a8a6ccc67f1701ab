"""The user's terminal as a place for a command's output."""

import codecs
import contextlib
import locale
import termios
import time
from collections.abc import Callable

from fumehood.cli.streams.sinks import Sink, write_all
from fumehood.protocols.display import Display

STILL_SECONDS = 1.0  # with no redrawing, after which a display of progress is taken to be over


class TerminalSink(Sink):
    def __init__(self, fd: int, shows_private_terminal: bool = False, can_ask: bool = False) -> None:
        super().__init__(fd)
        self.shows_private_terminal = shows_private_terminal  # whose output has carriage returns already
        self.encoding = encoding()
        self.display = Display(self.encoding, can_ask=can_ask)
        self.on_questions: Callable[[int], None] = lambda _: None  # told of queries to the terminal
        self.drawn_at = float("-inf")
        self.is_raw = False
        self.is_drawn_raw = False  # a program that takes single keys has moved the cursor about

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
        write_all(self.fd, data)

    def can_interject(self) -> bool:
        is_drawing = self.is_drawn_raw or time.monotonic() < self.drawn_at + STILL_SECONDS
        return not (self.display.is_alternate or is_drawing)

    def interject(self, lines: list[str]) -> None:
        self.write(b"")
        end = "\n" if self.adds_returns() else "\r\n"
        text = end * self.display.is_mid_line + "".join(line + end for line in lines)
        self.display.is_mid_line = False
        write_all(self.fd, text.encode(self.encoding, "backslashreplace"))

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.write(b"", final=True)
            write_all(self.fd, self.display.reset())

    def resume(self) -> None:
        with contextlib.suppress(OSError):
            write_all(self.fd, self.display.resume())


def encoding() -> str:
    """The locale's. The C locale says nothing of the terminal, which by now is most likely UTF-8."""
    try:
        name = codecs.lookup(locale.getencoding()).name
    except LookupError:
        return "utf-8"
    return "utf-8" if name == "ascii" else name
