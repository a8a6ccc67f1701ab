"""The files of MCP tools' pins, for a broker. Their content is opaque here.

A pin is one file, which appears whole. Of several sandboxes that see a tool at once, the first one's stays.
"""

import os
import shlex
from contextlib import suppress
from hashlib import sha256

from fumehood.policy.services import Service

MAX_PINS = 10_000  # of one server, which could otherwise fill the disk


def folder_of(state: str, service: Service) -> str:
    """By the server's URL or command, so that pins outlast a policy and a service's name."""
    server = shlex.join(local.command) if (local := service.local_server) else service.url.removesuffix("/")
    return f"{state}/pins/{sha256(server.encode()).hexdigest()[:32]}"


def read(folder: str, tool: str) -> tuple[str, bytes | None]:
    """With the path, for errors."""
    with suppress(FileNotFoundError), open(f"{folder}/{tool}.json", "rb") as file:
        return file.name, file.read()
    return f"{folder}/{tool}.json", None


def store(folder: str, tool: str, data: bytes, replace: bool) -> None:
    draft, path = f"{folder}/.{os.urandom(8).hex()}", f"{folder}/{tool}.json"
    try:
        for each in (os.path.dirname(folder), folder):
            os.makedirs(each, 0o700, exist_ok=True)
        if not os.path.exists(path) and len(os.listdir(folder)) >= MAX_PINS:
            raise OSError(0, f"the server has listed over {MAX_PINS} tools")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
