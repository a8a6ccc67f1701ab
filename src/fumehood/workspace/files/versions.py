"""One version of a small file or symlink, read and written without following a link."""

import os
import re
import stat
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files import TICK_NS
from fumehood.workspace.files.tree import closing

MAX_CONTENT = 64 << 20
SECOND = 10**9
Stamp = tuple[int, ...]  # differs once the file has been changed or replaced


class Version(NamedTuple):
    mode: int  # with the type
    content: bytes  # or a symlink's target
    is_whole: bool = True  # False if too large to read; `content` is then random, and equals no other

    @property
    def git_mode(self) -> int:
        return stat.S_IFLNK if stat.S_ISLNK(self.mode) else 0o100755 if self.mode & 0o100 else 0o100644


def digest(version: Version | None) -> str:
    return f"{version.git_mode:o}:{sha256(version.content).hexdigest()}" if version else ""


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns % (1 << 63), found.st_ctime_ns


def stamp(path: str) -> Stamp:
    """Empty if nothing is there."""
    try:
        return stamp_of(os.lstat(path))
    except OSError:
        return ()


def is_racy(ctime: int, read_at: int) -> bool:
    """Whether a write after the reading could get the very same time. Some disks keep whole seconds."""
    return ctime >= read_at - (TICK_NS if ctime % SECOND else 2 * SECOND)


def stamps_beneath(top: str, most: int, left_out: str = "") -> dict[str, Stamp]:
    """Of the files and symlinks, by their paths. A symlink that was swapped in can only mislead a listing."""
    found, todo, is_left_out = {}, [top], re.compile(left_out).fullmatch
    for folder in todo:
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    todo.append(entry.path)
                elif not is_left_out(entry.name) and (entry.is_symlink() or entry.is_file()):
                    found[entry.path] = stamp(entry.path)
                if len(found) + len(todo) > most:
                    raise OverflowError(f"{top} has more than {most:,} entries")
    return found


def read(path: str) -> Version | None:
    """None if there is no file or symlink."""
    try:
        place = open_exactly(path, os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with closing(place):
        return read_open(place)


def read_open(place: int) -> Version | None:
    """From an O_PATH descriptor."""
    found = os.fstat(place)
    if stat.S_ISLNK(found.st_mode):
        return Version(found.st_mode, os.readlink(b"", dir_fd=place))
    if not stat.S_ISREG(found.st_mode):
        return None
    if found.st_size > MAX_CONTENT:
        return Version(found.st_mode, os.urandom(16), is_whole=False)
    with open(f"/proc/self/fd/{place}", "rb") as file:
        return Version(found.st_mode, file.read(found.st_size + 1))


def replace(path: str, version: Version | None) -> None:
    """In one step, making the folders on the way."""
    folder, name = os.path.split(path)
    with closing(_open_folder(folder)) as at:
        if version is None:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=at)
            return
        spare = f".fumehood-{os.urandom(6).hex()}"
        try:
            create(spare, version, at)
            os.rename(spare, name, src_dir_fd=at, dst_dir_fd=at)
        except OSError:
            with suppress(OSError):
                os.unlink(spare, dir_fd=at)
            raise


def create(path: str, version: Version, at: int | None = None) -> None:
    if stat.S_ISLNK(version.mode):
        return os.symlink(version.content, path, dir_fd=at)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at), "wb") as file:
        file.write(version.content)
        os.fchmod(file.fileno(), version.mode & 0o777)
    return None


def overwrite(path: str, version: Version) -> None:
    """In place. A rename would take away the mask that any sandbox has on the file."""
    with closing(open_exactly(path)) as place:
        found = os.fstat(place)
        if not stat.S_ISREG(found.st_mode):
            raise FileNotFoundError(2, "no longer a regular file", path)
        with open(f"/proc/self/fd/{place}", "r+b", buffering=0) as file:
            if len(version.content) > found.st_size:  # so that a full disk leaves the old content whole
                _reserve(file.fileno(), len(version.content))
            rest = memoryview(version.content)
            while rest:
                rest = rest[file.write(rest) or 0 :]
            file.truncate()
            if (found.st_mode ^ version.mode) & 0o100:
                readable = found.st_mode & 0o666
                os.fchmod(file.fileno(), readable | (readable >> 2 & 0o111) * bool(version.mode & 0o100))


def _reserve(fd: int, size: int) -> None:
    room = os.fstatvfs(fd)
    if (room.f_bavail if os.geteuid() else room.f_bfree) * room.f_frsize < size and room.f_blocks:
        raise OSError(28, os.strerror(28))


def _open_folder(path: str) -> int:
    try:
        return open_exactly(path, os.O_DIRECTORY)
    except FileNotFoundError:
        above, name = os.path.split(path)
        with closing(_open_folder(above)) as at:
            os.mkdir(name, dir_fd=at)
        return open_exactly(path, os.O_DIRECTORY)
