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
from collections.abc import Iterator

from fumehood.model import Result
from fumehood.process import Process
from fumehood.sandbox import Sandbox

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
END_OF_INPUT = b"\x04"


def relay(box: Sandbox, command: list[str], *, tty: bool, capture: bool) -> Result:
    # Held back until there is a command to pass them to.
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    process = box.start(
        command,
        stdin=True,
        terminal=window() if tty else None,
        capture=capture,
        merge_stderr=not capture and os.path.sameopenfile(1, 2),  # which keeps the two in order
        last=True,
    )
    with raw_terminal() if tty else contextlib.nullcontext():
        if process.stdin:
            threading.Thread(target=copy_input, args=(process, tty), daemon=True).start()
        forward_signals(process, tty)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
        if not capture:
            for name, data in process.stream():
                try:
                    write_all(1 if name == "stdout" else 2, data)
                except OSError:
                    process.close_stream(name)
                    if tty:
                        process.send_signal(signal.SIGHUP)
        return process.wait()


def window() -> tuple[int, int]:
    for fd in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            return rows or 24, columns or 80
    return 24, 80


def forward_signals(process: Process, tty: bool) -> None:
    def suspend(*_: object) -> None:
        process.send_signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        process.send_signal(signal.SIGCONT)

    for number in FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: process.send_signal(number))
    if tty:
        signal.signal(signal.SIGWINCH, lambda *_: process.resize(*window()))
    else:
        signal.signal(signal.SIGTSTP, suspend)


@contextlib.contextmanager
def raw_terminal() -> Iterator[None]:
    """Every key goes to the private terminal, whose own line discipline makes signals of them."""
    if not os.isatty(0):
        yield
        return
    import tty

    saved = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            # Flushed: unread input may be the terminal's answers to queries that the command printed.
            termios.tcsetattr(0, termios.TCSAFLUSH, saved)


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


def copy_input(process: Process, tty: bool) -> None:
    assert process.stdin
    fd = process.stdin.fileno()
    with contextlib.suppress(OSError):
        data = b"\n"
        while True:
            select.select([0], [], [])
            if in_background():  # reading the terminal now would stop this process
                time.sleep(0.2)
                continue
            previous, data = data, os.read(0, 65536)
            if not data:
                break
            write_all(fd, data)
        if tty:
            write_all(fd, END_OF_INPUT * (1 if previous.endswith(b"\n") else 2))
    if not tty:
        process.stdin.close()
