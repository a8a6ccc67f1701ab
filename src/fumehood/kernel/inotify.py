"""inotify, to learn which folders have gained or lost an entry."""

from __future__ import annotations

import os
import struct

from fumehood.kernel.libc import checked, libc

IN_ATTRIB, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x4, 0x40, 0x80, 0x100, 0x200
IN_UNMOUNT, IN_Q_OVERFLOW = 0x2000, 0x4000
IN_ONLYDIR, IN_DONT_FOLLOW = 1 << 24, 1 << 25
ENTRIES = IN_ATTRIB | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name


def inotify_init() -> int:
    return checked("inotify_init1", libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def inotify_add_watch(fd: int, folder: str) -> int:
    mask = ENTRIES | IN_ONLYDIR | IN_DONT_FOLLOW
    return checked("inotify_add_watch", libc.inotify_add_watch(fd, os.fsencode(folder), mask))


def changed_watches(fd: int) -> set[int] | None:
    """Empties the queue. None if events were lost."""
    watches, lost = set[int](), False
    while True:
        try:
            data, at = os.read(fd, 1 << 16), 0
        except BlockingIOError:
            return None if lost else watches
        while at < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, at)
            watches.add(watch)
            lost |= bool(mask & (IN_Q_OVERFLOW | IN_UNMOUNT))
            at += _EVENT.size + length
