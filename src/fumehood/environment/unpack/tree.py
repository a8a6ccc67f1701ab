"""Applies layers to one folder. A path is resolved here, a name at a time, so no link leads out of the root.

A sandbox has one user and no capability, so its root gets its rights as the owner: every file can be read and
written by the owner, and every folder entered too. Owners, set-id bits, extended attributes and devices are
left out, so nothing in an archive can become an overlay's mark.
"""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from fumehood.environment.removal import FOLDER, remove_entry
from fumehood.environment.unpack.archive import Entry
from fumehood.environment.unpack.calls import MAX_LINKS, MAX_PATH, Allowance, BadLayer, TooLarge, shown

WHITEOUT, OPAQUE = b".wh.", b".wh..wh..opq"
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
ARCHIVES_FAULT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EMLINK, errno.EFBIG)


class Tree:
    def __init__(self, root: int, allowance: Allowance) -> None:
        self._root, self._allowance = root, allowance
        self._has_lower = False
        self._added: set[int] = set()  # by this layer, whose whiteouts hide only what is lower
        self._devices: set[int] = set()  # hard links to them are left out too
        # Entries come folder by folder, so the last one's stays open.
        self._fd, self._status = -1, os.fstat(root)
        self._parents: list[bytes] | None = None

    def apply(self, entries: Iterable[Entry]) -> None:
        """One layer."""
        try:
            for entry in entries:
                self._allowance.take_entry()
                self._allowance.take_bytes(entry.holes)
                try:
                    self._apply(entry)
                except OSError as error:
                    if error.errno not in ARCHIVES_FAULT:
                        raise
                    raise BadLayer(f"cannot make {shown(entry.name)}: {error.strerror}") from None
        finally:
            self._leave()
        self._has_lower = True
        self._added.clear()

    def _apply(self, entry: Entry) -> None:
        *parents, name = _names(entry.name) or [b""]
        if not name:
            if entry.kind != "folder":
                raise BadLayer(f"{shown(entry.name)} would replace the root")
            self._leave()
            _set_attributes(self._root, entry)
        elif WHITEOUT in entry.name and any(parent.startswith(WHITEOUT) for parent in parents):
            pass  # AUFS's own records
        elif name.startswith(WHITEOUT):
            self._white_out(parents, name)
        else:
            self._enter(parents, create=True)
            self._note(self._status.st_ino, name)
            try:
                self._make(name, entry)
            except FileExistsError:
                self._parents = None  # the way here may have led through what is removed
                remove_entry(self._fd, name)
                self._make(name, entry)

    def _make(self, name: bytes, entry: Entry) -> None:
        """Raises FileExistsError if something is in the way."""
        folder = self._fd
        if entry.kind == "file":
            fd = os.open(name, CREATE, 0o600, dir_fd=folder)
            try:
                for offset, part in entry.data:
                    while part:
                        written = os.pwrite(fd, part, offset)
                        offset, part = offset + written, part[written:]
                if entry.holes:
                    os.ftruncate(fd, entry.size)
                _set_attributes(fd, entry)
            finally:
                os.close(fd)
        elif entry.kind == "folder":
            if not stat.S_ISDIR(_mode(folder, name)):
                os.mkdir(name, 0o700, dir_fd=folder)
            fd = os.open(name, FOLDER, dir_fd=folder)
            try:
                _set_attributes(fd, entry)
            finally:
                os.close(fd)
        elif entry.kind == "hardlink":
            self._link(name, entry)
        elif entry.kind == "device":
            self._leave_out(name, entry)
        else:
            if entry.kind == "symlink":
                os.symlink(entry.target, name, dir_fd=folder)
            else:
                os.mkfifo(name, dir_fd=folder)
                os.chmod(name, entry.mode & 0o777 | 0o600, dir_fd=folder)
            os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=folder, follow_symlinks=False)

    def _leave_out(self, name: bytes, entry: Entry) -> None:
        if _mode(self._fd, name):
            raise FileExistsError
        self._devices.add(hash(tuple(_names(entry.name))))

    def _link(self, name: bytes, entry: Entry) -> None:
        *parents, old = names = _names(entry.target) or [b"."]
        source = -1
        try:
            with suppress(FileNotFoundError):
                source = self._resolve(parents, create=False)
            mode = source >= 0 and _mode(source, old)
            if not mode and hash(tuple(names)) in self._devices:
                self._leave_out(name, entry)
            elif not mode or stat.S_ISDIR(mode):
                raise BadLayer(
                    f"{shown(entry.name)} is a hard link to {shown(entry.target)}, which is no file"
                )
            elif (old, os.fstat(source).st_ino) != (name, self._status.st_ino):
                os.link(old, name, src_dir_fd=source, dst_dir_fd=self._fd, follow_symlinks=False)
        finally:
            if source >= 0:
                os.close(source)

    def _white_out(self, parents: list[bytes], mark: bytes) -> None:
        name = mark.removeprefix(WHITEOUT)
        if name in (b"", b".", b".."):
            raise BadLayer(f"the whiteout {shown(mark)} names no entry")
        if not self._has_lower:
            return
        try:
            self._enter(parents, create=False)
        except (FileNotFoundError, NotADirectoryError):
            return
        self._parents = None
        self._remove_lower(list(map(os.fsencode, os.listdir(self._fd))) if mark == OPAQUE else [name])

    def _remove_lower(self, names: list[bytes]) -> None:
        """Of these entries of the open folder, and at any depth, only what this layer has added stays."""
        pending: list[tuple[bytes, list[bytes] | None]] = [(b".", names)]
        while pending:
            path, chosen = pending.pop()
            fd = os.open(path, FOLDER, dir_fd=self._fd)  # each name in it was seen to be a folder
            try:
                status = os.fstat(fd)
                for name in map(os.fsencode, os.listdir(fd)) if chosen is None else chosen:
                    mode = _mode(fd, name)
                    if mode and hash((status.st_ino, name)) not in self._added:
                        remove_entry(fd, name)
                    elif stat.S_ISDIR(mode):
                        pending.append((path + b"/" + name, None))
                _restore_times(fd, status)
            finally:
                os.close(fd)

    def _note(self, folder_inode: int, name: bytes) -> None:
        if self._has_lower:
            self._added.add(hash((folder_inode, name)))

    def _enter(self, parents: list[bytes], *, create: bool) -> None:
        if parents != self._parents:
            self._leave()
            self._fd = self._resolve(parents, create=create)
            self._parents, self._status = parents, os.fstat(self._fd)

    def _leave(self) -> None:
        """A folder keeps the time of its own entry, whatever is done in it."""
        fd, self._fd, self._parents = self._fd, -1, None
        if fd >= 0:
            try:
                _restore_times(fd, self._status)
            finally:
                os.close(fd)

    def _resolve(self, names: list[bytes], *, create: bool) -> int:
        """Opens a folder as if the root were `/`. With `create`, the folders on the way are this layer's."""
        pending, links = names[::-1], 0
        way: list[tuple[int, bytes]] = []  # each step's folder, by inode, and the name in it
        fd, length = os.open(".", FOLDER, dir_fd=self._root), 0
        try:
            while pending:
                name = pending.pop()
                if name in (b"", b".") or (name == b".." and not way):
                    continue
                if name == b"..":
                    length -= len(way.pop()[1]) + 1
                elif stat.S_ISLNK(mode := _mode(fd, name)):
                    if (links := links + 1) > MAX_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                    target = os.readlink(name, dir_fd=fd)
                    pending += target.split(b"/")[::-1] + [b".."] * len(way) * target.startswith(b"/")
                    continue
                else:
                    if (length := length + len(name) + 1) > MAX_PATH:
                        raise TooLarge(f"the path of {shown(b'/'.join(names))} is too long")
                    status = os.fstat(fd)
                    way.append((status.st_ino, name))
                    if create and not mode:
                        self._allowance.take_entry()
                        os.mkdir(name, dir_fd=fd)
                        os.chmod(name, 0o755, dir_fd=fd)
                        _restore_times(fd, status)
                fd, left = os.open(name, FOLDER, dir_fd=fd), fd
                os.close(left)
        except BaseException:
            os.close(fd)
            raise
        for step in way if create else ():
            self._note(*step)
        return fd


def _names(path: bytes) -> list[bytes]:
    """`..` is taken by the letter, and stops at the root, as runtimes have it."""
    names: list[bytes] = []
    for name in path.split(b"/"):
        if name == b"..":
            del names[-1:]
        elif name and name != b".":
            names.append(name)
    return names


def _mode(folder: int, name: bytes) -> int:
    """Zero if there is no such entry."""
    try:
        return os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        return 0


def _set_attributes(fd: int, entry: Entry) -> None:
    if entry.kind == "folder":
        os.chmod(fd, entry.mode & 0o1777 | 0o700)
    else:  # root may run what anyone may
        os.chmod(fd, entry.mode & 0o777 | (0o700 if entry.mode & 0o111 else 0o600))
    os.utime(fd, ns=(entry.mtime, entry.mtime))


def _restore_times(fd: int, status: os.stat_result) -> None:
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
