"""One request to a file worker in a sandbox. What comes back is as untrusted as the workload."""

import _socket
import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from fumehood.api import client
from fumehood.api.file_records import file_error
from fumehood.api.handle import Handle
from fumehood.api.parameters import Path
from fumehood.errors import DeniedError, FileError, FumehoodError, PolicyError
from fumehood.ipc import messages
from fumehood.ipc.trees.entries import (
    END,
    FAILED,
    FOLDER,
    MAX_PATH,
    REFUSALS,
    BrokenStream,
    Entry,
    Stream,
    is_within,
)
from fumehood.ipc.trees.wording import reason, refusal
from fumehood.model import plain

READING_VERBS = ("stat", "list", "check", "download")
TIDY_SECONDS = 2  # the wait for a worker that has been cut off to remove its unfinished file
CAUSE_SECONDS = 10  # the wait for the supervisor to say why a stream broke


class Interrupter:
    """Lets another thread break the calls that are made while it is the `interrupter`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sockets: list[_socket.socket] = []
        self.is_set = False

    def interrupt(self) -> None:
        with self.lock:
            self.is_set = True
            for sock in self.sockets:
                sock.shutdown(_socket.SHUT_RDWR)

    @contextmanager
    def watching(self, sock: _socket.socket) -> Iterator[None]:
        with self.lock:
            if self.is_set:
                raise FileError("the call was cancelled before it began", "make it again")
            self.sockets.append(sock)
        try:
            yield
        finally:
            with self.lock:
                self.sockets.remove(sock)


interrupter: ContextVar[Interrupter | None] = ContextVar("interrupter", default=None)


class WorkerFailed(Exception):
    def __init__(self, entry: Entry) -> None:
        self.code, self.path = entry.code, entry.path


class Call:
    def __init__(self, stream: Stream, has_content: bool) -> None:
        self.stream, self.has_content = stream, has_content
        self.end = Entry(END)  # once it has come

    def send(self, entry: Entry, *, is_last: bool = False) -> None:
        try:
            self.stream.send(entry)
            if is_last:
                self.stream.flush()
        except BrokenStream:
            self.receive()  # raises the worker's own error, if it gave one
            raise

    def receive(self) -> Entry | None:
        """None at the end."""
        entry = self.stream.receive(self.has_content)
        if entry.kind == FAILED:
            raise WorkerFailed(entry)
        if entry.kind != END:
            return entry
        self.end = entry
        return None

    def finish(self) -> int:
        if self.receive():
            raise BrokenStream("an entry was not asked for")
        return self.end.size

    def tree(self) -> Iterator[Entry]:
        """The top, and then only entries that lie in a folder that has been sent and is still open."""
        if not (entry := self.receive()) or entry.path:
            raise BrokenStream("the tree has no top")
        folder = b"" if entry.kind == FOLDER else None
        yield entry
        while entry := self.receive():
            parent = entry.path.rpartition(b"/")[0]
            if folder is None or not entry.path or not is_within(folder, parent):
                raise BrokenStream("an entry is out of order")
            folder = entry.path if entry.kind == FOLDER and not entry.code else parent
            yield entry


@contextmanager
def calling(handle: Handle, verb: str, *paths: Path, **options: int) -> Iterator[Call]:
    """The body must read to the stream's end. Leaving early cuts the worker off."""
    inside = [checked(handle, path) for path in paths]
    numbers = {name: int(value) for name, value in options.items()}
    request, is_sent = messages.UseFiles(handle.id, verb, inside, numbers), False
    with handle.link.borrow() as connection:
        with client.opening("another open file"):
            ours, theirs = _socket.socketpair()
        try:
            with (interrupter.get() or Interrupter()).watching(ours):
                ours.setblocking(True)  # whatever socket.setdefaulttimeout says
                theirs.setblocking(True)
                connection.send(request, [theirs.fileno()])
                theirs.close()
                is_sent = True
                yield Call(Stream(ours), has_content=verb == "download")
        except WorkerFailed as failed:
            problem: Exception | None = failed
        except BrokenStream as broken:
            problem = broken
        except BaseException:
            ours.close()
            connection.is_readable(TIDY_SECONDS if is_sent else 0)
            raise
        else:
            problem = None
        finally:
            ours.close()
            theirs.close()
        if isinstance(problem, BrokenStream) and not connection.is_readable(CAUSE_SECONDS):
            raise cut_short(paths, problem, 0)  # closing the connection has the worker killed
        code = connection.receive()[0].errno
    if isinstance(problem, WorkerFailed):
        raise secret_refusal(handle, problem) or failure(problem, paths, inside, verb)
    if problem:
        raise cut_short(paths, problem, code)


def checked(handle: Handle, path: Path) -> bytes:
    inside = handle.inside(path)
    if not os.fspath(path):
        raise PolicyError("the path is empty", 'name a file, or "." for the workspace')
    if len(inside) > MAX_PATH:
        raise file_error(shown([path])[:80] + "...", errno.ENAMETOOLONG, reason(errno.ENAMETOOLONG))
    return inside


def shown(paths: Sequence[Path]) -> str:
    return " to ".join(map(os.fsdecode, paths))


def secret_refusal(handle: Handle, failed: WorkerFailed) -> DeniedError | None:
    """The kernel's own word for a stand-in, "Read-only file system", would not say why."""
    path = os.path.normpath(os.fsdecode(failed.path))
    if failed.code in REFUSALS and any(m.kind == "stand_in" and m.target == path for m in handle.plan.mounts):
        return DeniedError(
            f"{plain(path)}: it holds secrets, so the sandbox has only a read-only stand-in for it",
            "use the real file on the host, or name it with --read or --write",
        )
    return None


def failure(failed: WorkerFailed, paths: Sequence[Path], inside: list[bytes], verb: str) -> FumehoodError:
    named = plain(os.fsdecode(failed.path))
    if failed.code in REFUSALS:
        return DeniedError(*refusal(named, failed.code, verb not in READING_VERBS))
    is_special = verb == "write" and failed.code in (errno.EINVAL, errno.ENXIO)
    words = "not a plain file" if is_special else reason(failed.code)
    return file_error(shown(paths) if failed.path in inside else named, failed.code, words)


def cut_short(paths: Sequence[Path], problem: Exception, code: int) -> FumehoodError:
    if code in (errno.EAGAIN, errno.ENOMEM):
        return file_error(shown(paths), errno.EAGAIN, "the sandbox has no room for another process")
    why = "its process was killed, by a command or by a limit" if code == errno.EINTR else problem
    remedy = "try again, once no command is changing these files"
    return file_error(shown(paths), errno.EIO, f"the call was cut short: {why}", remedy)
