"""The fork server of one module: a fresh interpreter that imports it once, and forks a worker for each call.

It has an empty environment and never sees an argument or a result, so no worker inherits one.
"""

import contextlib
import fcntl
import gc
import importlib
import os
import select
import signal
import socket
import sys
from types import ModuleType

from fumehood.api.isolate import naming, plain, worker
from fumehood.errors import FumehoodError, PolicyError
from fumehood.ipc import forkserver, wire
from fumehood.kernel.pidfd import pidfd_open
from fumehood.kernel.procfs import read_text

# What the standard library imports on first use, in the middle of parsing.
CODECS = "ascii cp437 cp1252 idna latin_1 unicode_escape utf_8_sig utf_16 utf_16_be utf_16_le utf_32"
PRELOADED = ["_strptime", *("encodings." + name for name in CODECS.split())]


def main() -> None:
    try:
        os.dup2(0, 2)  # the caller's standard error is one of its descriptors
        reader = forkserver.begin()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the module may run programs as it is imported
        payload, (lifeline,) = reader.receive()
        die_with(lifeline)
        path, name, file, package = plain.decode(payload)
        try:
            module = load(path, name, file, package)
        except BaseException as error:
            ours = isinstance(error, FumehoodError)
            problem = [str(error) if ours else worker.describe(error, file), getattr(error, "remedy", "")]
            wire.send(reader.sock, bytes(plain.encode(problem)))
        else:
            wire.send(reader.sock, bytes(plain.encode(None)))
            serve(reader, module)
    finally:
        os.killpg(0, signal.SIGKILL)  # the group is this server's own, as is the session


def die_with(lifeline: int) -> None:
    """When the caller's end of this pipe closes, the kernel kills this group, even in mid-import."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline, 1)
        raise EOFError  # it had closed already


def load(path: list[str], name: str, file: str, package: str) -> ModuleType:
    for preloaded in PRELOADED:
        importlib.import_module(preloaded)
    naming.in_fork_server = True
    sys.path[:], sys.argv[:] = path, [file]
    module = naming.load(name, file, package)
    maps = read_text("/proc/self/smaps").split("\n")
    if any(line.startswith("VmFlags:") and "sh" in line.split() for line in maps):
        raise PolicyError(
            "it maps shared memory, through which one call could reach a file or the next call",
            "move the function to a module that does not",
        )
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # again, after the module: `serve` needs exit codes
    gc.freeze()  # or the collector would dirty, and so copy, every page in every worker
    return module


def serve(reader: wire.Reader, module: ModuleType) -> None:
    """On each call's `reports` socket go the worker's id with a pidfd, and later its exit code."""
    running: dict[int, tuple[int, socket.socket]] = {}
    poll = select.poll()
    poll.register(reader.sock, select.POLLIN)
    while True:
        for fd, _ in poll.poll():
            if fd in running:
                pid, reports = running.pop(fd)
                poll.unregister(fd)
                os.close(fd)
                with reports, contextlib.suppress(OSError):
                    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                    reports.send(b"%d" % code, socket.MSG_NOSIGNAL)
                continue
            reader.fill()
            while message := reader.pop():
                payload, (channel, reports_fd) = message
                reports = socket.socket(fileno=reports_fd)
                try:
                    pid, pidfd = start(module, channel, dict(plain.decode(payload)))
                except OSError:  # out of processes or descriptors: this call fails, and the others go on
                    reports.close()
                    continue
                running[pidfd] = pid, reports
                poll.register(pidfd, select.POLLIN)
                with contextlib.suppress(OSError):  # the caller gave up; the worker sees its channel close
                    socket.send_fds(reports, [b"%d" % pid], [pidfd])


def start(module: ModuleType, channel: int, limits: dict[int, int]) -> tuple[int, int]:
    server = os.getpid()
    try:
        if (pid := os.fork()) == 0:
            try:
                worker.run(module, channel, server, limits)
            finally:
                os._exit(0)
    finally:
        os.close(channel)
    return pid, pidfd_open(pid)
