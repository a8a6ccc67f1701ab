"""Listening sockets for a broker, which can bind no port itself."""

import _socket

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
