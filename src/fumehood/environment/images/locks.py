"""Locks by name, between threads and processes. Each is a byte of one file, and ends with its holder."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fumehood.environment.images.records import downloads, store
from fumehood.environment.layers import RANGE
from fumehood.evidence.state import remove

POLL_SECONDS = 0.03


def attempt(fd: int, key: str, kind: int) -> bool:
    byte = int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:7])
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, RANGE.pack(kind, os.SEEK_SET, byte, 1, 0))
    except BlockingIOError:
        return False
    return True


@contextmanager
def holder(state: str) -> Iterator[int]:
    """A descriptor to take locks with. All end with the block."""
    os.makedirs(store(state), 0o700, exist_ok=True)
    fd = os.open(f"{store(state)}/lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield fd
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, RANGE.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
        os.close(fd)


@contextmanager
def locked(state: str, key: str, wait: Callable[[float], object]) -> Iterator[None]:
    """While another has the lock, `wait` is called with the seconds to pause. It may raise, to give up."""
    with holder(state) as fd:
        while not attempt(fd, key, fcntl.F_WRLCK):
            wait(POLL_SECONDS)
        yield


@contextmanager
def if_free(state: str, key: str) -> Iterator[bool]:
    with holder(state) as fd:
        yield attempt(fd, key, fcntl.F_WRLCK)


def remove_download(state: str, digest: str) -> None:
    """Unless a pull is using it."""
    with holder(state) as fd:
        if all(attempt(fd, f"{role} {digest}", fcntl.F_WRLCK) for role in ("use", "write")):
            remove(f"{downloads(state)}/{digest}")
            remove(f"{downloads(state)}/{digest}.part")
