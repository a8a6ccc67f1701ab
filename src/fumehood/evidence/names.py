"""Sandboxes' names. The file `names/NAME` has the ID of the newest sandbox that was given the name.

Its supervisor holds a lock on that file, which the kernel drops however the process ends.
"""

from __future__ import annotations

import fcntl
import os

from fumehood.errors import PolicyError, SetupError
from fumehood.evidence.state import ELSEWHERE, cause, create, is_id, log_path, remove

MAX_LENGTH = 63
FORMAT = "1"
RECORD_SIZE = 64  # padded, so that one write replaces a record


def is_name(text: object) -> bool:
    if not (isinstance(text, str) and text.isascii() and text[:1].isalnum() and len(text) <= MAX_LENGTH):
        return False
    is_reserved = text.lower() == "last" or text.lower().startswith(("sb_", "ex_", "ap_"))
    return not is_reserved and all(character.isalnum() or character in "._-" for character in text)


def checked_name(name: str) -> str:
    if not is_name(name):
        raise PolicyError(
            f"{ascii(name)[:100]} cannot be a sandbox's name",
            f"use up to {MAX_LENGTH} letters, digits, dots, hyphens and underscores, with a letter or digit "
            "first; not `last`, and not sb_, ex_ or ap_ at the start",
        )
    return name


def name_path(state: str, name: str) -> str:
    return f"{state}/names/{checked_name(name)}"


def named(state: str, name: str) -> str | None:
    """The ID that the name stands for, if any."""
    try:
        fd = os.open(name_path(state, name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            record = os.read(fd, RECORD_SIZE).decode(errors="replace")
        finally:
            os.close(fd)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"cannot look up {name}: {cause(error)}", f"check {state}/names") from None
    version, _, sandbox_id = record.strip().partition(" ")
    if version.isdigit() and version != FORMAT:
        raise SetupError(f"the name {name} was given by a newer Fumehood", "upgrade Fumehood")
    return sandbox_id if is_id(sandbox_id) else None


class Claim:
    """Keeps every other sandbox from taking the name."""

    def __init__(self, state: str, name: str) -> None:
        self.path = name_path(state, name)
        try:
            self.fd = lock(self.path)
        except BlockingIOError:
            raise SetupError(
                f"a running sandbox has the name {name}",
                f"join it with `fumehood exec {name} -- COMMAND`, end it with `fumehood stop {name}`, "
                "or choose another name",
            ) from None
        except OSError as error:
            raise SetupError(f"cannot take the name {name}: {cause(error)}", ELSEWHERE) from None

    def point_to(self, sandbox_id: str) -> None:
        os.pwrite(self.fd, f"{FORMAT} {sandbox_id}".ljust(RECORD_SIZE - 1).encode() + b"\n", 0)

    def release(self) -> None:
        os.close(self.fd)


def lock(path: str) -> int:
    while True:
        fd = create(path, os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            raise
        if os.fstat(fd).st_nlink:  # or it was pruned just before the lock was taken
            return fd
        os.close(fd)


def remove_if_unused(state: str, name: str) -> None:
    """Once its sandbox's log has gone. Raises BlockingIOError if a launch has just claimed it."""

    def is_used() -> bool:
        sandbox_id = named(state, name)
        return bool(sandbox_id and os.path.exists(log_path(state, sandbox_id)))

    if not is_used():
        fd = lock(name_path(state, name))
        try:
            if not is_used():
                remove(name_path(state, name))
        finally:
            os.close(fd)
