"""What the supervisor does to sockets in a broker's stead: a broker can bind no port itself."""

import _socket
import struct

BACKLOG = 1024


def prepared(sock: _socket.socket, port: int | None) -> int:
    """Its descriptor. With a port, it listens there on loopback."""
    try:
        if port:
            sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            sock.bind(("::1" if sock.family == _socket.AF_INET6 else "127.0.0.1", port))
            sock.listen(BACKLOG)
        return sock.detach()
    finally:
        sock.close()


def reset(fd: int) -> None:
    """Closes a connection so that the peer sees an abort, and not the end of the data."""
    sock = _socket.socket(fileno=fd)
    try:
        sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, struct.pack("ii", 1, 0))
    finally:
        sock.close()
