"""Joins this process's input, output, signals and terminal to a command's.

The bytes are copied. The descriptors themselves never go in, as they would let the command type into the
user's terminal, or reopen a file or pipe the other way.
"""

import contextlib
import os
import select
import signal
import termios
import threading
import time
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.model import Result
from fumehood.process import Process
from fumehood.sandbox import Sandbox

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
END_OF_INPUT = b"\x04"


def relay(box: Sandbox, command: list[str], *, tty: bool, capture: bool) -> Result:
    # Held back until there is a command to pass them to.
    wanted = (*FORWARDED, signal.SIGWINCH if tty else signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    process = box.start(
        command,
        stdin=True,
        terminal=window() if tty else None,
        capture=capture,
        merge_stderr=not capture and os.path.sameopenfile(1, 2),  # which keeps the two in order
        last=True,
    )
    lost: OSError | None = None
    with contextlib.closing(Keyboard(raw=tty)) as keyboard:
        keyboard.claim()
        threading.Thread(target=forward_signals, args=(process, catch(wanted)), daemon=True).start()
        if process.stdin:
            threading.Thread(target=copy_input, args=(process, keyboard, tty), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, wanted)
        if not capture:
            for name, data in process.stream():
                try:
                    write_all(1 if name == "stdout" else 2, data)
                except OSError as error:
                    if not isinstance(error, BrokenPipeError):
                        lost = error
                    process.close_stream(name)
                    if tty:
                        process.send_signal(signal.SIGHUP)
        result = process.wait()
    if lost and not result.exit_code:  # the command's own write went through, so it cannot know
        raise FumehoodError(f"cannot write the command's output: {lost.strerror}", "check where it is sent")
    return result


def window() -> tuple[int, int]:
    for fd in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows or 24, columns or 80
    return 24, 80


def catch(numbers: tuple[int, ...]) -> int:
    """A pipe that gets each signal's number.

    A Python handler would not do: if its signal comes just before a read, it waits until that read returns.
    """
    caught, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in numbers:
        if number not in FORWARDED or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    return caught


def forward_signals(process: Process, caught: int) -> None:
    with contextlib.suppress(OSError, FumehoodError):  # the main thread learns of that too
        while byte := os.read(caught, 1):
            if byte[0] == signal.SIGWINCH:
                process.resize(*window())
            elif byte[0] == signal.SIGTSTP:
                process.send_signal(signal.SIGSTOP)
                signal.raise_signal(signal.SIGSTOP)  # at this thread, so that it stops before the next line
                process.send_signal(signal.SIGCONT)
            elif byte[0] in FORWARDED:
                process.send_signal(byte[0])


class Keyboard:
    """In raw mode every key goes to the private terminal, whose own line discipline makes signals of them."""

    def __init__(self, raw: bool) -> None:
        self.wanted = raw and os.isatty(0)
        self.saved: list[Any] | None = None
        self.lock = threading.Lock()

    def claim(self) -> bool:
        """False in the background, where to read the terminal or set its modes would stop this process."""
        if in_background():
            return False
        with self.lock:
            if self.wanted and self.saved is None:
                import tty

                self.saved = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSADRAIN)
        return True

    def close(self) -> None:
        with self.lock, contextlib.suppress(termios.error):
            self.wanted = False
            if self.saved and not in_background():
                # Flushed: unread input may be the terminal's answers to queries that the command printed.
                termios.tcsetattr(0, termios.TCSAFLUSH, self.saved)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def in_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def copy_input(process: Process, keyboard: Keyboard, tty: bool) -> None:
    assert process.stdin
    fd = process.stdin.fileno()
    with contextlib.suppress(OSError, termios.error):
        data = b"\n"
        while True:
            while not keyboard.claim():
                time.sleep(0.1)
            select.select([0], [], [])
            if in_background():
                continue
            previous, data = data, os.read(0, 65536)
            if not data:
                break
            write_all(fd, data)
        if tty:
            write_all(fd, END_OF_INPUT * (1 if previous.endswith(b"\n") else 2))
    if not tty:
        process.stdin.close()
