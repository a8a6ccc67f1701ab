"""The socket that the server listens on."""

import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fumehood.errors import PolicyError, SetupError
from fumehood.evidence.state import cause

BACKLOG = 512


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]{1,253})):([0-9]{1,5})", text.lower())
    if not found or int(found[3]) > 65535:
        raise PolicyError(f"--listen {text!r} is not HOST:PORT", "write --listen 127.0.0.1:8700")
    return found[1] or found[2], int(found[3])


def on_port(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(
            f"cannot listen on {host}:{port}: {cause(error)}", "choose another address"
        ) from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return sock


@contextmanager
def on_path(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            remove_if_stale(path)
            os.fchmod(sock.fileno(), 0o600)  # the file is born with this mode
            sock.bind(path)
            sock.listen(BACKLOG)
            ours = os.lstat(path)
        except OSError as error:
            raise SetupError(
                f"cannot listen on {path}: {cause(error)}", "name another with --socket"
            ) from None
        try:
            yield sock
        finally:
            with suppress(OSError):
                if os.path.samestat(ours, os.lstat(path)):  # a successor may have taken the name
                    os.unlink(path)


def remove_if_stale(path: str) -> None:
    """A server that was killed leaves its socket behind."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise SetupError(f"{path} exists, and is not a socket", "name another with --socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            os.unlink(path)
            return
    raise SetupError(f"another server is listening on {path}", "stop it, or name another with --socket")
