"""The owner's end of the unpacking process. A layer may have taken that over, so its answers are checked."""

import _socket
import os
import re
import signal
import stat
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import msgspec  # noqa: F401  the process finds our dependencies beside it

from fumehood.environment.layers import Draft
from fumehood.environment.unpack import calls
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import FREE_SPACE, cause
from fumehood.ipc.spawn import spawn_python
from fumehood.kernel import procfs
from fumehood.kernel.pidfd import pidfd_open, pidfd_send_signal
from fumehood.workspace.files.tree import closing

DIFF_ID = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
DESCRIPTORS = 5  # /dev/null three times, the socket, and the root
P_PIDFD = 3
PIECE = 1 << 20  # bytes
STALL_SECONDS = 600  # without taking a piece, which may unpack to gigabytes
DOCTOR = "run `fumehood doctor`"
REMEDIES = {
    calls.BAD: "pull or build the image again, or use another",
    calls.TOO_LARGE: "use a smaller image",
    calls.DISK_FULL: FREE_SPACE,
}


class Blob(NamedTuple):
    """One layer of an image: a tar archive, plain or compressed with gzip or zstd."""

    path: str
    diff_id: str  # the digest of the plain archive, from the image's configuration
    offset: int = 0  # for one that lies inside a larger file
    size: int | None = None  # by default, to the file's end


def unpack(
    blobs: Sequence[Blob],
    draft: Draft,
    on_progress: Callable[[int], object] | None = None,
    limits: calls.Limits | None = None,
) -> None:
    """Applies the layers, lowest first, to an empty draft. After an error it must not be committed.

    `on_progress` gets the size of each piece of a blob that has been passed on.
    """
    if len(blobs) > calls.MAX_LAYERS:
        raise SetupError(f"the image has more than {calls.MAX_LAYERS} layers", "use an image with fewer")
    if not all(DIFF_ID.fullmatch(blob.diff_id) for blob in blobs):
        raise SetupError("the image has a diff ID that is not a SHA-256 or SHA-512", REMEDIES[calls.BAD])
    place, stack = "cannot confine the process that unpacks images", ExitStack()
    try:
        pid, sock = spawn_python("environment.unpack.worker", site=True)
        stack.callback(sock.close)
        stack.callback(_end, pidfd_open(pid))
        sock.settimeout(STALL_SECONDS)
        _start(pid, sock, draft.path, limits or calls.Limits())
        for number, blob in enumerate(blobs, 1):
            place = f"cannot unpack layer {number} of {len(blobs)}"
            _apply(sock, blob, on_progress)
    except FumehoodError as error:
        raise error.within(place) from None
    except OSError as error:
        raise SetupError(f"{place}: {cause(error)}", DOCTOR) from None
    finally:
        stack.close()


def _end(pidfd: int) -> None:
    """Before anyone commits or removes the draft."""
    with closing(pidfd), suppress(ProcessLookupError, ChildProcessError):  # the caller may ignore SIGCHLD
        pidfd_send_signal(pidfd, signal.SIGKILL)
        os.waitid(P_PIDFD, pidfd, os.WEXITED)


def _start(pid: int, sock: _socket.socket, folder: str, limits: calls.Limits) -> None:
    root = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", root))
        sock.sendmsg([calls.SETUP.pack(*limits)], [rights], _socket.MSG_NOSIGNAL)
    finally:
        os.close(root)
    if faults := mismatches(pid, folder, *calls.READY.unpack(_answer(sock))):
        raise SetupError("; ".join(faults), DOCTOR)


def mismatches(pid: int, folder: str, landlock_refuses: bool, seccomp_refuses: bool) -> list[str]:
    """Every way in which the kernel's state falls short."""
    required = {
        "its root is not the draft": os.path.samefile(f"/proc/{pid}/root", folder),
        "it has the host's network": not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"),
        "it holds a stray descriptor": len(os.listdir(f"/proc/{pid}/fd")) <= DESCRIPTORS,
    }
    found = procfs.missing_layers(pid, landlock_refuses, seccomp_refuses, bounding=True)
    return found + [complaint for complaint, holds in required.items() if not holds]


def _apply(sock: _socket.socket, blob: Blob, on_progress: Callable[[int], object] | None) -> None:
    hash_name, _, expected = blob.diff_id.partition(":")
    try:
        fd = os.open(blob.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        raise SetupError(f"cannot read {blob.path}: {cause(error)}", REMEDIES[calls.BAD]) from None
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise SetupError(f"{blob.path} is not a file", REMEDIES[calls.BAD])
        at, end = blob.offset, status.st_size if blob.size is None else blob.offset + blob.size
        with suppress(ConnectionError):  # it has refused the layer, and its answer says why
            sock.sendall(calls.LAYER.pack(max(end - at, 0), hash_name.encode()), _socket.MSG_NOSIGNAL)
            while at < end:
                if not (piece := os.pread(fd, min(end - at, PIECE), at)):
                    raise SetupError(f"{blob.path} is cut short", REMEDIES[calls.BAD])
                sock.sendall(piece, _socket.MSG_NOSIGNAL)
                at += len(piece)
                if on_progress:
                    on_progress(len(piece))
    finally:
        os.close(fd)
    if _answer(sock) != expected.encode():
        raise SetupError(f"its content does not match its diff ID, {blob.diff_id}", REMEDIES[calls.BAD])


def _answer(sock: _socket.socket) -> bytes:
    status, size = calls.ANSWER.unpack(_read(sock, calls.ANSWER.size))
    text = _read(sock, min(size, calls.MAX_TEXT))
    if status != calls.DONE:
        message = "".join(filter(str.isprintable, text.decode(errors="replace")))
        raise SetupError(message, REMEDIES.get(status, DOCTOR))
    return text


def _read(sock: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := sock.recv(size - len(data))):
            raise SetupError("the process ended without an answer", DOCTOR)
        data += piece
    return data
