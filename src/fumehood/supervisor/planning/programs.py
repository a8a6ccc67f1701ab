"""What the first bytes of a program say about it."""

import os
import re


def start_of(path: str) -> bytes:
    try:
        if not os.path.isfile(path):
            return b""
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return os.read(fd, 256)  # all that the kernel reads
        finally:
            os.close(fd)
    except OSError:
        return b""


def interpreter(path: str) -> str:
    found = re.match(rb"#![ \t]*(/[^\s\0]+)", start_of(path))
    return os.fsdecode(found[1]) if found else ""


def is_compiled(path: str) -> bool:
    return start_of(path).startswith(b"\x7fELF") and os.access(path, os.X_OK)
