"""What the first bytes of a program say about it."""

import os
import re

from fumehood.workspace.files.host import Host
from fumehood.workspace.sensitive.credentials import code_holds_secret

MAX_SCRIPT = 32 * 1024  # bytes that are searched; a longer script is a program that somebody published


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


def is_script_with_secret(host: Host, path: str) -> bool:
    """Users keep their own scripts among installed programs, and `deno install` writes its arguments in."""
    return bool(interpreter(path)) and code_holds_secret(
        host.read(path)[:MAX_SCRIPT].decode(errors="replace")
    )


def is_compiled(path: str) -> bool:
    return start_of(path).startswith(b"\x7fELF") and os.access(path, os.X_OK)
