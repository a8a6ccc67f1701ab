"""A layer's bytes, decompressed a piece at a time, and hashed on the way."""

import hashlib
import sys
import zlib
from collections.abc import Iterator
from itertools import chain

from fumehood.environment.unpack.calls import Allowance, BadLayer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE = 256 << 10  # bytes: it stays in the processor's cache from decompression to the write
OTHER_FORMS = {b"BZh91AY&SY": "bzip2", b"\xfd7zXZ\0": "xz"}


class Stream:
    def __init__(self, pieces: Iterator[bytes], hash_name: str, allowance: Allowance) -> None:
        self._pieces, self._allowance = decompressed(pieces), allowance
        self._hash = hashlib.new(hash_name)
        self._left = memoryview(b"")

    def some(self, most: int) -> memoryview:
        """Empty only at the end."""
        if not self._left:
            piece = next(self._pieces, b"")
            self._allowance.take_bytes(len(piece))
            self._hash.update(piece)
            self._left = memoryview(piece)
        part, self._left = self._left[:most], self._left[most:]
        return part

    def parts(self, size: int) -> Iterator[memoryview]:
        while size:
            if not (part := self.some(size)):
                raise BadLayer("the archive is cut short")
            size -= len(part)
            yield part

    def read(self, size: int) -> bytes:
        """Short only at the end."""
        data = bytes(self.some(size)) if size else b""
        while len(data) < size and (part := self.some(size - len(data))):
            data += part
        return data

    def finish(self) -> str:
        """The digest, which covers what follows the archive's end too."""
        while self.some(PIECE):
            pass
        return self._hash.hexdigest()


def decompressed(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """No piece is empty. The first bytes tell the form, as they do for Docker: media types can be wrong."""
    start = b""
    while len(start) < 10 and (piece := next(pieces, b"")):
        start += piece
    for magic, name in OTHER_FORMS.items():
        if start.startswith(magic):
            raise BadLayer(f"it is compressed with {name}, and only gzip and zstd are supported")
    pieces = chain([start], pieces)
    is_skippable_frame = start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5
    if start.startswith(b"\x1f\x8b\x08"):
        pieces = _gunzip(pieces)
    elif start.startswith(b"\x28\xb5\x2f\xfd") or is_skippable_frame:
        pieces = _unzstd(pieces)
    try:
        yield from filter(None, pieces)
    except (zlib.error, zstd.ZstdError) as error:
        raise BadLayer(f"it cannot be decompressed: {error}") from None


def _gunzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    member = zlib.decompressobj(31)
    for data in pieces:
        while data:
            if member.eof:
                if not (data := data.lstrip(b"\0")):  # gzip allows padding
                    break
                member = zlib.decompressobj(31)
            yield member.decompress(data, PIECE)
            data = member.unused_data if member.eof else member.unconsumed_tail
    if not member.eof:
        raise BadLayer("its gzip stream is cut short")


def _unzstd(pieces: Iterator[bytes]) -> Iterator[bytes]:
    frame = zstd.ZstdDecompressor()  # it refuses a window of more than 128 MiB
    for data in pieces:
        while data or not (frame.eof or frame.needs_input):
            if frame.eof:
                frame = zstd.ZstdDecompressor()
            yield frame.decompress(data, PIECE)
            data = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise BadLayer("its zstd stream is cut short")
