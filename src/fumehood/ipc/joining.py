"""How another process joins a running sandbox. Loads little, for `fumehood exec`.

    supervisor: GREETING   its version, and its challenge
    client:     REPLY      the answer, its own challenge, and how it will encode messages
    supervisor: the answer, and then a frame with a few facts about the sandbox

Nothing else is read by either side until it has verified the other (see proof.py). GREETING never changes,
so that any two versions can tell that they differ.
"""

from __future__ import annotations

import _socket
import marshal
import os
import struct

import fumehood
from fumehood.errors import DescriptorError, SetupError
from fumehood.ipc import wire
from fumehood.ipc.proof import SECRET_SIZE, Challenge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GREETING = struct.Struct("<32sI")
REPLY = struct.Struct(f"<{SECRET_SIZE}sI?")
VERSION = fumehood.__version__.encode()[:32].ljust(32, b"\0")
HANDSHAKE_SECONDS = 30  # far more than a loaded machine needs


class NotListeningError(SetupError):
    """The sandbox has ended, or was not started so that it can be joined."""


def sockets_folder(state: str) -> str:
    return f"{state}/sockets"


def address(folder: int, sandbox_id: str) -> str:
    """By way of the folder's descriptor, since a socket's path has room for only 107 bytes."""
    return f"/proc/self/fd/{folder}/{sandbox_id}"


def join(
    state: str, sandbox_id: str, name: str | None, *, is_marshalled: bool
) -> tuple[wire.Reader, dict[str, Any]]:
    """A verified connection to the sandbox's supervisor, and the facts that this has sent."""
    sock = _socket.socket(_socket.AF_UNIX)
    reader, shown = wire.Reader(sock), name or sandbox_id
    try:
        connect(sock, state, sandbox_id)
        shake_hands(sock, shown, is_marshalled)
        facts: dict[str, Any] = marshal.loads(reader.receive()[0])
        # Whoever can write the state folder could lead a name to another of the user's sandboxes.
        if (facts["state"], facts["id"]) != (state, sandbox_id) or name not in (None, facts["name"]):
            raise SetupError(f"the socket of {shown} leads to another sandbox", f"see who can write {state}")
    except BaseException as error:
        sock.close()
        if isinstance(error, OSError | EOFError):
            raise explain(error, shown) from None
        raise
    limit_waits(sock, 0)
    return reader, facts


def connect(sock: _socket.socket, state: str, sandbox_id: str) -> None:
    sock.setblocking(True)  # whatever socket.setdefaulttimeout says
    limit_waits(sock, HANDSHAKE_SECONDS)
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    try:
        folder = os.open(sockets_folder(state), os.O_PATH | os.O_DIRECTORY)
        try:
            # Not through a link, which could lead to any socket of the host.
            node = os.open(sandbox_id, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        try:
            sock.connect(f"/proc/self/fd/{node}")
        finally:
            os.close(node)
    except (FileNotFoundError, ConnectionRefusedError):
        raise NotListeningError(f"{sandbox_id} cannot be joined") from None


def limit_waits(sock: _socket.socket, seconds: int) -> None:
    """Not `settimeout`, under which `connect` fails at once if others wait to be accepted."""
    for option in (_socket.SO_SNDTIMEO, _socket.SO_RCVTIMEO):
        sock.setsockopt(_socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def shake_hands(sock: _socket.socket, shown: str, is_marshalled: bool) -> None:
    challenge = Challenge(sock)
    try:
        version, theirs = GREETING.unpack(challenge.receive(GREETING.size))
        if version != VERSION:
            other = version.rstrip(b"\0").decode(errors="replace")
            raise SetupError(
                f"{shown} was started by Fumehood {other!a}, and this is {fumehood.__version__!a}",
                f"use that version, or `fumehood stop {shown}` and start it again",
            )
        sock.send(REPLY.pack(challenge.answer(theirs), challenge.fd, is_marshalled), _socket.MSG_NOSIGNAL)
        challenge.verify(challenge.receive(SECRET_SIZE))
    finally:
        challenge.close()


def explain(error: OSError | EOFError, shown: str) -> SetupError:
    if isinstance(error, OSError) and error.errno in (23, 24):  # ENFILE, EMFILE
        return DescriptorError.refusing("another connection")
    if isinstance(error, BlockingIOError):
        return SetupError(
            f"the supervisor of {shown} has not answered in {HANDSHAKE_SECONDS} seconds",
            "resume it if it is suspended, or try again",
        )
    return SetupError(
        f"cannot join {shown}: this process and the one at its socket could not verify each other",
        "join as the user and group that started it, in the same container, and from outside any sandbox",
    )
