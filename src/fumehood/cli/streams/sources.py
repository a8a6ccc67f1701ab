"""Input that can be looked at before it is consumed, whatever kind of descriptor it comes from."""

import _socket
import contextlib
import os
import select
import stat

from fumehood.kernel.pipes import tee

CHUNK = 65536  # what a pipe holds by default


class Input:
    """A device, which cannot be looked into: what is read of it is held here."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.held = b""

    def peek(self) -> bytes | None:
        """The next bytes, without waiting. Empty if there are none yet; None at the end."""
        try:
            return self.look() or None
        except BlockingIOError:
            return b""
        except OSError:
            return None

    def consume(self, size: int) -> None:
        """Never waits: another reader may have taken these bytes since."""
        if size:
            with contextlib.suppress(OSError):
                self.skip(size)

    def offer(self, pipe: int, start: int) -> int | None:
        """Writes the next bytes, from `start` on, to a pipe that does not block. None at the end."""
        if (data := self.peek()) is None:
            return None
        try:
            return os.write(pipe, memoryview(data)[start:])
        except BlockingIOError:
            return 0

    def look(self) -> bytes:
        if not self.held:
            if not select.select([self.fd], [], [], 0)[0]:
                raise BlockingIOError
            self.held = os.read(self.fd, CHUNK)
        return self.held

    def skip(self, size: int) -> None:
        self.held = self.held[size:]


class PipeInput(Input):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.copy, self.into = os.pipe()
        self.null = os.open(os.devnull, os.O_WRONLY)

    def offer(self, pipe: int, start: int) -> int | None:
        if not start:
            with contextlib.suppress(OSError):
                return tee(self.fd, pipe, CHUNK) or None
        return super().offer(pipe, start)

    def look(self) -> bytes:
        size = tee(self.fd, self.into, CHUNK)
        return os.read(self.copy, size) if size else b""

    def skip(self, size: int) -> None:
        while size and (moved := os.splice(self.fd, self.null, size, flags=os.SPLICE_F_NONBLOCK)):
            size -= moved


class FileInput(Input):
    def look(self) -> bytes:
        return os.pread(self.fd, CHUNK, os.lseek(self.fd, 0, os.SEEK_CUR))

    def skip(self, size: int) -> None:
        os.lseek(self.fd, size, os.SEEK_CUR)


class SocketInput(Input):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.sock = _socket.socket(fileno=os.dup(fd))

    def look(self) -> bytes:
        return self.held or self.sock.recv(CHUNK, _socket.MSG_PEEK | _socket.MSG_DONTWAIT)

    def skip(self, size: int) -> None:
        if self.sock.type != _socket.SOCK_STREAM:  # a message is taken whole
            self.held = (self.held or self.sock.recv(16 * CHUNK, _socket.MSG_DONTWAIT))[size:]
            return
        while size and (data := self.sock.recv(size, _socket.MSG_DONTWAIT)):
            size -= len(data)


def source_of(fd: int) -> Input:
    mode = os.fstat(fd).st_mode
    if stat.S_ISFIFO(mode):
        return PipeInput(fd)
    if stat.S_ISSOCK(mode):
        return SocketInput(fd)
    if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
        with contextlib.suppress(OSError):  # some files of /proc cannot seek
            os.lseek(fd, 0, os.SEEK_CUR)
            return FileInput(fd)
    return Input(fd)
