"""A command's private terminal, joined to the user's: which streams are on it, and what passes each way."""

import contextlib
import fcntl
import os
import signal
import termios
import threading
import time

from fumehood.cli.streams.feeds import Feed
from fumehood.cli.streams.keyboard import STOPPED, Keyboard, KeystrokeFeed
from fumehood.cli.streams.notices import LOOK_SECONDS, wait_for_question
from fumehood.cli.streams.screen import TerminalSink
from fumehood.cli.streams.sinks import Sink
from fumehood.cli.streams.sources import source_of
from fumehood.cli.streams.terminals import PrivateTerminal, Termios, UserTerminal

TIOCGDEV = 0x80045432
KEY_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
ASKED_SECONDS = 2  # a stop this soon after a key press counts as the user's Ctrl-Z


class Console:
    private: PrivateTerminal

    def __init__(self, is_forced: bool) -> None:
        terminals = [fd for fd in (1, 2, 0) if os.isatty(fd)]
        shown = 1 if is_forced else terminals[0]
        self.streams = {fd for fd in terminals if fd == 0 or is_same_terminal(fd, shown)}
        if is_forced:
            self.streams |= {0, 1} if 1 in terminals else {0, 1, 2}
        is_scripted = 0 in self.streams and 0 not in terminals  # --tty, with input from a pipe or file
        readable = [fd for fd in sorted(terminals) if fd in self.streams and not is_scripted]
        self.user = UserTerminal(readable[0]) if readable else None
        modes = self.user.modes_to_copy() if self.user else b""
        self.first = Termios.of(self.user.fd) if self.user and modes else None
        self.job = ([fd for fd in range(3) if fd not in self.streams], modes)
        self.keyboard: Keyboard | None = None
        self.is_ending = False  # the run has been told to end, and must not stop before it has
        self.is_released = False
        if shown == 0 and self.user:  # open for writing, as the input need not be
            shown = self.user.fd
        self.screen = TerminalSink(shown, True, can_ask=bool(self.user)) if os.isatty(shown) else None
        self.sink = self.screen or Sink(shown)

    def attach(self, master: int, init: int) -> Keyboard | Feed:
        """Returns the object whose `run` sends input to the private terminal."""
        self.private = PrivateTerminal(master, init)
        if not self.user:
            return KeystrokeFeed(source_of(0), self.private)
        self.keyboard = Keyboard(self.user, self.private, self.first)
        if self.screen:
            self.screen.on_questions = self.keyboard.note_questions
        return self.keyboard

    def watch_questions(self, state: str, owner: str) -> bool:
        """Shows the sandbox's waiting calls on the user's terminal. False if there is none."""
        if not (self.screen and self.keyboard):
            return False
        arguments = (state, owner, self.screen, self.keyboard)
        threading.Thread(target=self.follow_questions, args=arguments, daemon=True).start()
        return True

    def follow_questions(self, state: str, owner: str, screen: TerminalSink, keyboard: Keyboard) -> None:
        wait_for_question(state, owner)
        from fumehood.cli.streams.questions import TerminalQuestions

        questions = TerminalQuestions(
            state, owner, screen, keyboard, lambda: self.is_released or self.is_ending
        )
        while True:
            with contextlib.suppress(*STOPPED):
                questions.update()
            time.sleep(LOOK_SECONDS)

    def follow_modes(self) -> None:
        if self.keyboard:
            self.keyboard.follow_modes()
        if self.screen:
            with contextlib.suppress(termios.error):
                self.screen.set_raw(not self.private.modes().is_canonical)

    def write(self, data: bytes) -> None:
        self.follow_modes()  # first: a prompt for a password shows only once the echo is off
        if self.is_drawing_in_background():
            signal.raise_signal(signal.SIGTTOU)  # as the kernel would have stopped the command itself
            self.follow_modes()
        self.sink.write(self.private.without_echo(data))

    def is_drawing_in_background(self) -> bool:
        is_raw = self.screen and self.screen.is_raw
        return bool(is_raw and not self.is_ending and self.user and not self.user.is_ours())

    def deliver(self, number: int) -> bool:
        """Sends the signal of a key, such as Ctrl-C, to the foreground job of a shell inside, if any."""
        if number not in KEY_SIGNALS or not self.keyboard or self.keyboard.is_raw:
            return False
        with contextlib.suppress(OSError):
            if self.private.has_inner_job():  # begun since the last look at its modes
                self.private.signal(number)
                return True
        return False

    def is_full_screen(self) -> bool:
        return bool(self.screen and self.screen.display.is_alternate)

    def was_just_typed_at(self) -> bool:
        return bool(self.keyboard and time.monotonic() < self.keyboard.typed_at + ASKED_SECONDS)

    def release(self) -> None:
        self.is_released = True  # first: it closes the prompt, which holds the terminal
        self.sink.release()
        if self.keyboard:
            self.keyboard.release()

    def resume(self) -> None:
        if self.keyboard:
            self.keyboard.resume()
        self.sink.resume()
        self.is_released = False


def is_same_terminal(one: int, other: int) -> bool:
    """By the device behind each, as /dev/tty is another name for one."""
    try:
        return fcntl.ioctl(one, TIOCGDEV, bytes(4)) == fcntl.ioctl(other, TIOCGDEV, bytes(4))
    except OSError:
        return os.path.sameopenfile(one, other)
