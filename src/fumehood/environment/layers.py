"""The layer store. A layer is a folder that never changes, in the form of an overlay's upper folder.

    layers/v1/            closed to other users, whatever modes lie inside
      ID/files/           the layer
      ID/durable          made once all of it is on the disk
      unsynced/ID.BOOT    until then. After another boot such a layer may be torn, so it counts as missing
      drafts/ID/          being made
      kept/HASH           one owner's lasting references
      lock                its byte number ID is locked by whoever uses, makes or removes that layer

The kernel drops a lock with its last descriptor, so a killed process leaves none.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import struct
import time
from contextlib import contextmanager, suppress
from functools import cache

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import FREE_SPACE, cause, remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

ID_LENGTH = 15  # hexadecimal digits: as a number, an ID is an offset in the lock file
WHOLE_STORE = 1 << 61  # the byte that `hold` shares, and that a collector takes for itself
MAX_MERGED = 64  # layers at a time, as each costs a descriptor
RANGE = struct.Struct("hhqqi4x")  # struct flock


class MissingLayer(SetupError):
    """It was removed, or the machine stopped before it was on the disk."""


class Draft:
    """A layer in the making. Fill `path`, then commit."""

    def __init__(self, state: str, layer_id: str) -> None:
        self.state, self.id = state, layer_id
        self.folder = f"{store(state)}/drafts/{layer_id}"
        self.path = f"{self.folder}/files"

    def commit(self, *, sync: bool = True) -> str:
        """Without `sync` the layer can be used at once, and reaches the disk a moment later: see `flush`."""
        from fumehood.environment import syncing

        top = store(self.state)
        with _reporting("store a layer"):
            if sync:
                syncing.flush_disk(top)
            touch(f"{self.folder}/durable" if sync else _unsynced_mark(self.state, self.id))
            os.rename(self.folder, f"{top}/{self.id}")
            if sync:
                syncing.flush_folders(f"{top}/{self.id}", top)
            else:
                syncing.call_soon(flush, self.state)
        return self.id

    def commit_as(self, layer_id: str) -> None:
        """For a copy of another store's layer. One that is here already stays. Call it under `hold`."""
        folder = os.path.dirname(path(self.state, layer_id))
        with _lock_file(self.state) as fd, _reporting("store a layer"):
            while not exists(self.state, layer_id):
                # Not by waiting for the lock, which a sandbox may get first if another copy is committed.
                if not _lock(fd, int(layer_id, 16), fcntl.F_WRLCK, wait=False):
                    time.sleep(0.01)
                elif not exists(self.state, layer_id):
                    _try_removing(folder)  # a torn one
                    self.id = layer_id
                    self.commit()


def store(state: str) -> str:
    return f"{state}/layers/v1"


def is_id(name: object) -> bool:
    return isinstance(name, str) and len(name) == ID_LENGTH and not name.strip("0123456789abcdef")


def path(state: str, layer_id: str) -> str:
    if not is_id(layer_id):  # IDs are read from records, and become file names
        raise SetupError(f"{layer_id!r} is not a layer's ID", "remove the image or snapshot that names it")
    return f"{store(state)}/{layer_id}/files"


def exists(state: str, layer_id: str) -> bool:
    """Whether it is there, and whole. Under `hold`, it stays so."""
    # In this order, because a flush makes the second mark before it removes the first.
    files = path(state, layer_id)
    is_whole = _is_there(_unsynced_mark(state, layer_id)) or _is_durable(state, layer_id)
    return is_whole and _is_there(files)


def listed(state: str) -> list[str]:
    return sorted(name for name in names_in(store(state)) if is_id(name) and exists(state, name))


@contextmanager
def hold(state: str) -> Iterator[None]:
    """No layer is removed meanwhile. For the steps from finding or making a layer to `keep` or `lease`.

    It may be nested. `collect` waits for it, so do not call that inside.
    """
    with _lock_file(state) as fd:
        _lock(fd, WHOLE_STORE, fcntl.F_RDLCK)
        yield


@contextmanager
def new(state: str) -> Iterator[Draft]:
    """An empty draft, which is removed unless committed. The layer is leased until the block ends."""
    draft = Draft(state, os.urandom(8).hex()[:ID_LENGTH])
    with _lock_file(state) as fd:
        _lock(fd, int(draft.id, 16), fcntl.F_RDLCK)
        try:
            with _reporting("make a layer"):
                _sweep_drafts(state)
                os.mkdir(draft.folder, 0o700)
                os.mkdir(draft.path)
                os.chmod(draft.path, 0o755)
            yield draft
        finally:
            _try_removing(draft.folder)


