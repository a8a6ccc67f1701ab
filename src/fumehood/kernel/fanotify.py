"""fanotify as an ordinary user has it: what was done to each name in a folder, but not by whom.

The kernel merges one process's events on one name for as long as they are unread, and never merges those
of two processes. So each record is the work of a single process, and records are in the order of their
first events.
"""

from __future__ import annotations

import ctypes
import os
import struct

from fumehood.kernel.libc import checked, libc, syscall
from fumehood.kernel.mount import AT_EMPTY_PATH, AT_FDCWD
from fumehood.kernel.syscalls import NUMBERS

MODIFY, ATTRIB, CLOSE_WRITE, OPEN = 0x2, 0x4, 0x8, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
Q_OVERFLOW, EVENT_ON_CHILD, RENAME = 0x4000, 0x08000000, 0x10000000
ALL = MODIFY | ATTRIB | CLOSE_WRITE | OPEN | MOVED_FROM | MOVED_TO | CREATE | DELETE | RENAME | EVENT_ON_CHILD
CLOEXEC, NONBLOCK, REPORT_DFID_NAME = 0x1, 0x2, 0xC00
MARK_ADD, MOVE_SELF = 0x1, 0x800
OLD_DFID_NAME = 10
_EVENT = struct.Struct("IBBHQii")  # length, version, reserved, header length, mask, descriptor, PID
_INFO = struct.Struct("BBH8sI")  # type, padding, length, file system, length of the handle


class FolderEvent:
    """`folder` is as `folder_id` gives it. A rename's `name` is the new one, and `source` the old."""

    def __init__(self, mask: int, pid: int) -> None:
        self.mask, self.pid = mask, pid  # the PID is 0 unless it is the reader's own, or the reader is root
        self.folder = self.name = b""
        self.source: tuple[bytes, bytes] | None = None


def fanotify_init() -> int:
    return syscall("fanotify_init", NUMBERS["fanotify_init"], CLOEXEC | NONBLOCK | REPORT_DFID_NAME, 0)


def mark_folder(group: int, folder: int) -> None:
    syscall("fanotify_mark", NUMBERS["fanotify_mark"], group, MARK_ADD, ALL, folder, b".")


def mark_moves(group: int, path: str) -> None:
    """Of the file itself, under whatever name."""
    syscall(
        "fanotify_mark", NUMBERS["fanotify_mark"], group, MARK_ADD, MOVE_SELF, AT_FDCWD, os.fsencode(path)
    )


def folder_id(folder: int) -> bytes:
    """The file system's ID and the folder's handle, by which records name it."""
    handle, mount = ctypes.create_string_buffer(struct.pack("I", 128), 136), ctypes.c_int()
    number = NUMBERS["name_to_handle_at"]
    syscall("name_to_handle_at", number, folder, b"", handle, ctypes.byref(mount), AT_EMPTY_PATH)
    facts = ctypes.create_string_buffer(120)
    checked("fstatfs", libc.fstatfs(folder, facts))
    return facts.raw[56:64] + handle.raw[4 : 8 + struct.unpack_from("I", handle.raw)[0]]


def read_records(group: int) -> list[FolderEvent]:
    """Empties the queue, in one read unless it is nearly full."""
    records = []
    try:
        data, at = os.read(group, 1 << 22), 0
    except BlockingIOError:
        return []
    while at < len(data):
        length, _, _, header, mask, _, pid = _EVENT.unpack_from(data, at)
        records.append(record := FolderEvent(mask, pid))
        info, at = at + header, at + length
        while info < at:
            kind, _, size, system, handle = _INFO.unpack_from(data, info)
            start = info + _INFO.size
            folder = system + data[start : start + 4 + handle]
            name = data[start + 4 + handle : info + size].partition(b"\0")[0]
            if kind == OLD_DFID_NAME:
                record.source = folder, name
            else:
                record.folder, record.name = folder, name
            info += size
    return records + read_records(group) if len(data) > 1 << 21 else records
