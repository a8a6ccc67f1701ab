"""Writes that survive a power cut."""

import ctypes
import os
from collections.abc import Collection
from contextlib import suppress

from fumehood.kernel.libc import checked
from fumehood.workspace.files.tree import FOLDER, ancestors, closing, open_beneath

MANY = 256  # entries; past this, one flush of the whole disk is quicker than one for each


def write(path: str, content: bytes) -> None:
    """Replaces the file in one step."""
    with open(f"{path}.part", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.rename(f"{path}.part", path)
    flush_folder(os.path.dirname(path))


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
        flush_folder(os.path.dirname(path))


def flush_folder(path: str) -> None:
    with closing(os.open(path, FOLDER)) as fd:
        os.fsync(fd)


def flush_disk(fd: int) -> None:
    checked("syncfs", ctypes.CDLL(None, use_errno=True).syncfs(fd))


def flush_paths(folder: str, files: Collection[str], others: Collection[str]) -> None:
    """Flushes regular `files` beneath the folder, and the folders that lead to them and to `others`."""
    with closing(os.open(folder, FOLDER)) as top:
        if len(files) + len(others) > MANY:
            return flush_disk(top)
        holders = {above for path in (*files, *others) for above in ancestors(path)}
        if len(holders) > MANY:
            return flush_disk(top)
        for path in (*files, *holders, ""):
            with closing(open_beneath(top, path, os.O_RDONLY)) as fd:
                os.fsync(fd)
