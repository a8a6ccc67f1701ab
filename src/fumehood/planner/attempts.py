"""What a paused system call is about to do, and to which paths."""

import errno
import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fumehood.kernel.notify import Call, read_path, signed
from fumehood.kernel.syscalls import NUMBERS

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100

Intent = Literal[
    "look",  # stat: needs only the way to the path
    "read",
    "list",  # opens a folder
    "change",  # needs the path to exist
    "write",  # changes the path, or makes it
    "create",  # makes the path, and fails anyway if it exists
    "replace",  # renames something onto the path
    "move",  # renames the path away
    "delete",
]


class Attempt(NamedTuple):
    intent: Intent
    path: str  # absolute inside the sandbox, with `..` and symlinks still in it
    follow: bool = True  # a symlink in the last part


class Operand(NamedTuple):
    """Where a call has a path. The numbers count its arguments from 0."""

    intent: Intent | Literal["open", "access"]  # for these two, the argument after the path says
    path: int
    folder: int | None = None  # the descriptor that a relative path starts at
    follow: bool = True
    flags: int | None = None  # may hold AT_SYMLINK_NOFOLLOW


_CALLS = {
    "open": [Operand("open", 0)],
    "openat": [Operand("open", 1, 0)],
    "creat": [Operand("write", 0)],
    "access": [Operand("access", 0)],
    "faccessat": [Operand("access", 1, 0)],
    "faccessat2": [Operand("access", 1, 0, flags=3)],
    "stat": [Operand("look", 0)],
    "lstat": [Operand("look", 0, follow=False)],
    "newfstatat": [Operand("look", 1, 0, flags=3)],
    "statx": [Operand("look", 1, 0, flags=2)],
    "chdir execve": [Operand("read", 0)],
    "execveat": [Operand("read", 1, 0, flags=4)],
    "chmod chown truncate utime utimes": [Operand("change", 0)],
    "lchown": [Operand("change", 0, follow=False)],
    "fchmodat futimesat": [Operand("change", 1, 0)],
    "fchmodat2 utimensat": [Operand("change", 1, 0, flags=3)],
    "fchownat": [Operand("change", 1, 0, flags=4)],
    "mkdir mknod": [Operand("create", 0, follow=False)],
    "mkdirat mknodat": [Operand("create", 1, 0, follow=False)],
    "symlink": [Operand("create", 1, follow=False)],
    "symlinkat": [Operand("create", 2, 1, follow=False)],
    "link": [Operand("look", 0, follow=False), Operand("create", 1, follow=False)],
    "linkat": [Operand("look", 1, 0, follow=False), Operand("create", 3, 2, follow=False)],
    "rename": [Operand("move", 0, follow=False), Operand("replace", 1, follow=False)],
    "renameat renameat2": [Operand("move", 1, 0, follow=False), Operand("replace", 3, 2, follow=False)],
    "rmdir unlink": [Operand("delete", 0, follow=False)],
    "unlinkat": [Operand("delete", 1, 0, follow=False)],
}
OPERANDS = {
    NUMBERS[name]: operands for names, operands in _CALLS.items() for name in names.split() if name in NUMBERS
}


def attempts(call: Call) -> Iterator[Attempt]:
    """Raises OSError if the process is gone or unreadable, or passed a bad pointer or descriptor."""
    for operand in OPERANDS.get(call.number, ()):
        path = _path(call, operand)
        if path is None:
            continue
        follow = operand.follow
        if operand.flags is not None and call.arguments[operand.flags] & AT_SYMLINK_NOFOLLOW:
            follow = False
        mode = call.arguments[operand.path + 1]
        if operand.intent == "open":
            intent = _open_intent(mode)
            yield Attempt(intent, path, intent != "create" and not mode & os.O_NOFOLLOW)
        elif operand.intent == "access":
            # Asking whether a path is writable is not yet an attempt to write it.
            yield Attempt("read" if mode & os.R_OK else "look", path, follow)
        else:
            yield Attempt(operand.intent, path, follow)


def _open_intent(flags: int) -> Intent:
    if flags & os.O_PATH:
        return "look"
    if flags & os.O_DIRECTORY and not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return "list"
    if flags & os.O_CREAT:
        return "create" if flags & os.O_EXCL else "write"
    return "change" if flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) else "read"


def _path(call: Call, operand: Operand) -> str | None:
    address = call.arguments[operand.path]
    if not 0 < address < 1 << 63:
        return None
    try:
        path = os.fsdecode(read_path(call.pid, address))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return None
    if not path:
        return None
    if path.startswith("/"):
        return path
    folder = AT_FDCWD if operand.folder is None else signed(call.arguments[operand.folder])
    # For a process with a root of its own, these links read as the process would see them.
    start = os.readlink(f"/proc/{call.pid}/cwd" if folder == AT_FDCWD else f"/proc/{call.pid}/fd/{folder}")
    return f"{start}/{path}" if start.startswith("/") else None
