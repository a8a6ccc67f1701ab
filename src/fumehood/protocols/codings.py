"""Decoders for a response's Content-Encoding, whose steps are bounded whatever the ratio."""

import importlib
import sys
import zlib
from collections.abc import Iterator
from typing import Any

STEP = 64 * 1024  # about the most that one step yields
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def load_libraries() -> None:
    """For the broker, which cannot import once it is confined."""
    for name in ("brotli", ZSTD):
        importlib.import_module(name)


class Damaged(Exception):
    pass


class Decoder:
    """Reads any number of members, one after another."""

    prompt = True  # whether it yields all that its input so far holds

    def __init__(self) -> None:
        self.member: Any = None  # the one that is unfinished
        self.recognized = False  # whether that is surely in this format

    def feed(self, data: bytes) -> Iterator[bytes]:
        raise NotImplementedError

    def is_cut_short(self) -> bool:
        return self.member is not None


class Deflate(Decoder):
    start = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, self.start, full = self.start + data, b"", False
        while data or full:
            if self.member is None:
                if len(data) < 2:
                    self.start = data
                    return
                # Some servers send deflate without its zlib wrapper.
                wrapped = data[:2] == b"\x1f\x8b" or (
                    data[0] & 15 == 8 and int.from_bytes(data[:2]) % 31 == 0
                )
                self.recognized = wrapped
                self.member = zlib.decompressobj(32 + zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS)
            try:
                plain = self.member.decompress(data, STEP)
            except zlib.error:
                raise Damaged from None
            data, full = self.member.unconsumed_tail, len(plain) == STEP
            if self.member.eof:
                data, full, self.member = self.member.unused_data, False, None
            yield plain

    def is_cut_short(self) -> bool:
        return bool(self.member or self.start)


class Brotli(Decoder):
    def feed(self, data: bytes) -> Iterator[bytes]:
        self.recognized = True  # it has no magic number
        brotli, plain = importlib.import_module("brotli"), b""
        while data or (self.member and (plain or not self.member.can_accept_more_data())):
            self.member = self.member or brotli.Decompressor()
            try:
                plain, data = self.member.process(data, output_buffer_limit=STEP), b""
            except brotli.error:
                raise Damaged from None
            if self.member.is_finished():
                self.member = None
            yield plain


class Zstd(Decoder):
    prompt = False  # it waits for the end of a block

    def feed(self, data: bytes) -> Iterator[bytes]:
        zstd = importlib.import_module(ZSTD)
        while data or (self.member and not self.member.needs_input):
            if not self.member:
                self.member, self.recognized = zstd.ZstdDecompressor(), data[:4] == b"\x28\xb5\x2f\xfd"
            try:
                plain, data = self.member.decompress(data, STEP), b""
            except zstd.ZstdError:
                raise Damaged from None
            if self.member.eof:
                data, self.member = self.member.unused_data, None
            yield plain


DECODERS = {b"gzip": Deflate, b"x-gzip": Deflate, b"deflate": Deflate, b"br": Brotli, b"zstd": Zstd}
# Object stores repeat whatever label an upload had.
UNCOMPRESSED = (b"identity", b"none", b"aws-chunked", b"utf-8", b"utf8", b"binary", b"7bit", b"8bit")
