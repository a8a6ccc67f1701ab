"""The unpacking process: a fresh interpreter, which confines itself before it reads a layer's first byte.

Landlock does not cover modes and times, so the draft is made its root too. Its one socket brings the layers,
so it holds no other file.
"""

import _socket
import errno
import hashlib
import os
import signal
import stat
from collections.abc import Iterator

from fumehood.environment.unpack import archive, calls
from fumehood.environment.unpack.stream import PIECE, Stream
from fumehood.environment.unpack.tree import Tree
from fumehood.ipc.forkserver import CONTROL
from fumehood.kernel import landlock, namespaces, privileges, seccomp
from fumehood.kernel.libc import libc, prctl
from fumehood.kernel.process import Title, close_all_but
from fumehood.kernel.seccomp import ALLOW, ENOSYS, EPERM, EQUALS, HAS_ANY_BIT, If, Rule

PR_SET_PDEATHSIG, F_DUPFD_CLOEXEC = 1, 1030
SET_ID = stat.S_ISUID | stat.S_ISGID
RULES = [
    Rule(EPERM, "fchmod", If(1, HAS_ANY_BIT, SET_ID), why="no set-id bits"),
    Rule(EPERM, "fchmodat", If(2, HAS_ANY_BIT, SET_ID), why="the same"),
    Rule(EPERM, "openat", If(3, HAS_ANY_BIT, SET_ID), why="the same"),
    Rule(ALLOW, "recvfrom sendto close", why="its one socket: there is no connect"),
    Rule(ALLOW, "brk madvise mmap mprotect mremap munmap futex", why="its own memory"),
    Rule(ALLOW, "clock_gettime gettimeofday time getpid gettid getrandom", why="Python and OpenSSL"),
    Rule(ALLOW, "exit exit_group restart_syscall rt_sigaction rt_sigprocmask rt_sigreturn", why="to end"),
    Rule(ALLOW, "openat fstat newfstatat statx readlinkat getdents64 lseek", why="to resolve paths"),
    Rule(ALLOW, "fcntl", If(1, EQUALS, 1, 2, 3, F_DUPFD_CLOEXEC), why="to list a folder"),
    Rule(ALLOW, "pwrite64 ftruncate mkdirat symlinkat linkat unlinkat", why="to make and remove entries"),
    Rule(ALLOW, "fchmod fchmodat utimensat", why="their modes and times, but no extended attributes"),
    Rule(ALLOW, "mknodat", If(2, EQUALS, stat.S_IFIFO | 0o666), why="named pipes, but no whiteouts"),
]


def main() -> None:
    Title().set(b"fumehood-unpacker")
    os.dup2(0, 2)  # the caller's standard error is a file that could be written
    close_all_but(0, 1, 2, CONTROL)
    os.set_blocking(CONTROL, True)
    sock = _socket.socket(fileno=CONTROL)
    try:
        setup, ancillary, _, _ = sock.recvmsg(calls.SETUP.size, _socket.CMSG_LEN(4), _socket.MSG_WAITALL)
        root = memoryview(ancillary[0][2]).cast("i")[0]
        allowance = calls.Allowance(calls.Limits(*calls.SETUP.unpack(setup)))
        _answer(sock, calls.DONE, calls.READY.pack(*confine(root)))
        tree = Tree(root, allowance)
        while request := sock.recv(calls.LAYER.size, _socket.MSG_WAITALL):
            size, hash_name = calls.LAYER.unpack(request)
            stream = Stream(_pieces(sock, size), hash_name.rstrip(b"\0").decode(), allowance)
            tree.apply(archive.entries(stream))
            _answer(sock, calls.DONE, stream.finish().encode())
    except Exception as error:
        text = getattr(error, "strerror", None) or str(error) or repr(error)
        _answer(sock, _status(error), text.encode(errors="replace"))
    finally:
        os._exit(0)


def confine(root: int) -> tuple[bool, bool]:
    """Returns whether Landlock, and then seccomp, refused a harmless probe."""
    for name in ("sha256", "sha512"):  # OpenSSL opens files at a hash's first use
        hashlib.new(name)
    privileges.limit_memory(calls.MAX_MEMORY)
    # No user is mapped, so the capabilities that this gives, for chroot, reach no file.
    namespaces.unshare(namespaces.FLAGS["user"] | namespaces.FLAGS["net"])
    os.fchdir(root)
    os.chroot(".")
    ruleset = landlock.Ruleset()
    ruleset.allow(root, landlock.WRITE & ~(landlock.EXECUTE | landlock.READ_FILE))
    privileges.drop_capabilities()
    privileges.set_no_new_privs()
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # if the owner has gone already, the socket says so
    os.close(os.open("probe", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    ruleset.restrict_self()
    try:
        os.close(os.open("probe", os.O_RDONLY))  # its owner may read it, and no rule allows that
        landlock_refuses = False
    except PermissionError:
        landlock_refuses = True
    os.unlink("probe")
    seccomp.install(seccomp.build(RULES, ENOSYS))
    return landlock_refuses, libc.unshare(0) < 0  # does nothing, and only the filter refuses it


def _pieces(sock: _socket.socket, size: int) -> Iterator[bytes]:
    while size:
        if not (piece := sock.recv(min(size, PIECE // 4))):
            raise EOFError
        size -= len(piece)
        yield piece


def _status(error: Exception) -> int:
    if isinstance(error, calls.TooLarge | MemoryError):
        return calls.TOO_LARGE
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return calls.DISK_FULL
    return calls.BAD if isinstance(error, calls.BadLayer) else calls.FAILED


def _answer(sock: _socket.socket, status: int, text: bytes) -> None:
    text = text[: calls.MAX_TEXT]
    sock.sendall(calls.ANSWER.pack(status, len(text)) + text)
