"""The results of set-up steps.

steps/KEY/          one step, on one stack of layers, in one project. Whoever builds it locks the folder
  VARIANT.json      its result with one set of grants. The file's time is that of its last use
steps/memos/KEY     small facts that can be lost
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec

from fumehood.environment import layers

VERSION = 1
OWNER = "step/"
WAIT_SECONDS = 0.05


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    layers: tuple[str, ...]  # the whole stack
    images: tuple[str, ...] = ()  # the digests of those that it was made from
    grants: tuple[str, ...] = ()  # hashes of the hosts and services that the step could reach
    had_denials: bool = False  # so with more grants it might have done more
    is_tainted: bool = False
    notes: tuple[str, ...] = ()
    outputs: tuple[bytes, ...] = ()  # what was written in the workspace's folder

    def serves(self, grants: Collection[str]) -> bool:
        """A policy gets nothing that it could not have fetched itself."""
        return set(self.grants) == set(grants) if self.had_denials else set(self.grants) <= set(grants)


def key_of(*parts: object) -> str:
    """The parts are text, numbers and bytes, in tuples and lists. Text need not be UTF-8."""
    return hashlib.sha256(ascii((VERSION, parts)).encode()).hexdigest()


def variant_of(grants: Collection[str]) -> str:
    return key_of(sorted(grants))[:16] + ".json"


def read(path: str) -> Record | None:
    """One that is damaged, or of another version, is only a miss."""
    try:
        with open(path, "rb") as file:
            record = msgspec.json.decode(file.read(), type=Record)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None
    return record if record.version == VERSION and all(map(layers.is_id, record.layers)) else None


def find(state: str, key: str, grants: Collection[str]) -> Record | None:
    folder, exact = f"{state}/steps/{key}", variant_of(grants)
    for name in sorted(layers.names_in(folder), key=lambda name: (name != exact, name)):
        record = read(f"{folder}/{name}") if name.endswith(".json") else None
        if record and record.serves(grants) and all(layers.exists(state, one) for one in record.layers):
            with suppress(OSError):
                os.utime(f"{folder}/{name}")
            return record
    return None


def has_others(state: str, key: str, grants: Collection[str]) -> bool:
    """Whether there is a result that does not serve these grants."""
    folder = f"{state}/steps/{key}"
    found = (read(f"{folder}/{name}") for name in layers.names_in(folder) if name.endswith(".json"))
    return any(record and not record.serves(grants) for record in found)


def save(state: str, key: str, record: Record) -> Record:
    """Call it under `building`, while the layers are held."""
    name = f"{key}/{variant_of(record.grants)}"
    with suppress(FileNotFoundError):
        os.unlink(f"{state}/steps/{name}")  # its layers are about to be let go
    layers.keep(state, OWNER + name, record.layers)
    write(f"{state}/steps/{name}", msgspec.json.encode(record))
    return record


def write(path: str, content: bytes) -> None:
    with open(part := f"{path}.{os.urandom(6).hex()}.part", "wb") as file:
        file.write(content)
    os.rename(part, path)


@contextmanager
def building(state: str, key: str, on_wait: Callable[[], object]) -> Iterator[None]:
    """One process or thread at a time. The kernel frees the lock of one that is killed."""
    folder = f"{state}/steps/{key}"
    os.makedirs(f"{state}/steps", 0o700, exist_ok=True)
    while (fd := locked(folder)) is None:
        on_wait()
        time.sleep(WAIT_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):
            os.rmdir(folder)  # if nothing was saved
        fcntl.flock(fd, fcntl.LOCK_UN)  # a process that was forked meanwhile holds a copy
        os.close(fd)


def locked(folder: str) -> int | None:
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    fd = None
    with suppress(FileNotFoundError, BlockingIOError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(fd), os.stat(folder)):  # or its last holder has removed it
            return fd
    if fd is not None:
        os.close(fd)
    return None


def recall(state: str, key: str) -> str:
    try:
        with open(f"{state}/steps/memos/{key}") as file:
            os.utime(file.fileno())
            return file.read()
    except (OSError, ValueError):
        return ""


def remember(state: str, key: str, text: str) -> None:
    with suppress(OSError):
        os.makedirs(f"{state}/steps", 0o700, exist_ok=True)
        os.makedirs(f"{state}/steps/memos", 0o700, exist_ok=True)
        write(f"{state}/steps/memos/{key}", text.encode())


def prune(state: str, unused_since: float, dry_run: bool = False) -> list[str]:
    """Forgets the results that no launch has used since that time. `layers.collect` then frees the space."""
    for name in () if dry_run else layers.names_in(f"{state}/steps/memos"):
        with suppress(FileNotFoundError):
            if os.stat(path := f"{state}/steps/memos/{name}").st_mtime < unused_since:
                os.unlink(path)
    return forget(state, lambda path: os.stat(path).st_mtime < unused_since, dry_run)


def forget_image(state: str, digest: str) -> list[str]:
    """Forgets every result that was made from this image."""
    return forget(state, lambda path: digest in getattr(read(path), "images", ()), dry_run=False)


def forget(state: str, is_unwanted: Callable[[str], bool], dry_run: bool) -> list[str]:
    """Also clears up after builds that were killed. A step that is being built is left alone."""
    kept: dict[str, set[str]] = {key: set() for key in layers.names_in(f"{state}/steps") if key != "memos"}
    for owner in layers.owners(state):
        if owner.startswith(OWNER) and owner.endswith(".json"):
            key, _, name = owner.removeprefix(OWNER).partition("/")
            kept.setdefault(key, set()).add(name)
    forgotten = []
    for key, names in sorted(kept.items()):
        os.makedirs(f"{state}/steps", 0o700, exist_ok=True)
        if (fd := locked(folder := f"{state}/steps/{key}")) is None:
            continue
        try:
            there = set(os.listdir(folder))
            records = {name for name in there if name.endswith(".json")}
            wanted = {name for name in records if not is_unwanted(f"{folder}/{name}")}
            forgotten += [key] * len(records - wanted)
            for name in () if dry_run else (names | there) - wanted:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}")
                layers.release(state, f"{OWNER}{key}/{name}")
            with suppress(OSError):
                os.rmdir(folder)
        finally:
            os.close(fd)
    return forgotten
