"""The files of a local image, in a folder or a tar archive. No name or link leads out of either."""

import gzip
import importlib
import os
import posixpath
import stat
import tarfile
import tempfile
import zlib
from contextlib import ExitStack
from typing import IO, Any, NamedTuple, cast

from fumehood.environment.images.documents import MAX_SIZE, REBUILD, shown
from fumehood.environment.images.places import open_beneath
from fumehood.environment.images.progress import Progress
from fumehood.errors import SetupError
from fumehood.evidence.state import cause
from fumehood.protocols.codings import ZSTD

MAX_MEMBERS = 20_000  # a layer takes at most four
MAX_HEADER = 16 << 10  # bytes of one long name or PAX record
MAX_HEADERS = 32 << 20  # bytes of all
MAX_LINKS = 8
PIECE = 1 << 20
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class Span(NamedTuple):
    fd: int
    offset: int
    size: int


class Folder:
    def __init__(self, fd: int, stack: ExitStack) -> None:
        self.fd, self.stack = fd, stack

    def find(self, name: str) -> Span | None:
        try:
            fd = open_beneath(self.fd, name)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise SetupError(f"cannot read its {shown(name)}: {cause(error)}", REBUILD) from None
        self.stack.callback(os.close, fd)
        status = os.fstat(fd)
        return Span(fd, 0, status.st_size) if stat.S_ISREG(status.st_mode) else None


class Archive:
    """Only headers are parsed. A member is read where it lies."""

    def __init__(self, fd: int) -> None:
        self.fd, self.members = fd, dict[str, tarfile.TarInfo]()
        try:
            with tarfile.open(fileobj=cast(IO[bytes], Headers(fd)), mode="r:") as archive:
                for count, member in enumerate(archive):
                    if count == MAX_MEMBERS or len(archive.pax_headers) > 100:
                        raise ValueError(f"it has more than {MAX_MEMBERS:,} members, or 100 global headers")
                    if member.size < 0 or member.issparse():
                        raise ValueError("a member is sparse, or has a negative size")
                    self.members[posixpath.normpath(member.name)] = member
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            raise SetupError(f"it is not a whole tar archive: {shown(str(error))}", REBUILD) from None

    def find(self, name: str) -> Span | None:
        """`docker save` writes a repeated layer as a link to the first."""
        for _ in range(MAX_LINKS):
            name = posixpath.normpath(name)
            if name.startswith(("/", "../")):
                raise SetupError(f"it names {shown(name)}, which is outside the archive", REBUILD)
            if not (member := self.members.get(name)):
                break
            if member.isreg():
                return Span(self.fd, member.offset_data, member.size)
            if not (member.issym() or member.islnk()):
                break
            name = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
        return None


class Headers:
    """The file as `tarfile` sees it, which would otherwise read a header of any size into memory."""

    def __init__(self, fd: int) -> None:
        self.fd, self.at, self.left = fd, 0, MAX_HEADERS

    def tell(self) -> int:
        return self.at

    def seek(self, at: int) -> None:
        if not 0 <= at < 1 << 62:
            raise ValueError("a member has an impossible size")
        self.at = at

    def read(self, size: int) -> bytes:
        self.left -= size
        if not 0 <= size <= MAX_HEADER or self.left < 0:
            raise ValueError("its headers are too large")
        data = os.pread(self.fd, size, self.at)
        self.at += len(data)
        return data


def open_archive(fd: int, scratch: str, stack: ExitStack, progress: Progress) -> Archive:
    """A compressed one is first expanded into a file with no name, of which a kill leaves nothing."""
    magic = os.pread(fd, 4, 0)
    if not magic.startswith((GZIP_MAGIC, ZSTD_MAGIC)):
        return Archive(fd)
    codec: Any = importlib.import_module(ZSTD) if magic == ZSTD_MAGIC else gzip
    faults = (EOFError, zlib.error, getattr(codec, "ZstdError", gzip.BadGzipFile))
    plain = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
    progress.begin("expanding", os.fstat(fd).st_size)
    try:
        with open(fd, "rb", closefd=False) as packed, codec.open(packed) as stream:
            while piece := stream.read(PIECE):
                if plain.tell() + len(piece) > MAX_SIZE:
                    raise SetupError(f"it expands to more than {MAX_SIZE >> 30} GiB", "use a smaller image")
                plain.write(piece)
                progress.advance(packed.tell() - progress.done)
    except faults as error:
        raise SetupError(f"it cannot be decompressed: {shown(str(error))}", REBUILD) from None
    plain.flush()
    return Archive(plain.fileno())
