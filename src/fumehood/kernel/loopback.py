"""Who is at the other end of a TCP connection over IPv4 loopback, from the kernel's table of sockets."""

import os
import socket
import sys
from contextlib import suppress

ESTABLISHED = "01"  # a socket that has been closed is listed as root's
MAPPED = bytes(10) + b"\xff\xff"  # before an IPv4 address, in an IPv6 socket
TRIES = 3  # the table is read in pieces, and a row can be missed while others come and go


def is_from_this_user(connection: socket.socket) -> bool:
    """Or from root, who can act as this user anyway. False if the kernel does not say."""
    for _ in range(TRIES):
        for table, prefix in (("tcp", b""), ("tcp6", MAPPED)):
            with suppress(OSError), open(f"/proc/net/{table}") as rows:
                ends = [spelled(prefix, *end) for end in (connection.getpeername(), connection.getsockname())]
                for fields in map(str.split, rows):
                    if fields[1:4] == [*ends, ESTABLISHED]:
                        return int(fields[7]) in (0, os.geteuid())
    return False


def spelled(prefix: bytes, host: str, port: int) -> str:
    address = prefix + socket.inet_aton(host)
    words = (int.from_bytes(address[at : at + 4], sys.byteorder) for at in range(0, len(address), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
