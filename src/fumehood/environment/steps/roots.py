"""What a closed sandbox has changed in its root, on its way to being a layer."""

import errno
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fumehood.environment import layers
from fumehood.environment.removal import remove_entry
from fumehood.evidence.state import root_path
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import MISSING, READING

PIECE = 1 << 20
OVERLAP = 4096  # more than anything that is searched for


def adopted(state: str, sandbox_id: str, below: Sequence[str]) -> list[str]:
    """The new stack. Call it under `layers.hold`."""
    layer = layers.adopt(state, root_path(state, sandbox_id))
    return layers.shorten(state, [*below, layer], sync=True)


def discard(state: str, sandbox_id: str) -> None:
    with suppress(OSError):
        remove_entry(None, os.fsencode(os.path.dirname(root_path(state, sandbox_id))))


def remove(top: str, path: str) -> None:
    """Takes a path out of an upper folder, so that what is below shows again."""
    with suppress(*MISSING), nofollow.holder(os.path.realpath(top), path) as (at, name):
        nofollow.remove(at, name)


def opened_up(top: str) -> Iterator[str]:
    """Yields each file, having given the owner the access that it has in an unpacked image.

    Root inside cannot override a mode, so a later step could not write what this one made read-only.
    """
    todo = [top]
    while todo:
        mode = os.lstat(path := todo.pop()).st_mode
        if stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            wanted = mode & 0o1777 | (0o700 if stat.S_ISDIR(mode) or mode & 0o111 else 0o600)
            if wanted != stat.S_IMODE(mode):
                os.chmod(path, wanted)
        if stat.S_ISDIR(mode):
            todo += [f"{path}/{name}" for name in os.listdir(path)]
        elif stat.S_ISREG(mode):
            yield path


def holds(path: str, pattern: re.Pattern[bytes]) -> bool:
    with open(os.open(path, READING), "rb", buffering=0) as file:
        at, size = 0, os.fstat(file.fileno()).st_size
        while at < size:
            try:
                at = file.seek(at, os.SEEK_DATA)  # a vast hole costs the step nothing to make
            except OSError as error:
                if error.errno == errno.ENXIO:
                    break
                raise
            if pattern.search(file.read(PIECE + OVERLAP)):
                return True
            at += PIECE
    return False
