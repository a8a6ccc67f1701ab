"""Merges and measures layers' folders. A workload made them, so they may have any depth and any modes.

A layer in use must not change, so a folder that is closed to its owner cannot be opened with chmod. The work
is then done again by this module as a program, in a user namespace, where the owner may read it.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fumehood.environment.removal import FOLDER, remove_entry
from fumehood.kernel import namespaces

OPAQUE, ORIGIN = "user.overlay.opaque", "user.overlay.origin"
OVERLAY_MARK, ESCAPED_MARK = "user.overlay.", "user.overlay.overlay."  # the second is a workload's own


class Cursor:
    """A place in a tree, which costs one descriptor at any depth."""

    def __init__(self, top: str) -> None:
        self.fd = os.open(top, FOLDER)

    def go(self, name: str) -> None:
        self.fd, left = os.open(name, FOLDER, dir_fd=self.fd), self.fd
        os.close(left)


def measure(top: str) -> tuple[int, int]:
    """The number of entries, and their bytes on the disk."""
    entries = size = 0
    linked: set[int] = set()
    cursor, steps = Cursor(top), ["."]
    try:
        while steps:
            cursor.go(step := steps.pop())
            for name in os.listdir(cursor.fd) if step != ".." else ():
                found = os.lstat(name, dir_fd=cursor.fd)
                entries += 1
                size += found.st_blocks * 512 * (found.st_ino not in linked)
                if stat.S_ISDIR(found.st_mode):
                    steps += ["..", name]
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
    finally:
        os.close(cursor.fd)
    return entries, size


def merge(target: str, *sources: str) -> tuple[int, ...]:
    """Fills the empty `target`, so that over any lower layers it shows what `sources`, lowest first, do."""
    cursors: list[Cursor] = []
    os.makedirs(copies := f"{target}.copies", 0o700, exist_ok=True)
    try:
        for folder in (target, *reversed(sources)):
            cursors.append(Cursor(folder))
        levels = [_merge_folder(cursors[0], copies, cursors[1:], False)]
        while levels:
            if inner := next(levels[-1], None):
                levels.append(_merge_folder(cursors[0], copies, *inner))
            else:
                levels.pop()
        _copy_attributes(cursors[1].fd, cursors[0].fd)
    finally:
        for cursor in cursors:
            os.close(cursor.fd)
        remove_entry(None, os.fsencode(copies))
    return ()


def _merge_folder(
    target: Cursor, copies: str, sources: list[Cursor], is_sealed: bool
) -> Iterator[tuple[list[Cursor], bool]]:
    """Yields with the cursors in each folder that is to be merged next. `sources` has the highest first.

    In a sealed folder nothing shows through from below, so it needs no marks and no whiteouts.
    """
    holders: dict[str, list[Cursor]] = {}
    for source in sources:
        for name in os.listdir(source.fd):
            holders.setdefault(name, []).append(source)
    for name, found in holders.items():
        status = os.lstat(name, dir_fd=found[0].fd)
        if not stat.S_ISDIR(status.st_mode):
            if stat.S_ISCHR(status.st_mode) and status.st_rdev == 0:
                if is_sealed:
                    continue
                # Without this mark, the kernel lists the whiteouts of a folder that lies in one layer only.
                os.setxattr(target.fd, ORIGIN, b"")
            _share(found[0].fd, name, status, target.fd, copies)
            continue
        merged, is_opaque = _enter(found, name)
        os.mkdir(name, 0o700, dir_fd=target.fd)
        target.go(name)
        if is_opaque and not is_sealed:
            os.setxattr(target.fd, OPAQUE, b"y")
        yield merged, is_sealed or is_opaque
        above = os.open("..", FOLDER, dir_fd=target.fd)  # while the folder's mode still allows it
        try:
            _copy_attributes(merged[0].fd, target.fd)
        finally:
            os.close(target.fd)
            target.fd = above
        for source in merged:
            source.go("..")


def _enter(sources: list[Cursor], name: str) -> tuple[list[Cursor], bool]:
    """Moves those that contribute to the folder into it. Also says whether it hides all that is lower."""
    for count, source in enumerate(sources):
        if not stat.S_ISDIR(os.lstat(name, dir_fd=source.fd).st_mode):
            return sources[:count], True
        source.go(name)
        if OPAQUE in os.listxattr(source.fd) and os.getxattr(source.fd, OPAQUE) == b"y":
            return sources[: count + 1], True
    return sources, False


def _share(source: int, name: str, status: os.stat_result, target: int, copies: str) -> None:
    """A file that has all the names that the filesystem allows is copied, once for all its further names."""
    if _link(source, name, target, name):
        return
    copy = f"{copies}/{status.st_ino}"
    with suppress(FileNotFoundError):
        if _link(None, copy, target, name):
            return
        os.unlink(copy)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), copy)
    elif stat.S_ISREG(status.st_mode):
        with (
            open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=source), "rb") as old,
            open(copy, "xb") as new,
        ):
            _copy_data(old.fileno(), new.fileno(), status.st_size)
            _copy_attributes(old.fileno(), new.fileno())
    else:
        os.mknod(copy, status.st_mode, status.st_rdev)
        os.chmod(copy, status.st_mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
    os.link(copy, name, dst_dir_fd=target, follow_symlinks=False)


def _link(source: int | None, old: str, target: int, new: str) -> bool:
    """False at the limit on links."""
    try:
        os.link(old, new, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
    except OSError as error:
        if error.errno == errno.EMLINK:
            return False
        raise
    return True


def _copy_data(source: int, target: int, size: int) -> None:
    """Holes stay holes."""
    os.ftruncate(target, size)
    at = 0
    while True:
        try:
            at = os.lseek(source, at, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        at += os.copy_file_range(source, target, os.lseek(source, at, os.SEEK_HOLE) - at, at, at)


def _copy_attributes(source: int, target: int) -> None:
    status = os.fstat(source)
    # Access lists come last, as they set the mode, which may forbid the rest.
    for name in sorted(os.listxattr(source), reverse=True):
        is_mark = name.startswith(OVERLAY_MARK) and not name.startswith(ESCAPED_MARK)
        if name.startswith(("user.", "system.posix_acl_")) and not is_mark:
            os.setxattr(target, name, os.getxattr(source, name))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.chmod(target, status.st_mode)


def run(job: str, *folders: str) -> Sequence[int]:
    """`measure` or `merge`, whatever the modes."""
    with suppress(PermissionError):
        return _do(job, *folders)
    import subprocess

    package = os.path.abspath(f"{__file__}/../../..")
    start = f"import sys; sys.path.append({package!r}); import {__name__} as trees; trees.main()"
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    argv = [sys.executable, "-ISc", start, job, *folders]
    # Not by its exit status, which is lost to a caller that ignores SIGCHLD.
    answer = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env).stdout
    failure, *results = map(int, answer.split() or [b"%d" % errno.EIO])
    if failure:
        raise OSError(failure, os.strerror(failure))
    return results


def _do(job: str, *folders: str) -> Sequence[int]:
    return measure(*folders) if job == "measure" else merge(*folders)


def main() -> None:
    job, *folders = sys.argv[1:]
    try:
        uid, gid = os.geteuid(), os.getegid()
        namespaces.unshare(namespaces.FLAGS["user"])
        namespaces.map_ids(uid, gid, uid, gid)
        if job == "merge":  # the first attempt has left a part
            remove_entry(None, os.fsencode(folders[0]))
            os.mkdir(folders[0])
        print(0, *_do(job, *folders))
    except OSError as error:
        print(error.errno or errno.EIO)
