"""A command's standard input, when that is no terminal. Only what the command reads is consumed."""

import contextlib
import fcntl
import os
import select
import signal
import stat
import struct
import threading
import time

from fumehood.cli.streams.sources import CHUNK, source_of
from fumehood.kernel.pipes import unread

MAX_COPY = 64 << 20  # bytes of a file that are copied into memory; a larger one goes through a pipe
GROWTH_SECONDS = 0.25  # how often a file is looked at, for `tail -f`
SMALL_READ = 512
REFILL_BELOW = CHUNK // 4  # bytes in the pipe; a refill needs a copy, unless the pipe is empty
F_SETOWN_EX, F_OWNER_TID = 15, 0


class Feed:
    """No input: the command gets the sandbox's /dev/null."""

    fd: int | None = None  # the command's end

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_closed = False

    def run(self) -> None:
        """On a thread of its own, while the command runs."""

    def close(self) -> None:
        """When the command has ended: leaves the input where the command left it."""
        with self.lock:
            self.is_closed = True
            self.consume()

    def consume(self) -> int:
        return 0


class PipeFeed(Feed):
    """The command's pipe holds a copy of the input's next bytes. What leaves it is then consumed."""

    fd: int

    def __init__(self, fd: int) -> None:
        super().__init__()
        self.source = source_of(fd)
        self.fd, self.writer = os.pipe()
        self.offered = 0  # bytes that are in the pipe, and not yet consumed from the source

    def consume(self) -> int:
        taken = max(self.offered - unread(self.fd), 0)  # the command can write to its own input
        self.source.consume(taken)
        self.offered -= taken
        return taken

    def run(self) -> None:
        from fumehood.kernel.process import signals  # late, as ctypes is slow to load

        # poll tells a writer only when a full pipe gains room. SIGIO tells it of every read.
        reads = signals(signal.SIGIO)
        fcntl.fcntl(self.writer, F_SETOWN_EX, struct.pack("ii", F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(self.writer, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        events = select.epoll()
        events.register(reads, select.EPOLLIN)
        with contextlib.suppress(PermissionError):  # a file, which is always ready
            events.register(self.source.fd, select.EPOLLIN | select.EPOLLET)
        while True:
            with self.lock:
                if self.is_closed:
                    return
                taken = self.consume()
                if self.offered < REFILL_BELOW:
                    if (size := self.source.offer(self.writer, self.offered)) is None:
                        return os.close(self.writer)
                    self.offered += size
            if 0 < taken < SMALL_READ < self.offered:  # a shell reads byte by byte
                time.sleep(0.002)
            events.poll()
            with contextlib.suppress(BlockingIOError):
                os.read(reads, 4096)


class FileFeed(Feed):
    """A private copy of the rest of a file, as programs seek: `head -n 1` gives back what it read ahead."""

    fd: int

    def __init__(self, fd: int) -> None:
        from fumehood.kernel.memfd import memfd_create

        super().__init__()
        self.file = fd
        self.start = os.lseek(fd, 0, os.SEEK_CUR)
        self.size = 0
        self.writer = memfd_create("stdin")
        try:
            self.copy()
            os.fchmod(self.writer, 0o400)
            self.fd = os.open(f"/proc/self/fd/{self.writer}", os.O_RDONLY)
        except OSError:
            os.close(self.writer)
            raise

    def copy(self) -> None:
        while data := os.pread(self.file, 16 * CHUNK, self.start + self.size):
            self.size += os.pwrite(self.writer, data, self.size)
            if self.size > MAX_COPY:
                return

    def run(self) -> None:
        with contextlib.suppress(OSError):
            while self.size <= MAX_COPY and not self.is_closed:
                time.sleep(GROWTH_SECONDS)
                self.copy()

    def consume(self) -> int:
        # Untouched if nothing was read, as another process may be reading the file too.
        if taken := os.lseek(self.fd, 0, os.SEEK_CUR):
            with contextlib.suppress(OSError, OverflowError):
                os.lseek(self.file, self.start + taken, os.SEEK_SET)
        return taken


def feed_from(fd: int) -> Feed:
    file = os.fstat(fd)
    if stat.S_ISCHR(file.st_mode) and file.st_rdev == os.makedev(1, 3):
        return Feed()
    if stat.S_ISREG(file.st_mode):
        with contextlib.suppress(OSError):
            # The kernel's own files claim to be empty, and may have no end.
            is_sized = file.st_size or file.st_dev != os.stat("/proc").st_dev
            if is_sized and file.st_size - os.lseek(fd, 0, os.SEEK_CUR) <= MAX_COPY:
                return FileFeed(fd)
    return PipeFeed(fd)
