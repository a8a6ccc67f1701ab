"""Fumehood's own screen, on which a person reads a waiting call and answers it.

The caller holds back the command's output and its keys meanwhile. Only a line that is typed once the call
has been on show for a moment is an answer: not type-ahead, a paste, or a terminal's reply.
"""

import os
import time
from collections.abc import Callable

from fumehood.authority import pending
from fumehood.authority.pending import MAX_REASON, WaitingCall
from fumehood.cli.approval_text import PAUSE, choices, describe, origin, typed_answer, visible
from fumehood.cli.streams.keys import Keys
from fumehood.cli.streams.sinks import write_all
from fumehood.cli.streams.terminals import UserTerminal
from fumehood.errors import FumehoodError

TICK = 0.05
ESCAPE_SECONDS = 0.3  # for the rest of a control sequence
KEY_GAP = 0.02  # seconds: a person takes longer from a letter to Enter, and a paste does not
OWN_ROWS = 4  # the title, and three at the foot
# Whatever the command left in force, even unnoticed as part of a saved cursor: style, character set, margins,
# origin, insertion, an open link and synchronised output. Then pastes are marked.
PLAIN = "\x1b[m\x1b(B\x0f\x1b[?69l\x1b[r\x1b[?6l\x1b[4l\x1b]8;;\x1b\\\x1b[?2026l"
ENTER, LEAVE = f"\x1b[?1049h{PLAIN}\x1b[2J\x1b[?2004h", "\x1b[?2004l\x1b[2J\x1b[?1049l"
TITLE = "Fumehood: a call waits for you. Esc goes back to the command."
PASTED = "A paste is no answer: type it."


class LeftError(Exception):
    """The prompt closes, and whatever has no answer goes on waiting."""


class Form:
    """One call on show: how far it is scrolled, and what has been typed."""

    def __init__(self, request: WaitingCall, about: dict[str, str]) -> None:
        self.request, self.about = request, about
        self.lines: list[str] = []
        self.columns = self.rows = self.top = 0
        self.typed = self.hint = ""
        self.has_shown_end = False
        self.is_gone = False  # it no longer waits, and only Enter moves on
        self.ready_at = self.typed_at = float("inf")

    @property
    def page(self) -> int:
        return max(self.rows - OWN_ROWS, 1)

    def fit(self, columns: int, rows: int) -> None:
        if columns != self.columns:
            self.lines = describe(self.request, columns, self.about).split("\n")
        self.columns, self.rows = columns, rows
        self.top = max(min(self.top, len(self.lines) - self.page), 0)

    def pause(self, hint: str = "") -> None:
        self.typed, self.hint, self.ready_at = "", hint, time.monotonic() + PAUSE

    def is_ready(self) -> bool:
        return time.monotonic() >= self.ready_at

    def press(self, keys: list[str]) -> bool:
        """Takes the keys of one read. True if they enter the typed line."""
        steps = {"up": -1, "down": 1, "page up": -self.page, "page down": self.page}
        steps |= {"home": -len(self.lines), "end": len(self.lines)}
        for key in keys:
            if key in steps or (key == " " and not self.typed):
                self.top += steps.get(key, self.page)
            elif key == "paste":
                self.pause(PASTED)
            elif not self.is_ready():
                self.pause(self.hint)
            elif key == "enter":
                if set(keys) == {key} and not 0 <= time.monotonic() - self.typed_at < KEY_GAP:
                    return True
                self.pause(PASTED)
            elif key in ("erase", "kill"):
                self.typed = self.typed[:-1] if key == "erase" else ""
            else:
                self.typed, self.hint = (self.typed + key)[:MAX_REASON], ""
                self.typed_at = time.monotonic()
        return False

    def drawing(self) -> str:
        """No row reaches past the edge, so none wraps or scrolls."""
        shown = self.lines[self.top : self.top + self.page]
        end, width = self.top + len(shown), self.columns - 1
        self.has_shown_end |= end == len(self.lines)
        place = f"Lines {self.top + 1}-{end} of {len(self.lines)}. Space, End and the arrows scroll."
        bar = f"{self.hint} {place if len(self.lines) > self.page else ''}".strip()
        typed = self.typed.encode("ascii", "backslashreplace").decode()[-max(width - 8, 1) :]
        foot = [choices(self.request), f"Answer: {typed}" if self.is_ready() else "Wait a moment..."]
        if self.is_gone:
            foot = ["", "This call no longer waits. Press Enter."]
        title, bar = (f"\x1b[7m{text[:width]:{width}}\x1b[m" for text in (TITLE, bar))
        rows = [title, *shown, *[""] * (self.page - len(shown)), bar, *(text[:width] for text in foot)]
        return "".join(f"\x1b[{number}H\x1b[2K{row}" for number, row in enumerate(rows, 1))


class Prompt:
    def __init__(self, state: str, user: UserTerminal, encoding: str, must_close: Callable[[], bool]) -> None:
        self.state, self.user, self.encoding, self.must_close = state, user, encoding, must_close
        self.keys = Keys(encoding)
        self.read_at = time.monotonic()
        self.drawn: object = None

    def run(self, waiting: Callable[[], list[WaitingCall]], ahead: bytes) -> None:
        """Shows each call in turn. `ahead` came after the key that opened this, and may begin a sequence."""
        list(self.keys.feed(ahead))
        self.write(ENTER)
        try:
            hint = ""
            while requests := waiting():
                self.ask(Form(requests[0], origin(self.state, requests[0])), hint)
                hint = "This is another call."  # it may look much like the last
                time.sleep(2 * TICK)  # for the calls that the answer settles to go
        except LeftError:
            pass
        finally:
            self.write(LEAVE)

    def ask(self, form: Form, hint: str) -> None:
        self.draw(form)
        form.pause(hint)
        while True:
            is_entered = form.press(self.read_keys())
            if is_entered and (form.is_gone or self.submit(form)):
                return
            if not (form.is_gone or pending.still_waits(self.state, form.request)):
                if not form.is_ready():
                    return
                form.is_gone = True  # an answer that is on its way must not land on the next call
            self.draw(form)

    def submit(self, form: Form) -> bool:
        answer, form.typed = typed_answer(form.typed), ""
        if answer is None:
            form.hint = "Type one of the answers below, and Enter. A reason may follow it."
        elif answer.approved and not form.has_shown_end:
            form.hint = "Read it to its end first: Space or End scrolls."
        else:
            try:
                pending.give(self.state, form.request.id, answer)
                return True
            except FumehoodError as error:
                form.hint = visible(error.message)
        return False

    def read_keys(self) -> list[str]:
        if self.must_close() or not self.user.is_ours():
            raise LeftError
        if self.user.has_input(TICK) and (data := self.user.read(4096)):
            self.read_at, keys = time.monotonic(), list(self.keys.feed(data))
            if "leave" in keys:
                raise LeftError
            return keys
        if self.keys.unfinished and time.monotonic() > self.read_at + ESCAPE_SECONDS:
            raise LeftError
        return []

    def draw(self, form: Form) -> None:
        columns, rows = os.get_terminal_size(self.user.fd)
        form.fit(columns or 80, rows or 24)
        if (drawing := form.drawing()) != self.drawn:
            self.drawn = drawing
            self.write(drawing)

    def write(self, text: str) -> None:
        write_all(self.user.fd, text.encode(self.encoding, "replace"))
