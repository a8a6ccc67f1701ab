"""A stream of any length between a fleet and a node, as a series of calls that each carry one piece."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from fumehood.errors import FumehoodError, SetupError
from fumehood.ipc.trees.entries import BrokenStream, Stream

PIECE = 4 << 20  # each end holds a few copies of one


class Peer(Protocol):
    """As `cluster.Node`."""

    def send(self, verb: str, *arguments: object) -> Any: ...
    def receive(self, pending: Any, kind: Any, give_up: Callable[[], bool] = ...) -> Any: ...
    def ask(self, verb: str, kind: Any, *arguments: object) -> Any: ...


class Work:
    """On the node: a thread that reads or writes a socket, whose other end the calls use."""

    def __init__(self, work: Callable[[socket.socket], object]) -> None:
        self.sock, theirs = socket.socketpair()
        self.outcome: Future[object] = Future()

        def run() -> None:
            with theirs:
                try:
                    self.outcome.set_result(work(theirs))
                except BrokenStream as error:
                    self.outcome.set_exception(broken(error))
                except BaseException as error:
                    self.outcome.set_exception(error)
                theirs.shutdown(socket.SHUT_RDWR)  # closing waits for any reader that was made from it

        threading.Thread(target=run, name="fumehood-transfer", daemon=True).start()

    def push(self, piece: bytes) -> None:
        try:
            self.sock.sendall(piece, socket.MSG_NOSIGNAL)
        except OSError:
            self.outcome.result()  # raises the reason why it stopped reading

    def pull(self) -> bytes:
        """Empty at the end."""
        with contextlib.suppress(OSError):
            if piece := self.sock.recv(PIECE, socket.MSG_WAITALL):
                return piece
        self.outcome.result()
        return b""

    def finish(self) -> object:
        with self.sock:
            self.sock.shutdown(socket.SHUT_RDWR)
            return self.outcome.result()


def broken(error: BrokenStream) -> SetupError:
    return SetupError(f"the transfer broke off: {error}", "try again")


class Pipe:
    """The fleet's end of a `Work`."""

    def __init__(self, node: Peer, give_up: Callable[[], bool]) -> None:
        self.node, self.give_up, self.id = node, give_up, os.urandom(8).hex()
        self.unsent, self.unread = bytearray(), memoryview(b"")

    def ask(self, verb: str, kind: Any, *arguments: object) -> Any:
        return self.node.receive(self.node.send(verb, self.id, *arguments), kind, self.give_up)

    def add(self, data: bytes | bytearray) -> None:
        self.unsent += data
        while len(self.unsent) >= PIECE:
            self.ask("push", None, self.unsent[:PIECE])
            del self.unsent[:PIECE]

    def take(self, size: int) -> bytes:
        """Less only at the end."""
        parts = []
        while size and (unread := self.unread or memoryview(self.ask("pull", bytes))):
            parts.append(unread[:size])
            self.unread, size = unread[size:], size - len(parts[-1])
        return b"".join(parts)

    def finish(self, kind: Any) -> Any:
        """What the work returned."""
        if self.unsent:
            self.ask("push", None, self.unsent)
        return self.ask("finish", kind)


@contextlib.contextmanager
def opened(node: Peer, give_up: Callable[[], bool], verb: str, *arguments: object) -> Iterator[Pipe]:
    """The body must `finish` it. After an error the node's work is cut off."""
    pipe = Pipe(node, give_up)
    try:
        node.ask(verb, None, pipe.id, *arguments)
        yield pipe
    except BaseException as error:
        with contextlib.suppress(FumehoodError):
            pending = node.send("finish", pipe.id)  # sent even if there is no waiting for it
            node.receive(pending, Any, give_up)
        if isinstance(error, BrokenStream):
            raise broken(error) from None
        raise


class PipeStream(Stream):
    """A tree's entries on a pipe."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe, self.unsent, self.owed, self.unread = pipe, bytearray(), 0, 0

    def flush(self) -> None:
        self.pipe.add(self.unsent)
        self.unsent.clear()

    def read(self, size: int) -> bytes:
        if len(data := self.pipe.take(size)) < size:
            raise BrokenStream("it ended early")
        return data
