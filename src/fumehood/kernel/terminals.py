"""Pseudo-terminals."""

import fcntl
import os

TIOCSPTLCK, TIOCGPTPEER = 0x40045431, 0x5441
FLAGS = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC


def open_pair() -> tuple[int, int]:
    """As `os.openpty`, which before glibc 2.33 looks a group up, and so may load an image's libraries."""
    master = os.open("/dev/ptmx", FLAGS)
    try:
        fcntl.ioctl(master, TIOCSPTLCK, bytes(4))
        return master, fcntl.ioctl(master, TIOCGPTPEER, FLAGS)
    except OSError:
        os.close(master)
        raise
