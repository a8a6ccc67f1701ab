"""A network namespace that has only loopback, and a listener on its port 443 for a server outside it."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

HOLD = """
import fcntl, socket, struct
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
link, listener = socket.socket(fileno=0), socket.create_server(("127.0.0.1", 443))
socket.send_fds(link, [b"."], [listener.fileno()])
link.recv(1)
"""


@contextmanager
def own_network():
    """Yields the listener, and the words to put before a command that is to run there."""
    is_root = os.geteuid() == 0
    unshare = ["unshare", "--net", *([] if is_root else ["--map-current-user", "--keep-caps"])]
    nsenter = ["nsenter", "--net", *([] if is_root else ["--user", "--preserve-credentials"])]
    ours, theirs = socket.socketpair()
    with theirs:
        holder = subprocess.Popen([*unshare, sys.executable, "-Ic", HOLD], stdin=theirs)
    with holder, ours:
        _, [descriptor], *_ = socket.recv_fds(ours, 1, 1)
        os.set_inheritable(descriptor, False)
        with socket.socket(fileno=descriptor) as listener:
            yield listener, [*nsenter, f"--target={holder.pid}"]
