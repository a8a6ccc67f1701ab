"""Fills a stage with copies of the workspace's files. Large ones share blocks where the disk has reflinks."""

import errno
import os
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import (
    FOLDER,
    READING,
    Entry,
    Found,
    ancestors,
    closing,
    entry_of,
    open_beneath,
    walk,
)
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.originals import Original, inode_of

MIN_CLONED, MAX_HASHED = 1 << 20, 64 << 20  # bytes; reading a larger clone would undo what it saved
ATTEMPTS = 5  # at what the host is changing right now


class ForeignGroup(Exception):
    """Names a path of the caller's that an overlay could not change: the sandbox maps only one group."""


class Copy:
    """`source` and `target` are open folders. The target is private, so paths in it are safe to use.

    With `lower`, the target is an overlay's upper layer, and those paths are listed but not copied.
    """

    def __init__(self, source: int, target: int, lower: Collection[str] | None = None) -> None:
        self.source, self.target, self.overlay = source, target, lower is not None
        self.manifest: dict[str, Entry] = {}
        self.copies: dict[str, tuple[int, ...]] = {}  # the identity of each copy
        self.originals: dict[str, Original] = {}
        self.left_out: list[str] = []
        self.git_folders: list[str] = []
        self.uncopied = set(lower or ())  # without what is beneath each
        self._lower = set(self.uncopied)
        self._merged = {"", *(above for path in self._lower for above in ancestors(path))}
        self._folders: dict[str, os.stat_result] = {}
        self._skip: set[str] = set()
        self._ids = os.geteuid(), os.getegid()

    def fill(self, hidden: Mapping[str, bool]) -> None:
        """`hidden` says of each hidden path whether it is a folder."""
        attributes.write(self.target, {}, 0o700)  # whatever the state folder passes on
        self._skip.update(hidden)
        self._walk("")
        self._catch_up_with_git()
        for path, is_dir in hidden.items():  # empty, for the masks to lie on
            if "/" not in path or path.rpartition("/")[0] in self._folders:
                os.mkdir(path, dir_fd=self.target) if is_dir else os.mknod(path, dir_fd=self.target)
        self._folders[""] = os.fstat(self.source)
        for path in sorted(self._folders, reverse=True):  # last, or default ACLs would reach the copies
            self._finish_folder(path)

    def _walk(self, start: str) -> bool:
        """Copies what is not yet listed beneath `start`. True if there was any."""
        fresh = False
        for found in walk(self.source, self._skip, live=True, start=start):
            if gitfolder.is_lock(found.path) and found.entry.kind != "dir":
                continue  # the host's git is at work, and a copy of its lock would never go away
            if found.path not in self.manifest:
                fresh = True
                self._add(found)
        return fresh

    def _add(self, found: Found) -> None:
        path, status = found.path, found.status
        if self.overlay and status.st_uid == self._ids[0] and status.st_gid != self._ids[1]:
            raise ForeignGroup(path)
        if path in self._lower or path.rpartition("/")[0] in self._lower:
            self.manifest[path] = found.entry
            self._lower.update([path] if found.entry.kind == "dir" else ())
        elif _may_copy(found):
            self.manifest[path] = found.entry
            self._copy(found)
        elif self.overlay:  # it stays as it is, so the folders above it must let the lower layer show
            self.manifest[path] = found.entry
            self._lower.add(path)
            self.uncopied.add(path)
            self._merged.update(ancestors(path))
        else:
            self._skip.add(path)
            self.left_out.append(path)

    def _copy(self, found: Found) -> None:
        path, status = found.path, found.status
        if found.entry.kind == "dir":
            os.mkdir(path, 0o700, dir_fd=self.target)
            self._folders[path] = status
            return
        if found.entry.kind == "file":
            return self._file(found.folder, found.name, path)
        if found.entry.target is not None:
            os.symlink(found.entry.target, path, dir_fd=self.target)
        else:
            os.mknod(path, status.st_mode, dir_fd=self.target)
            os.chmod(path, status.st_mode & 0o777, dir_fd=self.target)
        times = status.st_atime_ns, status.st_mtime_ns
        os.utime(path, ns=times, dir_fd=self.target, follow_symlinks=False)
        self.copies[path] = entry_of(os.lstat(path, dir_fd=self.target)).identity

    def _file(self, folder: int, name: str, path: str) -> None:
        try:
            source = os.open(name, READING, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            del self.manifest[path]  # the host has just removed it
            return
        with closing(source):
            if not stat.S_ISREG(os.fstat(source).st_mode):
                del self.manifest[path]
                return
            with closing(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.target)) as fd:
                status, digest = copy_content(source, fd)
                self.manifest[path] = entry_of(status)
                self._finish(path, fd, status, attributes.read(source), digest)

    def _finish_folder(self, path: str) -> None:
        carried = {}
        gone = (FileNotFoundError, NotADirectoryError)
        with suppress(*gone), closing(open_beneath(self.source, path, FOLDER)) as source:
            carried = attributes.read(source)
        with closing(os.open(path or ".", FOLDER, dir_fd=self.target)) as fd:
            if self.overlay and path not in self._merged and path.rpartition("/")[0] in self._merged:
                os.setxattr(fd, "user.overlay.opaque", b"y")
            self._finish(path, fd, self._folders[path], carried, "")

    def _finish(
        self, path: str, fd: int, status: os.stat_result, carried: attributes.Attributes, digest: str
    ) -> None:
        """Times are kept, or build tools would start afresh. Another user's set-ID bits are not."""
        is_ours = stat.S_ISDIR(status.st_mode) or status.st_uid == self._ids[0]
        mode = status.st_mode & (0o1777 if not path else 0o7777 if is_ours else 0o777)
        if carried:
            try:
                attributes.write(fd, carried, mode)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
                raise SetupError(
                    f"cannot stage {path or '.'!a}: it has an ACL, and the state folder's disk takes none",
                    "set FUMEHOOD_HOME to a folder on the workspace's disk",
                ) from None
            carried = attributes.read(fd)
        else:
            os.fchmod(fd, mode)
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
        if path:
            owner = None if (ids := (status.st_uid, status.st_gid)) == self._ids else ids
            inode = inode_of(fd) if carried or owner else None
            self.originals[path] = Original(digest, carried, owner, inode)
            self.copies[path] = entry_of(os.fstat(fd)).identity

    def _catch_up_with_git(self) -> None:
        """Copies packed-refs and objects again: the host's git may have added to them during the walk."""
        self.git_folders = [
            folder
            for path in self.manifest
            if path.endswith("/HEAD") and gitfolder.is_inside(path)
            if (folder := path.removesuffix("/HEAD")) + "/objects" in self.manifest
        ]
        for folder in self.git_folders:
            if folder in self._folders:
                self._copy_again(folder, "packed-refs")
            for _ in range(ATTEMPTS):
                if not self._walk(f"{folder}/objects"):
                    break

    def _copy_again(self, folder: str, name: str) -> None:
        """If the host has made or replaced the file since the walk passed it."""
        path = f"{folder}/{name}"
        with suppress(FileNotFoundError), closing(open_beneath(self.source, folder, FOLDER)) as at:
            status = os.lstat(name, dir_fd=at)
            now = Found(path, at, name, status, entry_of(status))
            if path not in self._skip and now.entry.kind == "file" and now.entry != self.manifest.get(path):
                if self.copies.pop(path, None):
                    os.unlink(path, dir_fd=self.target)
                self._add(now)


