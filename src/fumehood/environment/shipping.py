"""A layer as one compressed stream, for another machine's layer store.

The stream holds names and never paths. Each step makes one new name in the folder that is open, so no link
in a layer can lead the receiver elsewhere. It ends with the SHA-256 of all before it.
"""

import hashlib
import io
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from fumehood.environment import layers
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import FREE_SPACE, cause
from fumehood.ipc.spawn import spawn_python
from fumehood.ipc.trees.entries import CHUNK
from fumehood.ipc.trees.unpack import fill
from fumehood.kernel import namespaces

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"fumehood layer 1\n"
MAX_SIZE, MAX_ENTRIES = 64 << 30, 4_000_000  # as for an image
MAX_DEPTH = 256  # each folder on the way down holds a descriptor
MAX_STEP = 1 << 20  # room for a file's attributes
KEPT_DAYS, DAY = 7, 86400  # a received layer stays this long after its last use
OWNER = "received/"
DONE, DOCTOR = b"done", "run `fumehood doctor`"
READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# Of the overlay's own attributes, the others describe this machine's inodes.
OVERLAY, PORTABLE = "user.overlay.", ("user.overlay.opaque", "user.overlay.whiteout", "user.overlay.overlay.")


class Step(msgspec.Struct, array_like=True):
    """Makes one entry; a file's content follows. With no name, it leaves the open folder."""

    name: bytes = b""
    mode: int = 0  # with the type. A character device is a whiteout
    mtime_ns: int = 0
    size: int = 0
    target: bytes = b""  # of a symlink
    inode: int = 0  # not 0 if the file has more names. Only its first step has the content
    attributes: dict[bytes, bytes] = {}


def send(state: str, layer_id: str, write: Callable[[bytes], object]) -> None:
    """The caller holds a lease."""
    digest, compressor = hashlib.sha256(), zstd.ZstdCompressor(1)
    with _reporting(f"read layer {layer_id}"):
        for piece in _pieces(os.fsencode(layers.path(state, layer_id))):
            digest.update(piece)
            write(compressor.compress(piece))
    write(compressor.compress(digest.digest()) + compressor.flush())


def _pieces(top: bytes) -> Iterator[bytes]:
    """A set-up step may have closed a file to its own owner, and a layer in use must not be changed.

    So from there on a child reads it, in a user namespace. Its walk gives the same bytes in the same order.
    """
    done = 0
    with suppress(PermissionError):
        for piece in _folder(None, top, {}, 0):
            done += len(piece)
            yield piece
        return
    pid, sock = spawn_python("environment.shipping", site=True)
    try:
        sock.setblocking(True)
        sock.sendall(done.to_bytes(8) + top, socket.MSG_NOSIGNAL)
        sock.shutdown(socket.SHUT_WR)
        with open(sock.fileno(), "rb", closefd=False) as answer:
            while size := int.from_bytes(answer.read(4)):
                yield answer.read(size)
            if (outcome := answer.read()) != DONE:
                raise SetupError(f"cannot read a layer: {outcome.decode() or 'its reader ended'}", DOCTOR)
    finally:
        sock.close()  # which ends the child at its next write
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)


def main() -> None:
    """The child of `_pieces`. Each piece follows its size; after a size of 0 comes `DONE` or an error."""
    with suppress(ConnectionError), open(3, "rb", closefd=False) as source, open(3, "wb") as answer:
        skip, top, outcome = int.from_bytes(source.read(8)), source.read(), DONE
        try:
            uid, gid = os.geteuid(), os.getegid()
            namespaces.unshare(namespaces.FLAGS["user"])
            namespaces.map_ids(uid, gid, uid, gid)
            for piece in _folder(None, top, {}, 0):
                if rest := piece[skip:]:
                    answer.write(len(rest).to_bytes(4) + rest)
                skip = max(skip - len(piece), 0)
        except (OSError, FumehoodError) as error:
            outcome = (cause(error) if isinstance(error, OSError) else error.message).encode(errors="replace")
        answer.write(bytes(4) + outcome)


