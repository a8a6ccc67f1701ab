"""The owner's end of a parser process. A workload may have taken the process over, so answers are checked."""

import _socket
import _thread
import os
import select
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, get_args

import msgspec

from fumehood.errors import SetupError
from fumehood.ipc.forkserver import ForkServer
from fumehood.ipc.plan import GitAccess
from fumehood.kernel import procfs
from fumehood.workspace.parser.calls import HEADER, Call, Ready, Setup

T = TypeVar("T")
MAX_ANSWER = 256 << 20  # bytes: room for the names of two million tracked files
MAX_ERROR = 2000  # bytes
PARSE_SECONDS = 60  # for a process's start, and for a call that runs no git
GIT_SECONDS = 120  # a named pipe in the place of a git file would hold git up for good
DESCRIPTORS = 5  # /dev/null three times, the socket, and its own pidfd

_server = ForkServer("workspace.parser.server", site=True)
_forking = _thread.allocate_lock()


class ParserError(SetupError):
    """There is no answer. Whoever asked refuses or assumes the worst, and never parses the bytes itself."""

    def __init__(self, message: str, remedy: str = "run `fumehood doctor`") -> None:
        super().__init__(message, remedy)


class Parser:
    """One process, which starts at the first call, and again after `close`. For one thread at a time.

    With `access` it can run git, and read `extra` too. Without, it has no files at all.
    """

    def __init__(self, access: GitAccess | None = None, extra: Sequence[str] = ()) -> None:
        self._setup = Setup(access, tuple(map(os.fsencode, extra)))
        self._seconds = GIT_SECONDS if access else PARSE_SECONDS
        self._sock: _socket.socket | None = None
        self._deadline = 0.0
        self.pid = self._pidfd = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, call: Call[T], waits: Iterator[float] | None = None) -> T:
        """`waits` gives the seconds of each wait for the answer. When it ends, the call has timed out."""
        answer_type = get_args(type(call).__orig_bases__[0])[0]  # type: ignore[attr-defined]
        for may_retry in (True, False):  # a process that was killed is replaced once
            try:
                if not self._sock:
                    self._start()
                self._send(call, self._seconds)
                if waits and not any(map(self._wait, waits)):
                    raise TimeoutError("it took too long")
                answer: T = self._receive(answer_type, MAX_ANSWER)
                break
            except (EOFError, OSError, msgspec.DecodeError) as error:
                self.close()
                if not (may_retry and isinstance(error, EOFError | ConnectionError)):
                    raise ParserError(f"the process that parses git's files failed: {error}") from None
        return answer

    def close(self) -> None:
        sock, pidfd, self._sock, self._pidfd = self._sock, self._pidfd, None, -1
        if pidfd >= 0:
            if not _is_readable(pidfd, 0):  # it lives, so the number is still its own
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
            os.close(pidfd)
        if sock:
            sock.close()

    def _start(self) -> None:
        with _forking:
            self._sock = _server.fork(b"")
        try:
            self._send(self._setup, PARSE_SECONDS)
            ready: Ready = self._receive(Ready, MAX_ERROR)
            self.pid = ready.pid
            if self._pidfd < 0:
                raise OSError(24, os.strerror(24))
            if faults := mismatches(ready):
                raise ParserError("; ".join(faults))
        except ParserError as error:
            self.close()
            raise ParserError(f"the process that parses git's files is not confined: {error}") from None

    def _send(self, message: object, seconds: float) -> None:
        assert self._sock
        payload, self._deadline = msgspec.msgpack.encode(message), time.monotonic() + seconds
        self._sock.settimeout(seconds)
        self._sock.sendall(HEADER.pack(False, len(payload)) + payload, _socket.MSG_NOSIGNAL)

    def _wait(self, seconds: float) -> bool:
        assert self._sock
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("it took too long")
        return _is_readable(self._sock.fileno(), min(seconds, left))

    def _receive(self, kind: Any, limit: int) -> Any:
        is_error, size = HEADER.unpack(self._read(HEADER.size, with_pidfd=kind is Ready))
        if size > (MAX_ERROR if is_error else limit):
            raise OSError("its answer is too long")
        if is_error:
            text = self._read(size).decode(errors="replace")
            raise ParserError("".join(filter(str.isprintable, text)), "repair the repository")
        return msgspec.msgpack.decode(self._read(size), type=kind)

    def _read(self, size: int, with_pidfd: bool = False) -> bytearray:
        """The kernel drops any descriptor for which there is no room."""
        assert self._sock
        data, room = bytearray(), _socket.CMSG_LEN(4) * with_pidfd
        while len(data) < size:
            if self._wait(self._seconds):
                most = min(size - len(data), 1 << 20)
                piece, ancillary, _, _ = self._sock.recvmsg(most, room, _socket.MSG_CMSG_CLOEXEC)
                for _, _, rights in ancillary:
                    self._pidfd = memoryview(rights).cast("i")[0]
                if not piece:
                    raise EOFError("it has ended")
                data += piece
        return data


def ask(call: Call[T], access: GitAccess | None = None) -> T:
    """In a process of its own."""
    with Parser(access) as parser:
        return parser.ask(call)


def start_server() -> None:
    """Ahead of need, so that the first call does not wait for Python to load."""
    with _forking, suppress(OSError):
        if not _server.sock:
            _server.start()


def mismatches(ready: Ready) -> list[str]:
    """Every way in which the kernel's state falls short."""
    try:
        found = procfs.missing_layers(ready.pid, ready.landlock_refuses, ready.seccomp_refuses)
        is_stray = len(os.listdir(f"/proc/{ready.pid}/fd")) > DESCRIPTORS
    except (FileNotFoundError, ProcessLookupError):
        raise EOFError("it has ended") from None
    return found + ["it holds a stray descriptor"] * is_stray


def _is_readable(fd: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _after_fork() -> None:
    """A child's copy of the socket would keep the server alive."""
    global _forking
    _forking = _thread.allocate_lock()
    _server.detach()


os.register_at_fork(after_in_child=_after_fork)