def _may_copy(found: Found) -> bool:
    """Only what the workload could have read in place: a copy would belong to it."""
    status = found.status
    if found.entry.kind in ("link", "other"):
        return stat.S_IFMT(status.st_mode) in (stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK)
    needed = os.R_OK | (os.X_OK if found.entry.kind == "dir" else 0)
    if status.st_uid == os.geteuid():
        return status.st_mode >> 6 & needed == needed
    if os.geteuid():
        return os.access(found.name, needed, dir_fd=found.folder, effective_ids=True)
    # Root's workload has no capability, so for it the modes count.
    mode = status.st_mode
    if acl := attributes.read_at(found.folder, found.name).get(attributes.ACCESS_ACL):
        mode = attributes.mode_without(acl, mode)
    return mode >> (3 if status.st_gid == os.getegid() else 0) & needed == needed


def copy_content(source: int, target: int) -> tuple[os.stat_result, str]:
    """The source's status from before, and the hash of what was copied. Holes stay holes."""
    for _ in range(ATTEMPTS - 1):
        status = os.fstat(source)
        with suppress(OSError):
            if status.st_size >= MIN_CLONED and nofollow.reflink(source, target):
                return status, nofollow.content_hash(target) if status.st_size <= MAX_HASHED else ""
            return status, nofollow.content_hash(source, copy_to=target)
        os.ftruncate(target, 0)
    return os.fstat(source), nofollow.content_hash(source, copy_to=target)
