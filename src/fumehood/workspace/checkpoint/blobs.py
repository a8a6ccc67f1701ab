"""The content-addressed store that all checkpoints share."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fumehood.errors import FumehoodError
from fumehood.evidence.state import checkpoints_folder, create, remove
from fumehood.workspace.files.nofollow import BLOCK, content_hash, reflink
from fumehood.workspace.files.tree import closing

VERSION = 1
SECTOR = 512  # the unit of st_blocks


class Blobs:
    """Use through `opened`. Content is never hard-linked in: a workload could write through the link."""

    def __init__(self, state: str) -> None:
        self.state, self.folder = state, checkpoints_folder(state)
        self.incoming = f"{self.folder}/blobs"  # where content is written before it has its name
        self.added = 0  # bytes of disk

    def path(self, digest: str) -> str:
        return f"{self.folder}/blobs/{digest[:2]}/{digest[2:]}"

    def _new_path(self, digest: str) -> str:
        return self.path(digest)

    def has(self, digest: str, size: int) -> bool:
        """Blobs are not flushed, so a power cut can leave one short."""
        try:
            return os.stat(self.path(digest)).st_size == size
        except FileNotFoundError:
            return False

    def read(self, digest: str) -> bytes:
        with open(self.path(digest), "rb") as file:
            data = file.read()
        if hashlib.sha256(data).hexdigest() != digest:
            raise ValueError(f"{self.path(digest)} is damaged")
        return data

    def add(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if not self.has(digest, len(data)):
            with self._temporary() as (fd, name):
                _write(fd, data)
                self._keep(fd, name, digest)
        return digest

    def add_file(self, source: int, size: int) -> str:
        """The name is the hash of the copy, so it is right even if the source changes meanwhile."""
        if size <= BLOCK and self.has(digest := content_hash(source), size):
            return digest
        with self._temporary() as (fd, name):
            digest = copy_and_hash(source, fd)
            if not self.has(digest, os.fstat(fd).st_size):
                self._keep(fd, name, digest)
        return digest

    def add_content(self, data: bytes) -> str:
        """As `add_file` would name a file that holds it."""
        with self._temporary() as (fd, name):
            _write(fd, data)
            self._keep(fd, name, digest := content_hash(fd))
        return digest

    def replace(self, name: str, data: bytes) -> None:
        """Writes one of the store's own files, whole or not at all."""
        with self._temporary() as (fd, temporary):
            _write(fd, data)
            _move(temporary, f"{self.folder}/{name}")

    def count(self, change: int = 0, *, total: int | None = None) -> int:
        """Updates the running size, and returns it."""
        with closing(os.open(f"{self.folder}/size", os.O_RDWR | os.O_CREAT, 0o600)) as fd:
            fcntl.flock(fd, fcntl.LOCK_EX)
            size = int.from_bytes(os.read(fd, 8)) + change if total is None else total
            os.pwrite(fd, size.to_bytes(8), 0)
            fcntl.flock(fd, fcntl.LOCK_UN)  # a child that another thread forked may have a copy
        return size

    @contextmanager
    def _temporary(self) -> Iterator[tuple[int, str]]:
        name = f"{self.incoming}/new-{os.urandom(8).hex()}"
        with closing(os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
            try:
                yield fd, name
            finally:
                remove(name)

    def _keep(self, fd: int, name: str, digest: str) -> None:
        _move(name, self._new_path(digest))
        self.added += os.fstat(fd).st_blocks * SECTOR


def _write(fd: int, data: bytes) -> None:
    with open(fd, "wb", closefd=False) as file:
        file.write(data)


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(target), 0o700)
        os.rename(source, target)


def copy_and_hash(source: int, target: int) -> str:
    """By a reflink where the disk has them. The target must be open for reading too."""
    return content_hash(target) if reflink(source, target) else content_hash(source, copy_to=target)


@contextmanager
def opened(state: str, *, alone_within: float | None = None) -> Iterator[Blobs]:
    """With `alone_within`, waits that many seconds for every other user to leave, or raises TimeoutError."""
    blobs = Blobs(state)
    with closing(create(f"{blobs.folder}/lock")) as lock:
        if alone_within is None:
            fcntl.flock(lock, fcntl.LOCK_SH)
        else:
            _lock_alone(lock, time.monotonic() + alone_within)
        try:
            _check_version(blobs)
            yield blobs
        finally:
            with suppress(OSError):
                if blobs.added:
                    blobs.count(blobs.added)
            fcntl.flock(lock, fcntl.LOCK_UN)


def _lock_alone(lock: int, deadline: float) -> None:
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() >= deadline:
            raise TimeoutError("the checkpoints are in use")
        time.sleep(0.02)


def _check_version(blobs: Blobs) -> None:
    stated = b""
    with suppress(FileNotFoundError), open(f"{blobs.folder}/version", "rb") as file:
        stated = file.read().strip()
    if stated and stated != b"%d" % VERSION:
        raise FumehoodError(
            f"the checkpoints in {blobs.folder} are from a newer Fumehood",
            "upgrade Fumehood, or run with --no-checkpoint",
        )
    os.makedirs(f"{blobs.folder}/blobs", 0o700, exist_ok=True)
    if not stated:
        blobs.replace("version", b"%d\n" % VERSION)
