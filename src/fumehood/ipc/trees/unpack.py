"""Writes untrusted entries beneath one path, while someone else may be changing what is there.

Each folder is opened by one name from the folder above it, and never through a link. A file is written
under a temporary name and renamed into place, so no link or hard link that was there is written through.
"""

from __future__ import annotations

import errno
import os
import stat

from fumehood.ipc.trees.entries import (
    CHUNK,
    FILE,
    FOLDER,
    GUARDED,
    ITSELF,
    LINK,
    SPECIAL,
    BrokenStream,
    Entry,
    beneath,
    is_well_formed,
    is_within,
)
from fumehood.ipc.trees.walk import READING

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator

ENTERING = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY
ZEROS = bytes(CHUNK)
# With these, the next entry would fail too. Any other error is one entry's own.
FATAL = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class OpenFolder:
    def __init__(self, name: bytes, path: bytes, fd: int, is_new: bool) -> None:
        self.name, self.path, self.fd, self.is_new = name, path, fd, is_new
        self.mtime_ns: int | None = None  # to be set once it is full


class Unpacker:
    """`top` is absolute, with no link in it. The folders above it are made if need be.

    Modes are limited to `most_mode` and by the umask. Nothing is written at or beneath the `guarded` paths.
    `open_in_place` opens a file that cannot be replaced, by its path. Without it, that is an error.
    """

    def __init__(
        self,
        top: bytes,
        most_mode: int,
        guarded: Container[bytes] = (),
        open_in_place: Callable[[bytes], int] | None = None,
    ) -> None:
        self.top, self.most_mode, self.guarded, self.open_in_place = top, most_mode, guarded, open_in_place
        self.way: list[OpenFolder] = []  # from the root to the latest folder
        self.identity: tuple[int, int] | None = None  # of the top, if it is a folder

    def unpack(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yields each entry once it is written, or with the code for why not. The top's failure is raised.

        What lies beneath a folder that could not be written is not yielded.
        """
        self.way = [OpenFolder(b"", b"", os.open("/", ENTERING), False)]
        failed = None
        try:
            for entry in entries:
                if not is_well_formed(entry):
                    raise BrokenStream("an entry is malformed")
                if failed and is_within(entry.path, failed):
                    continue
                try:
                    if not entry.code:
                        self.write(entry)
                except OSError as error:
                    if error.errno in FATAL or not entry.path:
                        raise
                    entry.code = error.errno or errno.EIO
                if entry.code and entry.kind == FOLDER:
                    failed = entry.path
                yield entry
            while len(self.way) > 1:
                self.leave()
        finally:
            while self.way:
                os.close(self.way.pop().fd)

    def write(self, entry: Entry) -> None:
        path = beneath(self.top, entry.path)
        *above, name = path.split(b"/")[1:]
        if entry.kind == FOLDER:
            return self.write_folder(entry, [*above, name or b"."])
        parent = self.enter(above)
        if path in self.guarded:
            raise OSError(GUARDED, "guarded")
        if entry.kind not in (FILE, LINK):
            raise OSError(SPECIAL, "special")
        mode = entry.mode & self.most_mode
        try:
            old = os.lstat(name or b".", dir_fd=parent).st_mode
        except FileNotFoundError:
            old = 0
        if stat.S_ISREG(old):  # a private file stays private
            mode &= 0o700 | (0o070 if old & 0o070 else 0) | (0o007 if old & 0o007 else 0)
        elif old and not stat.S_ISLNK(old):
            raise OSError(errno.EISDIR if stat.S_ISDIR(old) else SPECIAL, "not a file")
        temporary = temporary_name()
        try:
            self.replace(entry, parent, temporary, name, mode, path if old else b"")
        except BaseException:
            discard(temporary, parent)
            raise

    def replace(
        self, entry: Entry, parent: int, temporary: bytes, name: bytes, mode: int, old: bytes
    ) -> None:
        """`old` is the path of what is there already, if anything is."""
        in_place = self.open_in_place if old and entry.kind == FILE else None
        if entry.kind == LINK:
            os.symlink(entry.target, temporary, dir_fd=parent)
        else:
            try:
                fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
            except OSError as error:
                if not in_place or error.errno not in (errno.EROFS, errno.EACCES):
                    raise
                return fill(in_place(old), entry.content or ())  # it was granted without its folder
            fill(fd, entry.content or ())
        set_time(temporary, parent, entry.mtime_ns)
        try:
            os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError as error:
            if not in_place or error.errno != errno.EBUSY:
                raise
            with open(os.open(temporary, READING, dir_fd=parent), "rb") as new:  # a guarded file is a mount
                fill(in_place(old), iter(lambda: new.read(CHUNK), b""))
            discard(temporary, parent)

    def write_folder(self, entry: Entry, names: list[bytes]) -> None:
        if entry.identity == self.identity:
            raise OSError(ITSELF, "the copy itself")
        # The owner keeps every right, or the folder could not be filled.
        found = os.fstat(self.enter(names, entry.mode & self.most_mode | 0o700))
        if self.way[-1].is_new:
            self.way[-1].mtime_ns = entry.mtime_ns
        if not entry.path:
            self.identity = found.st_dev, found.st_ino
            if entry.identity == self.identity:
                raise OSError(ITSELF, "the copy itself")

    def enter(self, names: list[bytes], mode: int = 0o777) -> int:
        """Opens a folder by its names from the root, and makes what is missing. `mode` is for the last."""
        shared = 0
        while shared < min(len(names), len(self.way) - 1) and self.way[shared + 1].name == names[shared]:
            shared += 1
        while len(self.way) > shared + 1:
            self.leave()
        for count, name in enumerate(names[shared:], shared + 1):
            parent, path, is_new = self.way[-1].fd, self.way[-1].path + b"/" + name, False
            if path in self.guarded:
                raise OSError(GUARDED, "guarded")
            try:
                fd = os.open(name, ENTERING, dir_fd=parent)
            except FileNotFoundError:
                try:
                    os.mkdir(name, mode if count == len(names) else 0o777, dir_fd=parent)
                    is_new = True
                except FileExistsError:
                    pass  # someone else has just made it
                fd = os.open(name, ENTERING, dir_fd=parent)
            self.way.append(OpenFolder(name, path, fd, is_new))
        return self.way[-1].fd

    def leave(self) -> None:
        folder = self.way.pop()
        os.close(folder.fd)
        if folder.mtime_ns is not None:
            set_time(folder.name, self.way[-1].fd, folder.mtime_ns)


def temporary_name() -> bytes:
    return b".fumehood-%s.part" % os.urandom(6).hex().encode()


def fill(fd: int, content: Iterable[bytes]) -> None:
    """Closes the file. Long runs of zeros become holes, so a sparse file stays sparse."""
    with open(fd, "wb", 65536) as file:
        has_holes = False
        for chunk in content:
            if chunk == ZEROS:
                file.seek(CHUNK, os.SEEK_CUR)
                has_holes = True
            else:
                file.write(chunk)
        if has_holes:
            file.truncate()


def set_time(name: bytes, parent: int, mtime_ns: int) -> None:
    try:  # noqa: SIM105
        os.utime(name, ns=(mtime_ns, mtime_ns), dir_fd=parent, follow_symlinks=False)
    except (FileNotFoundError, PermissionError):
        pass  # someone has moved it, or this file system does not let its users set times


def discard(name: bytes, parent: int) -> None:
    try:  # noqa: SIM105
        os.unlink(name, dir_fd=parent)
    except OSError:
        pass  # it was never made, and the error that matters is another