def adopt(state: str, folder: str, *, sync: bool = True) -> str:
    """Moves a folder that nothing writes any more into the store. Call it under `hold`.

    If that fails, the folder is where it was.
    """
    with new(state) as draft, _reporting(f"make a layer of {folder}"):
        _move_folder(folder, draft.path)
        try:
            return draft.commit(sync=sync)
        except BaseException:
            _move_folder(draft.path if _is_there(draft.path) else path(state, draft.id), folder)
            raise


def lease(state: str, ids: Iterable[str]) -> int:
    """A descriptor. The layers stay until it is closed, in every process that has a copy."""
    fd = _open_lock_file(state)
    try:
        for layer_id in ids:
            _require(state, layer_id)  # or this would wait while it is being removed
            _lock(fd, int(layer_id, 16), fcntl.F_RDLCK)
            _require(state, layer_id)
    except BaseException:
        os.close(fd)
        raise
    return fd


def keep(state: str, owner: str, ids: Iterable[str]) -> None:
    """The layers stay until `release`. They replace what the owner kept before."""
    from fumehood.environment import syncing

    ids, target = list(ids), _kept_path(state, owner)
    with hold(state), _reporting("keep a layer"):
        for layer_id in ids:
            _require(state, layer_id)
        # A reference to an unsynced layer reaches the disk with it. One that replaces another cannot wait.
        sync = all(_is_durable(state, layer_id) for layer_id in ids) or _is_there(target)
        part = f"{target}.{os.urandom(6).hex()}.part"
        try:
            with open(part, "wb") as file:
                file.write(os.fsencode(f"{' '.join(ids)}\n{owner}"))
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            os.rename(part, target)
        finally:
            remove(part)
        if sync:
            syncing.flush_folders(os.path.dirname(target))


def release(state: str, owner: str) -> None:
    """The next `collect` frees the space."""
    with _reporting("release a layer"):
        remove(_kept_path(state, owner))


def owners(state: str) -> dict[str, list[str]]:
    """Who keeps which layers."""
    found, folder = {}, f"{store(state)}/kept"
    with _reporting("read which layers are kept"):
        for name in names_in(folder):
            if not name.endswith(".part"):
                with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                    ids, _, owner = os.fsdecode(file.read()).partition("\n")
                    found[owner or name] = list(filter(is_id, ids.split()))
    return found


def collect(state: str) -> int:
    """Removes each layer that is neither kept nor leased, and what dead makers left. Returns how many layers.

    It needs no free space.
    """
    from fumehood.environment import syncing

    top = store(state)
    if not _is_there(top):
        return 0
    with _reporting("remove unused layers"):
        _sweep_drafts(state)
        if unused := _unmark_unused(state):
            syncing.flush_folders(*(f"{top}/{name}" for name in unused))  # no mark may outlast a file
            _remove_unlocked(state, top, unused)
    with suppress(SetupError):
        flush(state)
    return len(unused)


def flush(state: str) -> None:
    """Puts every layer that was committed without `sync` on the disk.

    A thread does so within seconds, and so does a normal exit. Call it before `os._exit`.
    """
    from fumehood.environment import syncing

    top = store(state)
    with _reporting("write layers to the disk"):
        marks = [name.partition(".") for name in names_in(f"{top}/unsynced")]
        ready = [name for name, _, boot in marks if boot == _boot_id() and _is_there(f"{top}/{name}")]
        if ready:
            syncing.flush_disk(top)
        if not marks:
            return
        with hold(state):
            for name, _, boot in marks:
                if name in ready and _is_there(_unsynced_mark(state, name)):  # it was not collected
                    touch(f"{top}/{name}/durable")
                elif boot == _boot_id() and (_is_there(f"{top}/drafts/{name}") or _is_there(f"{top}/{name}")):
                    continue  # it was committed after the disk was flushed
                remove(f"{top}/unsynced/{name}.{boot}")
        if ready:
            syncing.flush_disk(top)


def size(state: str, ids: str | Iterable[str]) -> int:
    """Bytes on the disk, of one layer or several. A file that two layers share counts in both."""
    from fumehood.environment import merging

    with _reporting("measure a layer"):
        return sum(
            merging.measured(path(state, one))[1] for one in ({ids} if isinstance(ids, str) else set(ids))
        )


def shorten(state: str, ids: Sequence[str], *, sync: bool = False) -> list[str]:
    """A stack of at most `merging.MAX_STACK` layers that shows the same files. Call it under `hold`."""
    from fumehood.environment import merging

    with hold(state), _reporting("merge layers"):
        for layer_id in ids:
            _require(state, layer_id)
        if len(ids) <= merging.MAX_STACK:
            return list(ids)
        start = merging.first_to_merge([path(state, layer_id) for layer_id in ids])
        return [*ids[:start], merged(state, list(ids[start:]), sync=sync)]


