"""What a stage knows of the host's entries beyond their status, and what a change does beyond content."""

import fcntl
import os
from contextlib import suppress

import msgspec

from fumehood.workspace.files.attributes import Attributes

FS_IOC_GETVERSION = 0x80087601
Owner = tuple[int, int]


class Original(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One of the host's entries when the run began."""

    digest: str = ""  # of a file's content, if it was read
    attributes: Attributes = {}
    owner: Owner | None = None  # unless it is the caller, with the caller's group
    inode: tuple[int, int] | None = None  # of the copy, if there are attributes or an owner to follow


class Detail(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Of one change."""

    digest: str = ""  # of the file that it replaces, if that is known
    before: Attributes = {}
    after: Attributes = {}
    owner: Owner | None = None  # of a file that was moved here


def inode_of(fd: int) -> tuple[int, int]:
    """With its generation, since a number is used again as soon as its file has gone."""
    generation = bytearray(8)
    with suppress(OSError):  # tmpfs has none, and uses no number twice
        fcntl.ioctl(fd, FS_IOC_GETVERSION, generation)
    return os.fstat(fd).st_ino, int.from_bytes(generation, "little")
