"""What a snapshot knows of each entry in a folder, and how it reads a folder that a workload has filled."""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Self

import msgspec

from fumehood.kernel.mount import RESOLVE_NO_SYMLINKS, open_exactly
from fumehood.workspace.files import attributes
from fumehood.workspace.files.tree import READING, Found, ancestors, closing, walk
from fumehood.workspace.staging.changes import is_opaque, is_whiteout

CONTAINED = RESOLVE_NO_SYMLINKS | 0x8  # and RESOLVE_BENEATH
MAX_TIME = (1 << 63) - 1  # a workload can set a time that fits no stored integer


class Item(msgspec.Struct, array_like=True, gc=False):
    mode: int  # with its type; a character device is a whiteout
    size: int = 0
    mtime: int | None = None
    ctime: int = 0
    inode: int = 0
    is_linked: bool = False  # other names may have the same inode
    target: bytes = b""  # of a symlink
    attributes: dict[bytes, bytes] = {}
    is_opaque: bool = False
    generation: int = 0  # of the inode, in a stage
    source: str = ""  # of the content: a pack's ID, or else the folder that has the file at the same path
    pieces: tuple[tuple[int, int, int], ...] | None = None  # offset in the file, length, offset in the pack

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_whiteout(self) -> bool:
        return stat.S_ISCHR(self.mode)

    @property
    def identity(self) -> tuple[int, ...]:
        """As `tree.entry_of` had it."""
        return self.mode, self.inode, self.size, (self.mtime or 0) % (1 << 63), self.ctime


Listing = dict[str, Item]  # by path; "" is the top


def item_of(status: os.stat_result, mode: int | None = None) -> Item:
    """Without what takes further calls to find out."""
    is_folder = stat.S_ISDIR(status.st_mode)
    return Item(
        status.st_mode if mode is None else mode,
        0 if is_folder else status.st_size,
        max(-MAX_TIME, min(status.st_mtime_ns, MAX_TIME)),
        status.st_ctime_ns,
        status.st_ino,
        not is_folder and status.st_nlink > 1,
    )


def is_saved(status: os.stat_result) -> bool:
    """A socket is of no use without its process."""
    kind = stat.S_IFMT(status.st_mode)
    return kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO) or is_whiteout(status)


def data_ranges(fd: int, status: os.stat_result) -> Iterator[tuple[int, int]]:
    """The offset and length of each part of a file that is not a hole."""
    size, at = status.st_size, 0
    if status.st_blocks * 512 >= size:
        yield from [(0, size)] * bool(size)
        return
    while at < size:
        try:
            start = os.lseek(fd, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        at = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        if at <= start:
            return
        yield start, at - start


def attributes_of(fd: int) -> attributes.Attributes:
    """Quick for the many files that have none."""
    with suppress(OSError):
        if not os.listxattr(fd):
            return {}
    return attributes.read(fd)


class Tree:
    """A folder in which no link is followed. What is closed to its owner is opened up, until `close`."""

    def __init__(self, top: int) -> None:
        """Takes the descriptor over."""
        self.top = top
        self.widened: dict[str, int] = {}  # the true modes, by path
        self._by_inode: dict[int, int] = {}
        self._holder = ("", -1)  # the folder that was last looked in

    @classmethod
    def at(cls, path: str, root: int | None = None) -> Self:
        """With `root`, the path is inside a sandbox."""
        if root is None:
            return cls(open_exactly(path, os.O_DIRECTORY))
        return cls(open_exactly("." + path, os.O_DIRECTORY, root, CONTAINED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.forget_holder()
        with closing(self.top):
            for path in sorted(self.widened, reverse=True):
                with suppress(FileNotFoundError, NotADirectoryError), closing(self._place(path)) as fd:
                    os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(self.widened[path]))

    def _place(self, path: str) -> int:
        return open_exactly(path, 0, self.top, CONTAINED) if path else os.dup(self.top)

    def widen(self, path: str, for_folders: int = 0o500) -> None:
        with closing(self._place(path)) as fd:
            status = os.fstat(fd)
            needed = for_folders if stat.S_ISDIR(status.st_mode) else 0o400
            if status.st_mode & needed != needed:
                self.widened.setdefault(path, self._by_inode.setdefault(status.st_ino, status.st_mode))
                os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(status.st_mode) | needed)

    def open(self, path: str, flags: int = READING) -> int:
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            at, name = self.holder(path)
            return os.open(name, flags, dir_fd=at)
        except PermissionError:
            for step in ("", *reversed([path, *ancestors(path)])):
                self.widen(step)
        at, name = self.holder(path)
        return os.open(name, flags, dir_fd=at)

    def status(self, path: str) -> os.stat_result:
        with suppress(PermissionError):
            at, name = self.holder(path)
            return os.lstat(name, dir_fd=at)
        with closing(self.open(path, os.O_PATH)) as fd:
            return os.fstat(fd)

    def holder(self, path: str) -> tuple[int, str]:
        """The folder that has the path, which stays open until the next call, and the path's name in it."""
        above, _, name = path.rpartition("/")
        if not above:
            return self.top, name or "."
        if self._holder[0] != above:
            self.forget_holder()
            self._holder = above, open_exactly(above, os.O_DIRECTORY, self.top, CONTAINED)
        return self._holder[1], name

    def forget_holder(self) -> None:
        (_, fd), self._holder = self._holder, ("", -1)
        if fd >= 0:
            os.close(fd)

    def open_folder(self, path: str) -> int:
        """So that it can be searched, too."""
        fd = self.open(path, os.O_RDONLY | os.O_DIRECTORY)
        if not os.fstat(fd).st_mode & 0o100:
            self.widen(path)
        return fd

    def item(self, status: os.stat_result) -> Item:
        return item_of(status, self._by_inode.get(status.st_ino))

    def walk(self, skip: Collection[str] = ()) -> Iterator[Found]:
        self.widen("")
        for found in walk(self.top, set(skip), live=False):
            if found.entry.kind == "dir" and found.entry.mode & 0o500 != 0o500:
                self.widen(found.path)
            elif found.entry.kind != "dir" and stat.S_ISDIR(found.status.st_mode):
                raise OSError(errno.ENAMETOOLONG, "folders are nested too deeply", found.path[:80])
            if is_saved(found.status):
                yield found

    def describe(self, path: str, item: Item) -> Item:
        """Adds what the status does not tell."""
        if stat.S_ISLNK(item.mode):
            with closing(self.open(path, os.O_PATH)) as fd:
                item.target = os.readlink(b"", dir_fd=fd)
        elif item.is_folder or item.is_file:
            with closing(self.open(path)) as fd:
                item.attributes, item.is_opaque = attributes_of(fd), item.is_folder and is_opaque(fd)
        return item