def merged(state: str, ids: list[str], *, sync: bool = False) -> str:
    """One layer in the place of several, which forks of one snapshot share. Call it under `hold`."""
    from fumehood.environment import merging, trees

    highest, parts = path(state, ids[-1]), ids
    if is_id(known := merging.known_merge(highest, ids)) and exists(state, known):
        if sync:
            flush(state)
        return known
    while len(parts) > MAX_MERGED:
        parts = [merged(state, parts[:MAX_MERGED]), *parts[MAX_MERGED:]]
    with new(state) as draft:
        trees.run("merge", draft.path, *(path(state, layer_id) for layer_id in parts))
        merging.note_merge(highest, ids, draft.commit(sync=sync))
    return draft.id


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def touch(file: str) -> None:
    os.close(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600))


def _is_there(file: str) -> bool:
    """Any other error is raised, or a collector would take a kept layer for a torn one."""
    try:
        os.lstat(file)
    except FileNotFoundError:
        return False
    return True


def _is_durable(state: str, layer_id: str) -> bool:
    return _is_there(f"{store(state)}/{layer_id}/durable")


def _require(state: str, layer_id: str) -> None:
    with _reporting("read a layer"):
        if not exists(state, layer_id):
            raise MissingLayer(
                f"layer {layer_id} is gone: it was removed, or the machine stopped before it was on the disk",
                "pull the image or take the snapshot again",
            )


@cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip().decode()


def _unsynced_mark(state: str, layer_id: str) -> str:
    return f"{store(state)}/unsynced/{layer_id}.{_boot_id()}"


def _kept_path(state: str, owner: str) -> str:
    import hashlib

    return f"{store(state)}/kept/{hashlib.sha256(os.fsencode(owner)).hexdigest()}"


def _move_folder(source: str, target: str) -> None:
    """The kernel moves only a folder that may be written."""
    mode = os.lstat(source).st_mode
    if not stat.S_ISDIR(mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    os.chmod(source, mode | stat.S_IWUSR)
    try:
        os.rename(source, target)
        source = target
    finally:
        os.chmod(source, mode)


def _unmark_unused(state: str) -> list[str]:
    """The only part of a collection that others wait for. From here on these layers count as missing."""
    top, unused = store(state), []
    with _lock_file(state) as fd:
        _lock(fd, WHOLE_STORE, fcntl.F_WRLCK)
        kept = {layer_id for ids in owners(state).values() for layer_id in ids}
        for layer_id in filter(is_id, names_in(top)):
            is_kept = layer_id in kept and exists(state, layer_id)
            if not is_kept and _lock(fd, int(layer_id, 16), fcntl.F_WRLCK, wait=False):
                remove(_unsynced_mark(state, layer_id))
                remove(f"{top}/{layer_id}/durable")
                _lock(fd, int(layer_id, 16), fcntl.F_UNLCK)
                unused.append(layer_id)
        for name in names_in(f"{top}/kept"):
            if name.endswith(".part"):
                remove(f"{top}/kept/{name}")
    return unused


def _sweep_drafts(state: str) -> None:
    folder = f"{store(state)}/drafts"
    _remove_unlocked(state, folder, filter(is_id, names_in(folder)))


def _remove_unlocked(state: str, folder: str, ids: Iterable[str]) -> None:
    for layer_id in ids:
        with _lock_file(state) as fd:
            # It exists if it has been committed since it was listed.
            if _lock(fd, int(layer_id, 16), fcntl.F_WRLCK, wait=False) and not exists(state, layer_id):
                _try_removing(f"{folder}/{layer_id}")


def _try_removing(folder: str) -> None:
    """What cannot be removed now is tried again at the next sweep."""
    from fumehood.environment.removal import remove_entry

    with suppress(OSError):
        remove_entry(None, os.fsencode(folder))


def _open_lock_file(state: str) -> int:
    top = store(state)
    with _reporting("open the layer store"):
        with suppress(FileNotFoundError):
            return os.open(f"{top}/lock", os.O_RDWR)
        for folder in (os.path.dirname(top), top, f"{top}/drafts", f"{top}/kept", f"{top}/unsynced"):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
        return os.open(f"{top}/lock", os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def _lock_file(state: str) -> Iterator[int]:
    fd = _open_lock_file(state)
    try:
        yield fd
    finally:
        # Closing is not enough, as a process that another thread has forked holds a copy.
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, RANGE.pack(fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0))
        os.close(fd)


def _lock(fd: int, byte: int, kind: int, *, wait: bool = True) -> bool:
    command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
    with _reporting("lock the layer store"):
        try:
            fcntl.fcntl(fd, command, RANGE.pack(kind, os.SEEK_SET, byte, 1, 0))
        except BlockingIOError:
            return False
    return True


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FumehoodError):
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = FREE_SPACE if is_full else "run `fumehood doctor`"
        raise SetupError(f"cannot {action}: {cause(error)}", remedy) from None
