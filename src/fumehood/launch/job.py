"""Runs a command as a shell runs a job: in the foreground of a terminal whose session is init's own.

A command that led its own session could not be suspended, as the kernel discards SIGTSTP in an orphaned
process group, and its exit would hang up whatever it left to finish. A session has one terminal, so this is
for the only command of a sandbox.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import struct

from fumehood.ipc import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TCSETS, TIOCSCTTY, TIOCSWINSZ = 0x5402, 0x540E, 0x5414
IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE and SIGXFSZ, which a command must not inherit as ignored


class ForegroundJob:
    def __init__(self, sock: _socket.socket, serial: int, redirected: list[int], modes: bytes) -> None:
        self.sock, self.serial, self.redirected, self.modes = sock, serial, redirected, modes
        self.terminal = -1  # stays open, so that the command may close it and open /dev/tty later
        self.streams: list[int] = []
        self.errors = -1
        self.pid = 0

    def open_terminal(self, fds: list[int], window: tuple[int, int]) -> None:
        """`fds` is output, error and any input, after a terminal's two ends if init cannot open its own."""
        self.errors = fds[3 if os.isatty(fds[0]) else 1]
        if os.isatty(fds[0]):
            master, self.terminal, fds = os.dup(fds[0]), os.dup(fds[1]), fds[2:]
        else:
            master, self.terminal = os.openpty()
        try:
            fcntl.ioctl(master, TIOCSWINSZ, struct.pack("4H", *window, 0, 0))
            if self.modes:
                fcntl.ioctl(self.terminal, TCSETS, self.modes)
            fcntl.ioctl(self.terminal, TIOCSCTTY, 0)
            wire.send(self.sock, wire.pack("terminal", self.serial), [master])
        finally:
            os.close(master)
        others = [fds[2] if fds[2:] else 0, *fds[:2]]  # init's own input is /dev/null
        self.streams = [fd if n in self.redirected else self.terminal for n, fd in enumerate(others)]
        self.errors = self.streams[2]

    def start(self, path: bytes, argv: list[bytes], env: dict[bytes, bytes]) -> int:
        """By fork, since posix_spawn cannot put a process in the foreground."""
        self.pid = fork_and_exec(self.take_foreground, path, argv, env)
        return self.pid

    def take_foreground(self) -> None:
        os.setpgid(0, 0)
        os.tcsetpgrp(self.terminal, os.getpid())
        for number, fd in enumerate(self.streams):
            os.dup2(fd, number)
        # Until exec resets it: a child that was stopped before then would block init.
        _signal.signal(_signal.SIGTSTP, lambda *_: None)

    def report_stop(self) -> None:
        try:
            child = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) if self.pid else None
            if child and child.si_code == os.CLD_STOPPED:
                os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG)
                wire.send(self.sock, wire.pack("jobstopped", self.serial, child.si_status))
        except ChildProcessError:
            self.pid = 0


def fork_and_exec(
    prepare: Callable[[], None], path: bytes, argv: list[bytes], env: dict[bytes, bytes]
) -> int:
    """`prepare` runs in the child, with every signal blocked. Raises the error of a failed exec."""
    failure, failed = os.pipe()
    try:
        try:
            if (pid := os.fork()) == 0:
                try:
                    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
                    prepare()
                    for number in IGNORED_BY_PYTHON:
                        _signal.signal(number, _signal.SIG_DFL)
                    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
                    os.execve(path, argv, env)
                except OSError as error:
                    os.write(failed, bytes([error.errno or 1]))
                finally:
                    os._exit(127)
        finally:
            os.close(failed)
        code = os.read(failure, 1)
    finally:
        os.close(failure)
    if code:
        os.waitpid(pid, 0)
        raise OSError(code[0], "exec")
    return pid
