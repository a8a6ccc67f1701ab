"""Staging by copy. Files share their blocks with the host's where the disk has reflinks."""

import errno
import fcntl
import os
import stat
from collections.abc import Mapping

from fumehood.workspace.tree import Entry, Found, closing, entry_of, open_file, walk

FICLONE = 0x40049409


class Copy:
    """`source` and `target` are open folders. The target is private, so paths in it are safe to use."""

    def __init__(self, source: int, target: int) -> None:
        self.source, self.target = source, target
        self.manifest: dict[str, Entry] = {}
        self.copies: dict[str, tuple[int, ...]] = {}  # the identity of each copied file
        self.left_out: list[str] = []

    def fill(self, hidden: Mapping[str, bool]) -> None:
        """`hidden` says of each hidden path whether it is a folder."""
        skip, folders = set(hidden), []
        for found in walk(self.source, skip, live=True):
            if not _may_copy(found):
                skip.add(found.path)
                self.left_out.append(found.path)
                continue
            self.manifest[found.path] = found.entry
            if found.entry.kind == "dir":
                os.mkdir(found.path, 0o700, dir_fd=self.target)
                folders.append(found)
            elif found.entry.kind == "file":
                self._file(found.path)
            elif found.entry.target is not None:
                os.symlink(found.entry.target, found.path, dir_fd=self.target)
            else:
                os.mknod(found.path, found.status.st_mode, dir_fd=self.target)
                self._finish(found.path, found.status)
        for path, is_dir in hidden.items():  # empty, for the masks to lie on
            if path.rpartition("/")[0] in self.manifest or "/" not in path:
                os.mkdir(path, dir_fd=self.target) if is_dir else os.mknod(path, dir_fd=self.target)
        for found in reversed(folders):
            self._finish(found.path, found.status)

    def _file(self, path: str) -> None:
        try:
            source = open_file(self.source, path)
        except FileNotFoundError:  # the host has just removed it
            del self.manifest[path]
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with closing(source), closing(os.open(path, flags, 0o600, dir_fd=self.target)) as target:
            status = os.fstat(source)
            self.manifest[path] = entry_of(status)
            _copy_content(source, target, status.st_size)
            self._finish(path, status)
            self.copies[path] = entry_of(os.fstat(target)).identity

    def _finish(self, path: str, status: os.stat_result) -> None:
        """Times are kept, or build tools would start afresh. Another user's set-ID bits are not."""
        kept = 0o7777 if status.st_uid == os.geteuid() or stat.S_ISDIR(status.st_mode) else 0o777
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=self.target)
        os.chmod(path, status.st_mode & kept, dir_fd=self.target)


def _may_copy(found: Found) -> bool:
    """Only what the workload could have read in place: a copy would belong to it."""
    status = found.status
    if found.entry.kind in ("link", "other"):
        return stat.S_IFMT(status.st_mode) in (stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK)
    needed = os.R_OK | (os.X_OK if found.entry.kind == "dir" else 0)
    if os.geteuid():
        return os.access(found.name, needed, dir_fd=found.folder, effective_ids=True)
    # Root's workload has no capability, so for it the modes count.
    shift = 6 if status.st_uid == 0 else 3 if status.st_gid == os.getegid() else 0
    return status.st_mode >> shift & needed == needed


def _copy_content(source: int, target: int, size: int) -> None:
    try:
        fcntl.ioctl(target, FICLONE, source)
        return
    except OSError:
        os.ftruncate(target, size)
    position = 0
    while position < size:  # holes stay holes
        try:
            position = os.lseek(source, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        length = os.lseek(source, position, os.SEEK_HOLE) - position
        os.lseek(target, position, os.SEEK_SET)
        if not (sent := os.sendfile(target, source, position, length)):
            return
        position += sent
