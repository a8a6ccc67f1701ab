"""Tells the person at a command's terminal that a call waits, and lends that terminal to the prompt."""

import contextlib
import os
import stat
import termios
import time
from collections.abc import Callable

from fumehood.authority import pending
from fumehood.authority.pending import WaitingCall
from fumehood.cli.approval_text import notice, summary
from fumehood.cli.streams.keyboard import STOPPED, Hotkey, Keyboard
from fumehood.cli.streams.keys import ANY_HOTKEY, HOTKEY, UNFINISHED
from fumehood.cli.streams.prompt import Prompt
from fumehood.cli.streams.screen import TerminalSink
from fumehood.cli.streams.sinks import write_all
from fumehood.errors import FumehoodError

# A desktop notification, with none of the workload's words, and the bell.
ALERT = b"\x1b]9;Fumehood: a call waits for your approval\x1b\\\x07"
ALERT_SECONDS = 3  # between alerts
REDRAW_SECONDS = 1.0  # for a command to react to a change of size


class TerminalQuestions:
    def __init__(
        self, state: str, owner: str, screen: TerminalSink, keyboard: Keyboard, must_close: Callable[[], bool]
    ) -> None:
        self.state, self.owner, self.screen, self.keyboard = state, owner, screen, keyboard
        self.must_close = must_close
        self.hotkey = Hotkey(HOTKEY, ANY_HOTKEY, UNFINISHED, self.open_prompt) if can_hold_output() else None
        self.known: dict[str, WaitingCall] = {}
        self.alerted: set[str] = set()
        self.told: set[str] = set()
        self.alerted_at = float("-inf")
        self.is_damaged = False  # we have drawn over the command's screen

    def waiting(self) -> list[WaitingCall]:
        """The oldest first. Each is parsed once, as it may be large."""
        found = {}
        with contextlib.suppress(FumehoodError):
            for name in pending.names_of(self.state, self.owner):
                with contextlib.suppress(FumehoodError):
                    known = self.known.get(name)
                    if request := known or pending.read(self.state, name):
                        found[name] = request
        self.known = found
        return sorted(found.values(), key=lambda request: request.created)

    def update(self) -> None:
        """Called every so often, from one thread."""
        with self.screen.lock:
            if self.must_close():
                return
            requests = self.waiting()
            self.keyboard.set_hotkey(self.hotkey if requests else None)
            self.alert({request.id for request in requests})
            self.tell(requests)
            self.is_damaged |= bool(self.screen.status)
            must_redraw = self.is_damaged and not requests
            self.is_damaged &= not must_redraw
            must_redraw, self.screen.is_cleared = must_redraw or self.screen.is_cleared, False
        if must_redraw:
            self.redraw()

    def alert(self, ids: set[str]) -> None:
        if ids - self.alerted and time.monotonic() > self.alerted_at + ALERT_SECONDS:
            self.alerted, self.alerted_at = ids, time.monotonic()
            write_all(self.screen.fd, ALERT)

    def tell(self, requests: list[WaitingCall]) -> None:
        """Between the command's lines if it writes lines, and otherwise on the last row of its screen."""
        with contextlib.suppress(termios.error):
            self.screen.set_raw(not self.keyboard.private.modes().is_canonical)
        self.told &= {request.id for request in requests}
        if not requests or self.screen.can_interject():
            self.screen.set_status("")
            for request in requests:
                if request.id not in self.told:
                    self.told.add(request.id)
                    here = ["fumehood: or press Ctrl-] to see and answer it here"] if self.hotkey else []
                    self.screen.interject([*notice(request), *here])
        elif self.keyboard.user.is_ours():
            how = "press Ctrl-]" if self.hotkey else "run `fumehood approvals`"
            count = f"{len(requests)} calls wait" if requests[1:] else "a call waits"
            self.screen.set_status(f"fumehood: {count}, {how}: {summary(requests[0])}")

    def open_prompt(self, ahead: bytes) -> None:
        """On the keyboard's thread, so no key reaches the command meanwhile."""
        with self.screen.lock:
            if self.must_close():
                return
            with self.keyboard.borrowed(), self.screen.borrowed():
                prompt = Prompt(self.state, self.keyboard.user, self.screen.encoding, self.must_close)
                prompt.run(self.unanswered, ahead)

    def unanswered(self) -> list[WaitingCall]:
        return [request for request in self.waiting() if pending.still_waits(self.state, request)]

    def redraw(self) -> None:
        """Narrows the command's terminal for a moment, as many ignore a SIGWINCH that changes nothing."""
        master = self.keyboard.private.master
        time.sleep(0.1)  # the output that was held comes first
        with contextlib.suppress(*STOPPED):
            rows, columns = termios.tcgetwinsize(master)
            narrow, began = (rows, max(columns - 1, 1)), time.monotonic()
            termios.tcsetwinsize(master, narrow)
            time.sleep(0.15)
            while self.screen.written_at < began and time.monotonic() < began + REDRAW_SECONDS:
                time.sleep(0.05)
            if termios.tcgetwinsize(master) == narrow:  # else the user has resized it
                termios.tcsetwinsize(master, (rows, columns))


def can_hold_output() -> bool:
    """Behind a pipe, as in `| tee log`, its output could reach the terminal and cover the prompt."""
    return not any(
        stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in (os.fstat(fd).st_mode for fd in (1, 2))
    )
