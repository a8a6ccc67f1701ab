"""Each end of a Unix socket proves to the other that it is no workload. Loads little, for `fumehood exec`.

A workload has its owner's uid, and may have been granted the folder of the socket. What it never has is
ptrace access to a process outside: the kernel denies that across user namespaces and Landlock domains. So
the verifier puts a secret in the name of a memfd, and the peer must read it from /proc/PID/fd.

The secret names the PID that it is for, and an honest process reveals only one that names itself: so a
workload cannot have another process fetch it. The answer must bear that PID by the kernel's own account, and
the process that had the PID before the secret was made must still exist: so a reused PID proves nothing.
"""

from __future__ import annotations

import _socket
import os
import struct

CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
SECRET_SIZE = 32  # hexadecimal digits
PREFIX = "fumehood-proof"


class UnprovenError(OSError):
    """The peer is another user's, or is confined, or broke off."""


class Challenge:
    """For the peer of a socket that has SO_PASSCRED on. `fd` is the number to tell it."""

    def __init__(self, sock: _socket.socket) -> None:
        self.sock = sock
        credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, CREDENTIALS.size)
        self.pid, self.uid, _ = CREDENTIALS.unpack(credentials)
        if self.uid != os.geteuid() or not self.pid:  # 0 is a process that this PID namespace cannot see
            raise UnprovenError
        self.process = os.open(f"/proc/{self.pid}", os.O_PATH)  # bound to the process, not to its number
        self.secret = os.urandom(SECRET_SIZE // 2).hex()
        try:
            self.fd = memfd(f"{PREFIX}:{self.pid}:{self.secret}")
        except OSError:
            os.close(self.process)
            raise

    def receive(self, size: int) -> bytes:
        """One message of a fixed size, from the peer itself. There is no room for descriptors."""
        data, ancillary, flags, _ = self.sock.recvmsg(size, _socket.CMSG_LEN(CREDENTIALS.size))
        senders = [
            CREDENTIALS.unpack(fields)[:2] for _, kind, fields in ancillary if kind == _socket.SCM_CREDENTIALS
        ]
        if len(data) != size or flags & _socket.MSG_CTRUNC or senders != [(self.pid, self.uid)]:
            raise UnprovenError
        return data

    def verify(self, answer: bytes) -> None:
        """A secret is good for one guess, so the time that the comparison takes tells nothing."""
        if answer != self.secret.encode():
            raise UnprovenError
        os.stat("stat", dir_fd=self.process)
        self.sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 0)

    def answer(self, fd: int) -> bytes:
        """To the peer's own challenge. Only a link is read: the peer cannot have a file opened."""
        name = os.readlink(b"fd/%d" % fd, dir_fd=self.process)
        start, end = f"/memfd:{PREFIX}:{os.getpid()}:".encode(), b" (deleted)"
        secret = name[len(start) : -len(end)]
        if name != start + secret + end or len(secret) != SECRET_SIZE:
            raise UnprovenError
        return secret

    def close(self) -> None:
        os.close(self.fd)
        os.close(self.process)


def memfd(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    from fumehood.kernel.memfd import memfd_create  # by way of ctypes, which is slow to load

    return memfd_create(name)
