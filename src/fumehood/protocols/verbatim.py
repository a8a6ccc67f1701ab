"""Lets a compressed body through as it came, as far as it is known to hold no secret."""

from collections import deque
from collections.abc import Iterator, Sequence

from fumehood.protocols import codings, scrub
from fumehood.protocols.http import Headers, value_of

FLUSH = b"\0\0\xff\xff"  # the end of deflate's empty block
PIECE = 64 * 1024
MAX_UNCLEARED = 1024 * 1024  # compressed bytes that wait for more: room for several zstd blocks


class Verbatim:
    """A compressed piece is cleared once scrubbing would have released all that it decodes to."""

    def __init__(self, status: int, headers: Headers, needles: Sequence[bytes]) -> None:
        # Ranges are asked for uncompressed, so this is a part of a stored archive, and cannot be decoded.
        midway = status == 206 and not value_of(headers, b"content-range").startswith(b"bytes 0-")
        self.decoder = None if midway else scrub.decoder_for(headers)
        self.coded, self.plain = scrub.Scrubber(needles), scrub.Scrubber(needles)
        self.received = self.decoded = self.cleared = 0
        self.pieces: deque[tuple[int, int]] = deque()  # where each ends, and the decoded bytes that clear it

    @property
    def found(self) -> bool:
        return self.coded.found or self.plain.found

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields what each step decodes. What a server has flushed need not wait for what follows."""
        *flushed, rest = data.split(FLUSH)
        for part in [*(part + FLUSH for part in flushed), rest]:
            for start in range(0, len(part), PIECE):
                yield from self.feed_piece(part[start : start + PIECE])

    def feed_piece(self, data: bytes) -> Iterator[bytes]:
        self.coded.feed(data)
        self.received += len(data)
        before = self.decoded
        try:
            for part in self.decoder.feed(data) if self.decoder else ():
                self.plain.feed(part)
                self.decoded += len(part)
                yield part
        except codings.Damaged:
            if self.decoder and self.decoder.recognized:
                raise scrub.Unscrubbable("its compressed body is damaged") from None
            self.decoder = None  # a wrong label, or padding after the end
            self.plain.flush()
        if not self.decoder:
            yield data
        if not self.decoder or self.decoder.prompt or not self.decoder.is_cut_short():
            if self.pieces and self.pieces[-1][1] == self.decoded:
                self.pieces.pop()
            self.pieces.append((self.received, self.decoded))
        elif self.decoded > before:  # a block has ended, but this piece may hold the start of the next
            self.pieces.append((self.received - len(data), self.decoded))
        while self.pieces and self.pieces[0][1] <= self.decoded - len(self.plain.held):
            self.cleared = self.pieces.popleft()[0]
        if self.received - self.cleared > MAX_UNCLEARED:
            raise scrub.Unscrubbable("its compressed body has too much without data")

    def waiting(self) -> int:
        """How many of the last bytes may not go out until more have come, or the body ends."""
        return max(self.received - self.cleared, len(self.coded.held))