def _encoded(step: Step) -> bytes:
    data = msgspec.msgpack.encode(step)
    return len(data).to_bytes(4) + data


def _folder(parent: int | None, name: bytes, inodes: dict[int, int], depth: int) -> Iterator[bytes]:
    if depth > MAX_DEPTH:
        raise SetupError(
            f"a layer's folders are over {MAX_DEPTH} deep", "remove them in the last set-up step"
        )
    found = os.lstat(name, dir_fd=parent)
    with _opened(name, READING | os.O_DIRECTORY, parent) as fd:
        step = Step(name if depth else b".", found.st_mode, found.st_mtime_ns, attributes=_attributes(fd))
        yield (b"" if depth else MAGIC) + _encoded(step)
        for child in sorted(map(os.fsencode, os.listdir(fd))):
            if stat.S_ISDIR((inner := os.lstat(child, dir_fd=fd)).st_mode):
                yield from _folder(fd, child, inodes, depth + 1)
            else:
                yield from _entry(fd, child, inner, inodes)
    yield _encoded(Step())


def _entry(parent: int, name: bytes, found: os.stat_result, inodes: dict[int, int]) -> Iterator[bytes]:
    step, is_known = Step(name, found.st_mode, found.st_mtime_ns), found.st_ino in inodes
    if stat.S_ISLNK(found.st_mode):
        step.target = os.readlink(name, dir_fd=parent)
    elif stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
        step.inode = inodes.setdefault(found.st_ino, len(inodes) + 1)
    if is_known or not stat.S_ISREG(found.st_mode):
        yield _encoded(step)
        return
    with _opened(name, READING, parent) as fd:
        step.size, step.attributes = found.st_size, _attributes(fd)
        yield _encoded(step)
        while piece := os.read(fd, CHUNK):
            yield piece


@contextmanager
def _opened(name: bytes, flags: int, parent: int | None) -> Iterator[int]:
    fd = os.open(name, flags, 0o600, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _is_portable(name: str) -> bool:
    return name.startswith(PORTABLE if name.startswith(OVERLAY) else "user.")


def _attributes(fd: int) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.getxattr(fd, name) for name in os.listxattr(fd) if _is_portable(name)}


def receive(state: str, layer_id: str, source: io.BufferedIOBase) -> None:
    """Stores the layer under the sender's ID, whole or not at all."""
    layers.path(state, layer_id)  # which checks the ID
    with layers.new(state) as draft:
        with _reporting(f"store layer {layer_id}"), zstd.ZstdFile(source) as stream:
            Receiver(stream, draft).run()
        with layers.hold(state):
            draft.commit_as(layer_id)
            missing(state, [layer_id])


