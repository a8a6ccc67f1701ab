"""The host's workspace, reached through descriptors one name at a time, so that no symlink is followed."""

import errno
import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fumehood.workspace.files.tree import FOLDER, MISSING, READING, Entry, closing, entry_of

BLOCK = 1024 * 1024
FICLONE = 0x40049409


@contextmanager
def folder(top: str, path: str = "") -> Iterator[int]:
    """Opens `path` beneath `top`, which has no symlink in it either."""
    fd = os.open("/", os.O_PATH)
    try:
        for name in filter(None, f"{top}/{path}".split("/")):
            if name == "..":
                raise OSError(errno.EINVAL, "the path leaves the workspace", path)
            above, fd = fd, os.open(name, FOLDER | os.O_PATH, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


@contextmanager
def holder(top: str, path: str) -> Iterator[tuple[int, str]]:
    """Opens the folder that holds `path`, and gives the path's name in it."""
    above, name = os.path.split(path)
    with folder(top, above) as at:
        yield at, name


def reopened(at: int) -> closing:
    """A descriptor from `folder` only names the place. This one can list, flush and change the folder."""
    return closing(os.open(".", FOLDER, dir_fd=at))


def status(at: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=at)
    except FileNotFoundError:
        return None


def look(top: str, path: str) -> tuple[os.stat_result, str | None] | None:
    """What is at the path, with a symlink's target. Nothing is beneath a file or a symlink."""
    try:
        with holder(top, path) as (at, name):
            found = os.lstat(name, dir_fd=at)
            return found, os.readlink(name, dir_fd=at) if stat.S_ISLNK(found.st_mode) else None
    except MISSING:
        return None


def entry(top: str, path: str) -> Entry | None:
    there = look(top, path)
    return there and entry_of(*there)


def open_file(top: str, path: str) -> int:
    with holder(top, path) as (at, name):
        return os.open(name, READING, dir_fd=at)


def names(at: int) -> list[str]:
    with reopened(at) as fd:
        return sorted(os.listdir(fd))


def set_mode(at: int, mode: int) -> None:
    os.chmod(f"/proc/self/fd/{at}", mode)  # fchmod does not take an O_PATH descriptor


def fingerprint(at: int, name: str) -> str:
    """Changes when the entry, or anything beneath it, is edited, but not when it is renamed. "" if absent."""
    found = status(at, name)
    if found is None:
        return ""
    if not stat.S_ISDIR(found.st_mode):
        return f"{found.st_ino}:{found.st_mode}:{found.st_size}:{found.st_mtime_ns}"
    with closing(os.open(name, FOLDER, dir_fd=at)) as fd:
        beneath = [(inner, fingerprint(fd, inner)) for inner in names(fd)]
    return f"{found.st_ino}:{hashlib.sha256(ascii(beneath).encode()).hexdigest()}"


def remove(at: int, name: str) -> None:
    """Removes the entry, if it is there, and all beneath it."""
    found = status(at, name)
    if found and stat.S_ISDIR(found.st_mode):
        with closing(os.open(name, FOLDER | os.O_PATH, dir_fd=at)) as fd:
            if found.st_mode & 0o700 != 0o700:
                set_mode(fd, 0o700)
            for inner in names(fd):
                remove(fd, inner)
        os.rmdir(name, dir_fd=at)
    elif found:
        os.unlink(name, dir_fd=at)


def reflink(source: int, target: int) -> bool:
    """Makes the target share the source's blocks. False where the disk cannot."""
    with suppress(OSError):
        fcntl.ioctl(target, FICLONE, source)
        return True
    return False


def content_hash(fd: int, copy_to: int | None = None) -> str:
    """Covers the size and each block that is not all zeros, so that a vast sparse file costs nothing."""
    size, at = os.fstat(fd).st_size, 0
    digest = hashlib.sha256(b"%d\n" % size)
    while at < size:
        try:
            at = os.lseek(fd, at, os.SEEK_DATA) // BLOCK * BLOCK
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        block = os.pread(fd, BLOCK, at)
        if len(block) != min(BLOCK, size - at):
            raise OSError(errno.EIO, "the file changed while it was read")
        if block != bytes(len(block)):
            digest.update(b"%d\n" % at + block)
            written = 0
            while copy_to is not None and written < len(block):
                written += os.pwrite(copy_to, block[written:], at + written)
        at += BLOCK
    if copy_to is not None:
        os.ftruncate(copy_to, size)
    return digest.hexdigest()
