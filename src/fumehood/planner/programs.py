"""What the first bytes of a program say about it."""

import os
import re

from fumehood.workspace.files.host import Host, read_start
from fumehood.workspace.sensitive.credentials import code_holds_secret

HEADER = 256  # bytes: all that the kernel reads to start a program
MAX_SCRIPT = 32 * 1024  # bytes that are searched; a longer script is a program that somebody published


def interpreter(path: str) -> str:
    found = re.match(rb"#![ \t]*(/[^\s\0]+)", read_start(path, HEADER))
    return os.fsdecode(found[1]) if found else ""


def is_script_with_secret(host: Host, path: str) -> bool:
    """Users keep their own scripts among installed programs, and `deno install` writes its arguments in."""
    return bool(interpreter(path)) and code_holds_secret(
        host.read(path)[:MAX_SCRIPT].decode(errors="replace")
    )


def is_compiled(path: str) -> bool:
    return read_start(path, HEADER).startswith(b"\x7fELF") and os.access(path, os.X_OK)