class Receiver:
    def __init__(self, stream: io.BufferedIOBase, draft: layers.Draft) -> None:
        self.stream, self.draft, self.digest = stream, draft, hashlib.sha256()
        self.size = self.entries = 0
        self.links = f"{draft.folder}/links"  # a name for each file that has several, outside the layer
        self.inodes: set[int] = set()

    def run(self) -> None:
        if self.read(len(MAGIC)) != MAGIC:
            raise ValueError("it is not in this release's format")
        os.mkdir(self.links, 0o700)
        with _opened(os.fsencode(self.draft.path), READING | os.O_DIRECTORY, None) as fd:
            self.fill_folder(fd, self.step(), 0)
        if self.digest.digest() != self.stream.read(33):
            raise ValueError("its digest is wrong")
        for inode in self.inodes:
            os.unlink(f"{self.links}/{inode}")
        os.rmdir(self.links)

    def read(self, size: int) -> bytes:
        if len(data := self.stream.read(size)) < size:
            raise EOFError("it ended early")
        self.digest.update(data)
        return data

    def step(self) -> Step:
        if (length := int.from_bytes(self.read(4))) > MAX_STEP:
            raise ValueError("an entry is too long")
        step = msgspec.msgpack.decode(self.read(length), type=Step)
        self.size, self.entries = self.size + abs(step.size), self.entries + bool(step.name)
        if self.size > MAX_SIZE or self.entries > MAX_ENTRIES:
            raise ValueError(f"it is over {MAX_SIZE >> 30} GiB or {MAX_ENTRIES:,} entries")
        return step

    def fill_folder(self, fd: int, own: Step, depth: int) -> None:
        while (step := self.step()).name:
            if b"/" in step.name or step.name in (b".", b"..") or depth > MAX_DEPTH:
                raise ValueError("an entry is out of place")
            if stat.S_ISDIR(step.mode):
                os.mkdir(step.name, 0o700, dir_fd=fd)
                with _opened(step.name, READING | os.O_DIRECTORY, fd) as inner:
                    self.fill_folder(inner, step, depth + 1)
            elif stat.S_ISREG(step.mode):
                self.make_file(fd, step)
            else:
                _make_other(fd, step)
        _finish(fd, own, 0o3777)

    def make_file(self, parent: int, step: Step) -> None:
        if step.inode in self.inodes:
            return os.link(f"{self.links}/{step.inode}", step.name, dst_dir_fd=parent)
        with _opened(step.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, parent) as fd:
            fill(os.dup(fd), (self.read(min(CHUNK, left)) for left in range(step.size, 0, -CHUNK)))
            if step.inode:
                os.link(step.name, f"{self.links}/{step.inode}", src_dir_fd=parent)
                self.inodes.add(step.inode)
            _finish(fd, step, 0o1777)


def _make_other(parent: int, step: Step) -> None:
    kind = stat.S_IFMT(step.mode)
    if kind == stat.S_IFLNK:
        os.symlink(step.target, step.name, dir_fd=parent)
    elif kind in (stat.S_IFCHR, stat.S_IFIFO, stat.S_IFSOCK):
        os.mknod(step.name, kind, 0, dir_fd=parent)  # always device 0:0, which opens nothing
        os.chmod(step.name, step.mode & 0o777, dir_fd=parent)
        if kind == stat.S_IFCHR:  # or the kernel lists it, in a folder that lies in one layer only
            os.setxattr(parent, f"{OVERLAY}origin", b"")
    else:
        raise ValueError("an entry is of no known type")
    os.utime(step.name, ns=(step.mtime_ns, step.mtime_ns), dir_fd=parent, follow_symlinks=False)


def _finish(fd: int, step: Step, most_mode: int) -> None:
    for name, value in step.attributes.items():
        if not _is_portable(os.fsdecode(name)):
            raise ValueError("an entry has an attribute that is not carried")
        os.setxattr(fd, name, value)
    os.utime(fd, ns=(step.mtime_ns, step.mtime_ns))
    os.chmod(fd, step.mode & most_mode)


def missing(state: str, ids: Iterable[str]) -> list[str]:
    """Those that have to be sent. The others now stay for `KEPT_DAYS`."""
    absent, today, ids = [], int(time.time()) // DAY, list(dict.fromkeys(ids))
    with layers.hold(state):
        for layer_id in ids:
            if layers.exists(state, layer_id):
                layers.keep(state, f"{OWNER}{today}/{layer_id}", [layer_id])
            else:
                absent.append(layer_id)
    return absent


def prune(state: str, unused_since: float | None = None) -> bool:
    """Releases the received layers that were last used before then, for `layers.collect`."""
    last_day = (time.time() - KEPT_DAYS * DAY if unused_since is None else unused_since) / DAY
    old = [one for one in layers.owners(state) if one.startswith(OWNER) and int(one.split("/")[1]) < last_day]
    for owner in old:
        layers.release(state, owner)
    return bool(old)


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except FumehoodError:
        raise
    except OSError as error:
        raise SetupError(f"cannot {action}: {cause(error)}", f"if the disk is full, {FREE_SPACE}") from None
    except (ValueError, EOFError, OverflowError, zstd.ZstdError, msgspec.DecodeError) as error:
        raise SetupError(f"cannot {action}: {error}", "try again; if it lasts, check the network") from None
