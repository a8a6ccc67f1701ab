"""Copies the files of a stage, so that comparing the copy finds the same changes. The stage is hostile."""

import errno
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from fumehood.workspace.files import attributes, durable, nofollow
from fumehood.workspace.files.tree import FOLDER, READING, Entry, Found, closing, entry_of, open_beneath, walk
from fumehood.workspace.staging import RESTORED
from fumehood.workspace.staging.changes import StageStart, is_opaque, is_whiteout
from fumehood.workspace.staging.copy import copy_content
from fumehood.workspace.staging.originals import Original, inode_of

NO_INODE = (0, 0)


class Clone:
    """`source` and `target` are open folders. The target is private, so paths in it are safe to use.

    A stage knows its unchanged and its moved files by their inodes, so `translated` gives it the new ones.
    """

    is_live = False

    def __init__(self, source: int, target: int, start: StageStart, modes: Mapping[int, int]) -> None:
        """`modes` are the true ones, by inode, of what was opened up to be read."""
        self.source, self.target, self.start, self.modes = source, target, start, modes
        self.identities: dict[tuple[int, ...], tuple[int, ...]] = {}  # from each file's to its copy's
        self.skip = set[str]()
        self._inodes: dict[tuple[int, int], tuple[int, int]] = {}
        self._follows_inodes = any(one.inode for one in start.originals.values())
        self._folders: dict[str, tuple[os.stat_result, attributes.Attributes]] = {}

    def fill(self) -> None:
        attributes.write(self.target, {}, 0o700)  # whatever the state folder passes on
        for found in walk(self.source, self.skip, live=self.is_live):
            self.add(found)

    def finish(self) -> None:
        """Gives the folders their modes and times, after which some cannot be written."""
        for path in sorted(self._folders, reverse=True):
            with closing(os.open(path, FOLDER, dir_fd=self.target)) as fd:
                self._finish(fd, *self._folders[path])

    def add(self, found: Found) -> None:
        path, status = found.path, found.status
        if found.entry.kind == "dir":
            return self._folder(found)
        if found.entry.kind == "file":
            return self._file(found)
        if found.entry.target is not None:
            os.symlink(found.entry.target, path, dir_fd=self.target)
        elif is_whiteout(status):
            return os.mknod(path, stat.S_IFCHR, 0, dir_fd=self.target)
        elif stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENAMETOOLONG, "folders are nested too deeply", path[:80])
        else:
            os.mknod(path, status.st_mode, dir_fd=self.target)
            os.chmod(path, status.st_mode & 0o777, dir_fd=self.target)
        times = status.st_atime_ns, status.st_mtime_ns
        os.utime(path, ns=times, dir_fd=self.target, follow_symlinks=False)
        self.identities[found.entry.identity] = entry_of(os.lstat(path, dir_fd=self.target)).identity
        return None

    def _folder(self, found: Found) -> None:
        with closing(open_beneath(self.source, found.path, FOLDER)) as source:
            carried, opaque, inode = attributes.read(source), is_opaque(source), inode_of(source)
        os.mkdir(found.path, 0o700, dir_fd=self.target)
        self._folders[found.path] = found.status, carried
        with closing(os.open(found.path, FOLDER, dir_fd=self.target)) as fd:
            if opaque:
                os.setxattr(fd, "user.overlay.opaque", b"y")
            self._inodes[inode] = inode_of(fd)

    def _file(self, found: Found) -> None:
        with closing(os.open(found.name, READING, dir_fd=found.folder)) as source:
            if not stat.S_ISREG(os.fstat(source).st_mode):
                raise FileNotFoundError(errno.ENOENT, "no longer a regular file", found.path)
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            with closing(os.open(found.path, flags, 0o600, dir_fd=self.target)) as fd:
                status = os.fstat(source)
                if not nofollow.reflink(source, fd):
                    status, _ = copy_content(source, fd)
                self._finish(fd, status, attributes.read(source))
                self.identities[entry_of(status).identity] = entry_of(os.fstat(fd)).identity
                if self._follows_inodes:
                    self._inodes[inode_of(source)] = inode_of(fd)

    def _finish(self, fd: int, status: os.stat_result, carried: attributes.Attributes) -> None:
        attributes.write(fd, carried, self.modes.get(status.st_ino, stat.S_IMODE(status.st_mode)))
        with suppress(OverflowError):
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))

    def translated(self) -> tuple[dict[str, tuple[int, ...]], dict[str, Original]]:
        """The start's `copies` and `originals`, for the clone."""
        return translate(self.start, self.identities, self._inodes)


def translate(
    start: StageStart,
    identities: Mapping[tuple[int, ...], tuple[int, ...]],
    inodes: Mapping[tuple[int, int], tuple[int, int]],
) -> tuple[dict[str, tuple[int, ...]], dict[str, Original]]:
    """Both tables lead from each of the stage's files to its copy."""
    # A file that was renamed has a new ctime. Its copy's identity then must not match in full either.
    renamed = {old[1:4]: (*new[:4], 0) for old, new in identities.items()}
    copies = {path: identities.get(same) or renamed.get(same[1:4], ()) for path, same in start.copies.items()}
    originals = {
        path: replace(one, inode=inodes.get(one.inode, NO_INODE)) if one.inode else one
        for path, one in start.originals.items()
    }
    return copies, originals


def copy_notes(source: str, target: str, *more: str) -> None:
    """What else `apply` reads in a stage's folder: git configs' bases, and what a failed apply restored."""
    for name in os.listdir(source):
        if re.fullmatch("config-[0-9a-f]+", name) or name in (RESTORED, *more):
            with open(f"{source}/{name}", "rb") as file:
                durable.write(f"{target}/{name}", file.read())


def is_closed(entry: Entry) -> bool:
    """Whether its owner cannot read it."""
    needed = {"dir": 0o500, "file": 0o400}.get(entry.kind, 0)
    return entry.mode & needed != needed
