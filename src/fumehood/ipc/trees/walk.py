"""Reads a tree that someone else may be changing. No link is followed, and nothing can make it block."""

from __future__ import annotations

import errno
import os
import stat

from fumehood.ipc.trees.entries import (
    CHANGED,
    CHUNK,
    FILE,
    FOLDER,
    HIDDEN,
    LINK,
    MAX_DEPTH,
    MAX_PATH,
    OTHER,
    SPECIAL,
    TOO_DEEP,
    Entry,
    beneath,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterator

READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY  # safe whatever has taken a file's place
KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}
MAX_NAME = 255
# How far a walk goes with a file: it looks at it, also tries to open it, or also reads it.
LOOK, OPEN, READ = range(3)


class Walk:
    """`top` is the tree's absolute path, with no link in it, as are the paths in `hidden` and `stand_ins`.

    Those are links that stand in for files, and `open_stand_in` opens the file behind one.
    """

    def __init__(
        self,
        top: bytes,
        hidden: Container[bytes],
        effort: int = READ,
        stand_ins: Container[bytes] = (),
        open_stand_in: Callable[[bytes], int] | None = None,
    ) -> None:
        self.top, self.hidden, self.effort = top, hidden, effort
        self.stand_ins, self.open_stand_in = stand_ins, open_stand_in

    def entries(self, parent: int, name: bytes, depth: int = -1, path: bytes = b"") -> Iterator[Entry]:
        """Each folder comes just before what is in it. A negative depth is no limit."""
        entry, fd, whole = Entry(OTHER, path), -1, beneath(self.top, path)
        try:
            try:
                entry = describe(path, os.lstat(name, dir_fd=parent))
                if whole in self.hidden:
                    entry.code = HIDDEN
                elif entry.kind == LINK and self.effort and self.open_stand_in and whole in self.stand_ins:
                    entry = self.opened(path, FILE, fd := self.open_stand_in(whole))
                elif entry.kind == LINK:
                    entry.target = os.readlink(name, dir_fd=parent)
                elif entry.kind == OTHER:
                    entry.code = SPECIAL if self.effort else 0
                elif entry.kind == FOLDER and depth and is_too_deep(path):
                    entry.code = TOO_DEEP
                elif depth if entry.kind == FOLDER else self.effort:
                    entry = self.opened(path, entry.kind, fd := os.open(name, READING, dir_fd=parent))
            except OSError as error:
                if not path and entry.kind == OTHER:
                    raise
                if error.errno == errno.ENOENT and path:
                    return  # it has been removed since its folder was listed
                is_swapped = error.errno in (errno.ELOOP, errno.EINVAL, errno.ENXIO)
                entry.code = CHANGED if is_swapped else error.errno or errno.EIO
            yield entry
            if entry.kind == FOLDER and fd >= 0 and not entry.code:
                with os.scandir(fd) as listing:
                    for item in listing:
                        inner = os.fsencode(item.name)
                        yield from self.entries(fd, inner, depth - 1, beneath(path, inner))
        finally:
            if fd >= 0:
                os.close(fd)

    def opened(self, path: bytes, kind: bytes, fd: int) -> Entry:
        entry = describe(path, os.fstat(fd))
        if entry.kind != kind:
            entry.code = CHANGED
        elif kind == FILE and self.effort == READ:
            # The files of /proc and /sys claim a size that they do not have.
            first = read_chunk(fd, CHUNK)
            if len(first) < CHUNK:
                entry.size, entry.content = len(first), [first]
            elif entry.size >= CHUNK:
                entry.content = content(fd, first, entry.size)
            else:
                entry.code = CHANGED
        return entry


def is_too_deep(folder: bytes) -> bool:
    return folder.count(b"/") + 1 >= MAX_DEPTH or len(folder) + 1 + MAX_NAME > MAX_PATH


def describe(path: bytes, found: os.stat_result) -> Entry:
    kind = KINDS.get(stat.S_IFMT(found.st_mode), OTHER)
    return Entry(
        kind,
        path,
        mode=stat.S_IMODE(found.st_mode),
        mtime_ns=found.st_mtime_ns,
        size=found.st_size if kind == FILE else 0,
        identity=(found.st_dev, found.st_ino),
    )


def read_chunk(fd: int, size: int) -> bytes:
    """Less only at the end of the file."""
    parts = []
    while size and (part := os.read(fd, size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def content(fd: int, chunk: bytes, size: int) -> Iterator[bytes]:
    """A file that grows is read to the size that it had."""
    while chunk:
        yield chunk
        size -= len(chunk)
        chunk = read_chunk(fd, min(size, CHUNK))
    if size:
        raise OSError(CHANGED, "a file shrank while it was read")
