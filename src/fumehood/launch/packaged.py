"""Init's side of the stored copy of /etc, which `planner/etc_copy.py` makes and prunes."""

from __future__ import annotations

import os
import stat

from fumehood.kernel.libc import libc, syscall
from fumehood.kernel.syscalls import NUMBERS

LOCK_SH, PROT_NONE, MAP_PRIVATE = 1, 0, 2


def hold(folder: str) -> None:
    """Keeps the copy from being pruned while this process lives.

    Init may keep no descriptor, but a mapping keeps the file open, and so locked, as well. Where the file
    system has no locks, nothing is pruned.
    """
    fd = os.open(folder + ".lock", os.O_RDONLY | os.O_NOFOLLOW)
    try:
        if libc.flock(fd, LOCK_SH) == 0:
            syscall("mmap", NUMBERS["mmap"], 0, 1, PROT_NONE, MAP_PRIVATE, fd, 0)
    finally:
        os.close(fd)


def copy_missing(source: str, target: str) -> None:
    """Fills `target` so that it looks like an overlay of itself on `source`."""
    there = {entry.name: entry.is_dir(follow_symlinks=False) for entry in list(os.scandir(target))}
    for name in os.listdir(source):
        old, new = f"{source}/{name}", f"{target}/{name}"
        mode = os.lstat(old).st_mode
        if stat.S_ISDIR(mode) and there.get(name, True):
            if name not in there:
                os.mkdir(new, 0o755)
            copy_missing(old, new)
        elif name in there:
            continue
        elif stat.S_ISLNK(mode):
            os.symlink(os.readlink(old), new)
        else:
            with open(old, "rb") as file, open(os.open(new, os.O_WRONLY | os.O_CREAT, mode), "wb") as copy:
                copy.write(file.read())
