"""An entry of git's index, and whether the working file still holds what it says."""

import os
import stat
from typing import NamedTuple

GITLINK = 0o160000
MAX_HASHED = 64 << 20  # bytes; a larger file counts as changed


class Tracked(NamedTuple):
    mode: int
    blob: str
    size: int  # of the working file, when git last looked
    changed_ns: int  # its change time then


def object_id(kind: str, content: bytes, length: int) -> str:
    """`length` is that of the repository's IDs, which tells its hash."""
    import hashlib

    digest = hashlib.new("sha1" if length == 40 else "sha256", usedforsecurity=False)
    digest.update(b"%s %d\0%s" % (kind.encode(), len(content), content))
    return digest.hexdigest()


def is_as_tracked(path: str, entry: Tracked) -> bool:
    """Whether the file matches its index entry. If so, whoever staged it could already read it."""
    try:
        found = os.lstat(path)
        if found.st_ctime_ns == entry.changed_ns:  # the content may have gone through a filter
            return True
        if stat.S_ISLNK(found.st_mode):
            content = os.readlink(os.fsencode(path))
        elif stat.S_ISREG(found.st_mode) and found.st_size <= MAX_HASHED:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                content = file.read(MAX_HASHED)
        else:
            return False
    except OSError:
        return False
    return object_id("blob", content, len(entry.blob)) == entry.blob
