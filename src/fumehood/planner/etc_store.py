"""Writes copies of /etc into the state folder, and prunes those that nothing uses."""

import contextlib
import errno
import fcntl
import hashlib
import marshal
import os
import shutil
import time

from fumehood.planner.etc import EtcSelection

MIN_FREE = 64 << 20  # a cache must not take the room that the logs need
UNUSED_SECONDS = 3600  # far longer than from a plan to the init that locks its copy
INDEX_SECONDS = 30 * 86400


def prepare(store: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(store, 0o700)
    _prune(store)
    disk = os.statvfs(store)
    if disk.f_bavail * disk.f_frsize < MIN_FREE:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def add(store: str, chosen: EtcSelection, key: bytes) -> str:
    """The name of a copy with this content. It appears whole or not at all, and never changes."""
    content = key, sorted(chosen.folders), sorted(chosen.files.items()), sorted(chosen.links.items())
    name = hashlib.sha256(marshal.dumps(content, 2)).hexdigest()[:24]
    folder = f"{store}/{name}"
    with open(f"{folder}.lock", "wb"):  # which also marks it as used
        if os.path.isdir(folder):
            return name
    draft = _draft_of(folder)
    try:
        _write(draft, chosen)
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(folder):  # or another caller was first
            raise
    return name


def write_index(path: str, content: bytes) -> None:
    with open(draft := _draft_of(path), "wb") as file:
        file.write(content)
    os.rename(draft, path)


def _draft_of(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}.draft"


def _write(top: str, chosen: EtcSelection) -> None:
    for path in ("/etc", *sorted(chosen.folders)):
        os.mkdir(place := top + path.removeprefix("/etc"))
        os.chmod(place, 0o755)  # whatever the umask
    for path, (content, is_program) in chosen.files.items():
        with open(top + path.removeprefix("/etc"), "xb") as file:
            file.write(content)
            os.fchmod(file.fileno(), 0o755 if is_program else 0o644)
    for path, text in chosen.links.items():
        os.symlink(text, top + path.removeprefix("/etc"))


def _prune(store: str) -> None:
    now = time.time()
    for name in os.listdir(store):
        path = f"{store}/{name}"
        with contextlib.suppress(OSError):  # in use, or another caller is at it
            if now - os.lstat(path).st_mtime < (INDEX_SECONDS if name.endswith(".index") else UNUSED_SECONDS):
                continue
            if name.endswith(".lock"):
                with open(path, "rb+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(path)
                    # Renamed first, so that half a copy is never taken for a whole one.
                    os.rename(path.removesuffix(".lock"), path := _draft_of(path))
            if path.endswith((".draft", ".index")):
                shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
