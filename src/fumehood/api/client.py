"""The calling process's link to its supervisor, which starts on first need and ends with the caller."""

import _socket
import _thread
import contextlib
import errno
import os
import select
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fumehood.errors import DescriptorError, PolicyError, SetupError, UnsupportedError
from fumehood.ipc import messages, wire
from fumehood.ipc.spawn import forked_supervisor, spawn_python, supervisor_environment

MAX_IDLE_CONNECTIONS = 4
GONE = "the supervisor has ended, and its sandboxes with it"
DYING_SECONDS = 5  # the wait for a killed supervisor's last socket to close


def gone() -> SetupError:
    return SetupError(GONE, remedy="start a new sandbox")


@contextlib.contextmanager
def opening(what: str) -> Iterator[None]:
    """Turns running out of descriptors into an error with a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise DescriptorError.refusing(what) from None
        raise


class Connection:
    """Carries one request at a time, so threads and tasks never wait for one another."""

    def __init__(self, sock: _socket.socket) -> None:
        sock.setblocking(True)  # whatever socket.setdefaulttimeout says
        self.sock = sock
        self.reader = wire.Reader(sock)

    def send(self, request: messages.Message, fds: Sequence[int] = ()) -> None:
        try:
            payload = msgspec.msgpack.encode(request)
        except UnicodeEncodeError:
            raise PolicyError("a path or label is not valid UTF-8", remedy="rename it") from None
        if len(payload) > wire.MAX_PAYLOAD // 2:  # init's copy of it may be larger
            raise PolicyError(
                "the command or plan is over 8 MiB", remedy="pass large data as input or a file"
            )
        try:
            wire.send(self.sock, payload, fds)
        except OSError as error:
            if isinstance(error, ConnectionError) and not isinstance(request, messages.Control):
                self.receive()  # raises: why the supervisor refused this connection, or that it has ended
            raise gone() from None

    def is_readable(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.sock, select.POLLIN)
        return bool(poll.poll(min(seconds, 3600) * 1000))

    def fill(self) -> None:
        try:
            self.reader.fill()
        except (EOFError, OSError) as error:
            if getattr(error, "errno", 0) == errno.EMFILE:
                raise DescriptorError.refusing("another open file") from None
            raise gone() from None

    def pop(self) -> tuple[Any, list[int]] | None:
        if (frame := self.reader.pop()) is None:
            return None
        answer = messages.ANSWERS.decode(frame[0])
        if isinstance(answer, messages.Failure):
            raise answer.error()
        return answer, frame[1]

    def receive(self) -> tuple[Any, list[int]]:
        while (answer := self.pop()) is None:
            self.fill()
        return answer

    def close(self) -> None:
        self.reader.close()

    def __del__(self) -> None:
        self.sock.close()


class Link:
    def __init__(self, pid: int, sock: _socket.socket, *, is_shared: bool = True) -> None:
        """A shared supervisor is this process's child. Any other serves this link for one sandbox."""
        self.pid, self.is_shared = pid, is_shared
        self.is_closed = False
        self.owner = os.getpid()
        self.lifeline = Connection(sock)
        self.idle: list[Connection] = []  # no lock: a finaliser may come here at any point of any thread

    def take(self) -> Connection:
        if self.owner != os.getpid():
            raise SetupError(
                "a sandbox belongs to the process that started it", remedy="start one after the fork"
            )
        if self.is_closed:
            raise SetupError("this sandbox is closed", "start a new one, or attach to it if it still runs")
        try:
            return self.idle.pop()
        except IndexError:
            with opening("another request"):
                ours, theirs = _socket.socketpair()
        connection = Connection(ours)
        try:
            self.lifeline.send(messages.Connect(), [theirs.fileno()])  # one small write, so it is atomic
        finally:
            theirs.close()
        return connection

    def give_back(self, connection: Connection) -> None:
        if len(self.idle) < MAX_IDLE_CONNECTIONS and not self.is_closed:
            self.idle.append(connection)
        else:
            connection.close()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Connection]:
        connection = self.take()
        try:
            yield connection
        except BaseException:
            connection.close()  # an answer may still be on its way
            raise
        self.give_back(connection)

    def ask(self, request: messages.Message) -> tuple[Any, list[int]]:
        with self.borrow() as connection:
            connection.send(request)
            return connection.receive()

    def close(self) -> None:
        """Commands that are under way keep their connections."""
        self.is_closed = True
        self.idle.clear()
        with contextlib.suppress(OSError):
            self.lifeline.sock.shutdown(_socket.SHUT_RDWR)  # a forked child may have a copy

    def has_ended(self, error: SetupError) -> bool:
        """Whether a request failed because the supervisor has ended."""
        if error.message == GONE:
            self.lifeline.is_readable(DYING_SECONDS)
        return not self.alive()

    def alive(self) -> bool:
        try:
            self.lifeline.sock.recv(1, _socket.MSG_DONTWAIT)  # the supervisor never writes here
        except BlockingIOError:
            return True
        except OSError:
            pass
        if self.is_shared:
            reap(self.pid)
        return False


current: Link | None = None
starting = _thread.allocate_lock()


def link() -> Link:
    global current
    with starting:
        if current is None or not current.alive():
            current = Link(*(forked_supervisor.pop() if forked_supervisor else spawn()))
        return current


def standalone_link() -> Link:
    """To a new supervisor, for one sandbox that may outlive this process."""
    parent, sock = spawn("supervisor.standalone")
    sock.setblocking(True)
    pid = sock.recv(4, _socket.MSG_WAITALL)
    reap(parent)
    if len(pid) != 4:
        sock.close()
        raise SetupError("cannot start the supervisor", remedy="run `fumehood doctor`")
    return Link(int.from_bytes(pid), sock, is_shared=False)


def reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def spawn(module: str = "supervisor.boot") -> tuple[int, _socket.socket]:
    if sys.platform != "linux":
        raise UnsupportedError("Fumehood runs on Linux only", remedy="use a Linux host or virtual machine")
    try:
        return spawn_python(module, site=True, env=supervisor_environment())
    except OSError as error:
        raise SetupError(f"cannot start the supervisor: {error}", remedy="run `fumehood doctor`") from None


def forget_after_fork() -> None:
    global current, starting
    current, starting = None, _thread.allocate_lock()


os.register_at_fork(after_in_child=forget_after_fork)
