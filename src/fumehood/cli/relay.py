"""Joins this process's input, output, signals and terminal to a command's.

The bytes are copied. The descriptors themselves never go in, as they would let the command type into the
user's terminal, or reopen a file or pipe the other way. `OutputFile` is the one exception.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading

from fumehood.cli.streams.feeds import Feed, feed_from
from fumehood.cli.streams.notices import Notices, announce_questions
from fumehood.cli.streams.sinks import Sink, output_file
from fumehood.errors import FumehoodError
from fumehood.ipc.wire import TERMINAL

TYPE_CHECKING = False
if TYPE_CHECKING:  # `fumehood exec` has no time to load these
    from collections.abc import Callable

    from fumehood.api.handle import Handle
    from fumehood.api.options import RunOptions
    from fumehood.api.process import Process
    from fumehood.api.quick_exec import QuickExec
    from fumehood.model import Denial, Result

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
HOLD_SECONDS = 0.01  # for the rest of a line's end
NOTICE_SECONDS = 0.1  # between tries to show a refusal that had to wait


class Relay:
    process: Process | QuickExec

    def __init__(
        self,
        handle: Handle | QuickExec,
        *,
        tty: bool | None,
        capture: bool,
        shown: list[Denial] | None = None,
        is_joined: bool = False,
    ):
        """With `tty` None, the command has a terminal where this process has one.

        With `shown`, denials are printed as they happen, and added to it. The sandbox ends with the command,
        unless it `is_joined`.
        """
        console = None
        if tty or (tty is None and not capture and any(map(os.isatty, range(3)))):
            from fumehood.cli.streams.console import Console

            console = Console(is_forced=bool(tty))
        self.handle, self.console, self.capture = handle, console, capture
        self.is_joined = is_joined
        on_terminal = console.streams if console else set()
        # One pipe for both keeps them in order.
        self.is_merged = not (capture or on_terminal & {1, 2}) and os.path.sameopenfile(1, 2)
        self.sinks: dict[int, Sink] = {}
        plan = None if capture or 1 in on_terminal else handle.plan_for_output(1)
        self.file = output_file(1, plan) if plan else None
        for fd in () if capture else (1, 2):
            if console and fd in on_terminal:
                self.sinks[fd] = console.sink
            elif self.file and fd == 1:
                self.sinks[fd] = self.file
            else:
                self.sinks[fd] = self.sinks[1] if fd == 2 and self.is_merged else sink_for(fd)
        self.notices = None if capture or shown is None else Notices(self.sinks[2], shown)
        self.feed = Feed() if 0 in on_terminal else self.open_input()
        self.was_told_to_stop = False
        self.lost: OSError | None = None

    def open_input(self) -> Feed:
        if not os.isatty(0):
            return feed_from(0)
        from fumehood.cli.streams.keyboard import TerminalFeed
        from fumehood.cli.streams.terminals import UserTerminal

        return TerminalFeed(UserTerminal(0), self.handle.init_pid)

    def run(self, command: list[str], options: RunOptions | None = None) -> Result:
        self.relay(command, options)
        return self.process.wait()

    def relay(self, command: list[str], options: RunOptions | None = None) -> None:
        """Returns when the command has ended."""
        console = self.console
        # Held back until there is a command to pass them to. Other threads keep them blocked.
        wanted = (*FORWARDED, signal.SIGTSTP, *([signal.SIGWINCH] if console else []))
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        self.process = self.handle.execute(
            command,
            options or {},
            stdin=self.feed.fd,
            output=self.file.fd if self.file else None,
            window=window() if console else None,
            job=console.job if console else None,
            ignored=[int(number) for number in FORWARDED if signal.getsignal(number) == signal.SIG_IGN],
            capture=self.capture,
            merge_stderr=self.is_merged,
            report_denials=not self.capture,
            last=not self.is_joined,
            is_tied=self.is_joined,
            confirm=True,
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self.release)
            stack.callback(self.feed.close)
            if self.feed.fd is not None:
                start(self.feed.run)
            if console and self.process.stdin:
                keys = console.attach(self.process.stdin.fileno(), self.handle.init_pid)
                if isinstance(keys, Feed):
                    stack.callback(keys.close)
                start(keys.run)
            if not (console and console.watch_questions(self.handle.state, self.handle.id)):
                announce_questions(self.handle)
            caught = catch(wanted)
            start(lambda: self.forward_signals(caught))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, wanted)
            exit_code = self.follow()
        if self.lost and not exit_code:  # the command's own write went through, so it cannot know
            problem = f"cannot write the command's output: {self.lost.strerror}"
            raise FumehoodError(problem, "check where it is sent")

    def follow(self) -> int:
        notices = self.notices
        while True:
            is_holding = bool(self.console and self.console.sink.held)
            wait = HOLD_SECONDS if is_holding else NOTICE_SECONDS if notices and notices.held else None
            match self.process.next_event(wait):
                case None if is_holding:
                    self.write(TERMINAL, b"")
                case "output", stream, data:
                    self.write(stream, data)
                case "denied", denial if notices:
                    notices.add(denial)
                case "stopped", number:
                    self.on_stopped(number)
                case "finished", int(exit_code):
                    return exit_code
            if notices and notices.held:
                if self.console:
                    self.console.follow_modes()
                notices.show()

    def write(self, stream: int, data: bytes) -> None:
        try:
            if self.console and stream == TERMINAL:
                self.console.write(data)
            else:
                self.sinks[stream].write(data)
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                self.lost = error
            if stream != TERMINAL:
                self.process.close_stream("stdout" if stream == 1 else "stderr")
            else:
                self.process.close_stream("terminal")
                self.process.send_signal(signal.SIGHUP)

    def other_sinks(self) -> set[Sink]:
        return set(self.sinks.values()) - ({self.console.sink} if self.console else set())

    def release(self) -> None:
        for sink in self.other_sinks():
            sink.release()
        if self.console:
            self.console.release()

    def resume(self) -> None:
        if self.console:
            self.console.resume()
        for sink in self.other_sinks():
            sink.resume()

    def forward_signals(self, caught: int) -> None:
        with contextlib.suppress(OSError, FumehoodError):  # the main thread learns of that too
            while number := os.read(caught, 1)[0]:
                self.was_told_to_stop |= number == signal.SIGTSTP
                if self.console and number in (signal.SIGTERM, signal.SIGHUP):
                    self.console.is_ending = True
                if number == signal.SIGWINCH:
                    self.process.resize(*window())
                elif self.console and self.console.deliver(number):
                    pass
                elif number == signal.SIGTSTP and not self.console:
                    # The command leads a session, so SIGTSTP would do nothing.
                    self.process.send_signal(signal.SIGSTOP)
                    self.release()
                    signal.raise_signal(signal.SIGSTOP)  # at this thread, which so stops right here
                    self.resume()
                    self.process.send_signal(signal.SIGCONT)
                elif number in (*FORWARDED, signal.SIGTSTP):
                    self.process.send_signal(number)

    def on_stopped(self, number: int) -> None:
        """Stops this process too, so that the shell prompts. Only a key or signal stops the whole job."""
        assert self.console
        was_told, self.was_told_to_stop = self.was_told_to_stop, False
        is_for_group = not was_told and self.console.was_just_typed_at()
        if not (was_told or is_for_group or (self.console.user and os.getpgrp() == os.getpid())):
            return self.process.send_signal(0 if number == signal.SIGSTOP else signal.SIGCONT)
        self.release()
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            # Without a shell to resume us, the kernel discards this. Only the main thread takes it.
            os.kill(0 if is_for_group else os.getpid(), signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
        self.resume()
        self.process.resize(*window())
        self.process.send_signal(signal.SIGCONT)
        if self.console.is_full_screen():  # it has not left that screen by itself, so it must draw it anew
            self.process.send_signal(signal.SIGWINCH)


def sink_for(fd: int) -> Sink:
    if not os.isatty(fd):
        return Sink(fd)
    from fumehood.cli.streams.screen import TerminalSink

    return TerminalSink(fd)


def start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()


def window() -> tuple[int, int]:
    for fd in (1, 2, 0):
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
        if number == signal.SIGWINCH or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: None)
    return caught
