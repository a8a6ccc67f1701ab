"""Init's answers to the calls with which a package manager gives files their owners, modes and capabilities.

An image has one user and no capability, so these calls cannot have their effect. Each gets the error that
its path earns, or else succeeds. Init has no right that the caller lacks, and makes no call that the filter
would stop.
"""

from __future__ import annotations

import errno
import os

from fumehood.kernel import notify
from fumehood.kernel.syscalls import NUMBERS
from fumehood.launch.filters import AT_EMPTY_PATH, SET_ID

AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
MAX_LINKS = 40  # as in the kernel
FILE_CAPABILITIES = b"security.capability"
OWN_DESCRIPTORS = (b"/proc/self/fd/", b"/proc/thread-self/fd/", b"/dev/fd/")
# call: the places of its descriptor, path, first value and flags
SHAPES: dict[str, tuple[int | None, int | None, int, int | None]] = {
    **dict.fromkeys(("chmod", "chown", "lchown", "setxattr", "lsetxattr"), (None, 0, 1, None)),
    **dict.fromkeys(("fchmod", "fsetxattr"), (0, None, 1, None)),
    "fchmodat": (0, 1, 2, None),
    "fchmodat2": (0, 1, 2, 3),
    "fchownat": (0, 1, 2, 4),
    "open": (None, 0, 1, None),
    "openat": (0, 1, 2, None),
}
NAMES = {NUMBERS[name]: name for name in (*SHAPES, "landlock_restrict_self") if name in NUMBERS}
_has_nested_landlock = False  # then some process may lack a right that init has


def answer_one(listener: int) -> None:
    global _has_nested_landlock
    if (call := notify.receive(listener)) is None:
        return
    name, code = NAMES[call.number], 0
    if name == "landlock_restrict_self":
        _has_nested_landlock = True
        return notify.resume(listener, call)
    if "xattr" in name and not _sets_capabilities(call):
        return notify.resume(listener, call)  # outside an image, the filter allows any attribute
    try:
        if name.startswith("open"):
            return _create(listener, name, call)
        fd = _walk(*_subject(name, call))
        try:
            if not notify.is_paused(listener, call):  # then what was read may be another process's
                return
            _change(name, fd, call.arguments[SHAPES[name][2]])
        finally:
            os.close(fd)
    except _UnreadableError:
        code = 0 if "chown" in name else errno.EPERM
    except OSError as error:
        code = error.errno or errno.EPERM
    notify.answer(listener, call, code)


class _UnreadableError(Exception):
    """The caller is not dumpable, so its arguments cannot be read."""


def _sets_capabilities(call: notify.Call) -> bool:
    try:
        return notify.read_path(call.pid, call.arguments[1]) == FILE_CAPABILITIES
    except OSError:
        return False


def _change(name: str, fd: int, value: int) -> None:
    if "chown" in name:
        if os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, "a read-only mount")
        return
    _require_image(fd)
    if "chmod" in name:
        os.chmod(f"/proc/self/fd/{fd}", value & 0o7777 & ~SET_ID)


def _create(listener: int, name: str, call: notify.Call) -> None:
    """Only a new file, so nothing that exists is opened with init's identity, and no open blocks."""
    flags, mode = (notify.signed(value) for value in call.arguments[SHAPES[name][2] :][:2])
    if _has_nested_landlock or flags & os.O_PATH:  # which would cancel O_CREAT and O_EXCL
        raise OSError(errno.EPERM, "refused, as it is with no image")
    with open(f"/proc/{call.pid}/status", "rb") as file:
        umask = int(file.read().rpartition(b"\nUmask:")[2].split(b"\n")[0] or b"77", 8)
    start, path, _ = _subject(name, call)
    above, slash, last = path.rpartition(b"/")
    folder = _walk(start, above + slash, True)
    try:
        _require_image(folder)
        if not notify.is_paused(listener, call):
            return
        own = os.umask(umask)
        try:
            fd = os.open(last or b".", flags | os.O_CREAT | os.O_EXCL, mode & 0o1777, dir_fd=folder)
        finally:
            os.umask(own)
        is_given = False
        try:
            is_given = notify.answer_with(listener, call, fd, flags & os.O_CLOEXEC)
        finally:
            os.close(fd)
            if not is_given:  # a call that a signal interrupted is made again
                os.unlink(last, dir_fd=folder)
    finally:
        os.close(folder)


def _require_image(fd: int) -> None:
    root = os.open("/", os.O_PATH)
    try:
        if _mount_of(fd) != _mount_of(root):
            raise OSError(errno.EPERM, "not a file of the image, so refused as it is with no image")
    finally:
        os.close(root)


def _mount_of(fd: int) -> bytes:
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return file.read().partition(b"mnt_id:")[2].split()[0]


def _subject(name: str, call: notify.Call) -> tuple[int, bytes, bool]:
    """A descriptor, the path from there, and whether a link at its end is followed."""
    fd_at, path_at, _, flags_at = SHAPES[name]
    start = AT_FDCWD if fd_at is None else notify.signed(call.arguments[fd_at])
    flags = AT_SYMLINK_NOFOLLOW * name.startswith("l") if flags_at is None else call.arguments[flags_at]
    follows = not flags & AT_SYMLINK_NOFOLLOW
    try:
        path = b"" if path_at is None else notify.read_path(call.pid, call.arguments[path_at])
        if not path and path_at is not None and not flags & AT_EMPTY_PATH:
            raise OSError(errno.ENOENT, "an empty path")
        for own in OWN_DESCRIPTORS:  # how C libraries change a file by its O_PATH descriptor
            number, _, rest = path.removeprefix(own).partition(b"/")
            if path.startswith(own) and number.isdigit() and len(number) < 10 and (rest or follows):
                start, path = int(number), rest.lstrip(b"/")
                break
        is_here = start == AT_FDCWD and path_at is not None
        origin = "/" if path[:1] == b"/" else f"/proc/{call.pid}/" + ("cwd" if is_here else f"fd/{start}")
        folder = os.open(origin, os.O_PATH)
    except PermissionError:
        raise _UnreadableError from None
    except FileNotFoundError as error:
        raise OSError(errno.EBADF if error.filename else errno.ENOENT, "nothing to start from") from None
    return folder, path, follows


def _walk(fd: int, path: bytes, follows: bool) -> int:
    """Takes over `fd`. Each symlink is read as text: the kernel would let /proc/self lead to init's files."""
    todo, links = _parts(path), 0
    try:
        while todo:
            name = todo.pop()
            target = _link_text(fd, name) if todo or follows else None
            if target is not None:
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(errno.ELOOP, "too many links")
                todo += _parts(target)
                if target[:1] != b"/":
                    continue
                name = b"/"
            fd, above = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd), fd
            os.close(above)
    except OSError:
        os.close(fd)
        raise
    return fd


def _parts(path: bytes) -> list[bytes]:
    """The last comes first. A final slash asks for a folder."""
    return [b"."] * path.endswith(b"/") + [name for name in reversed(path.split(b"/")) if name]


def _link_text(folder: int, name: bytes) -> bytes | None:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return None  # no link; any other fault shows when it is opened
