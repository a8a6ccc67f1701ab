"""Keeps generated files out of what is saved. `chmod -R` or `touch` copies them to the upper folder."""

import os
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from fumehood.kernel.mount import open_exactly


def is_copy(upper: str, path: str, content: bytes) -> bool:
    """Whether the folder has an ordinary file with that content at that path, with no link on the way."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, top := os.open(upper, os.O_PATH | os.O_DIRECTORY))
        stack.callback(os.close, fd := open_exactly(path.lstrip("/"), dir_fd=top))
        if stat.S_ISREG((found := os.fstat(fd)).st_mode) and found.st_size == len(content):
            with open(f"/proc/self/fd/{fd}", "rb") as file:
                return file.read(len(content)) == content
    return False


def remove_copies(upper: str, generated: Iterable[tuple[str, bytes]]) -> None:
    """Only once the sandbox's processes are gone, so that no path can become a link."""
    for path, content in generated:
        if is_copy(upper, path, content):
            with suppress(OSError):  # its folder has been made read-only
                os.unlink(upper + path)
