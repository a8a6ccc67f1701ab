"""What the owner and the unpacking process say to each other, and the limits on an image."""

import struct
from typing import NamedTuple

MAX_LAYERS = 500  # Docker stops at 127
MAX_PATH = 3800  # bytes, as written and as resolved: with the root's own path it stays usable
MAX_EXTENSION = 1 << 20  # bytes of the long names and PAX records of one entry
MAX_REGIONS = 1 << 16  # of one sparse file
MAX_LINKS = 255  # symlinks followed for one path
MAX_MEMORY = 2 << 30  # room for the names of a layer with the most entries, and for zstd's window
MAX_TEXT = 1000  # bytes of an error

SETUP = struct.Struct("=QQ")  # the limits; it comes with the root's descriptor
READY = struct.Struct("=??")  # whether Landlock, and then seccomp, refused a harmless probe
LAYER = struct.Struct("=Q8s")  # the number of bytes that follow, and the name of the diff ID's hash
ANSWER = struct.Struct("=BH")  # a status, and the length of the text that follows
DONE, BAD, TOO_LARGE, DISK_FULL, FAILED = range(5)


class Limits(NamedTuple):
    """For all the layers of an image together."""

    size: int = 64 << 30  # bytes after decompression, with the holes of sparse files
    entries: int = 4_000_000  # with the folders that paths imply


class BadLayer(Exception):
    """The bytes are not a layer, or not one that can be applied."""


class TooLarge(BadLayer):
    """A limit is passed."""


class Allowance:
    """What is left of the limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.size, self.entries = limits, limits.size, limits.entries

    def take_bytes(self, count: int) -> None:
        self.size -= count
        if self.size < 0:
            raise TooLarge(f"the image unpacks to more than {self.limits.size:,} bytes")

    def take_entry(self) -> None:
        self.entries -= 1
        if self.entries < 0:
            raise TooLarge(f"the image has more than {self.limits.entries:,} entries")


def shown(name: bytes) -> str:
    return repr(name[:200].decode(errors="replace"))
