"""How each tool was described when it was first seen, or last approved. Every call here blocks.

A pin is one file, which appears whole. Of several sandboxes that see a tool at once, the first one's stays.
"""

import hashlib
import os
from contextlib import suppress
from typing import Any

import msgspec

from fumehood.errors import SetupError
from fumehood.evidence.state import cause, state_folder

VERSION = 1
MAX_PINS = 10_000  # of one server, which could otherwise fill the disk
MAX_TOOL = 256 * 1024
UNPINNED = ("_meta", "icons")  # not for the model to read, and apt to vary
Tool = dict[str, Any]


class Pin(msgspec.Struct):
    schema: int
    server: str = ""
    sha256: str = ""
    tool: Tool = {}


def fingerprint(tool: Tool) -> str:
    described = {key: value for key, value in tool.items() if key not in UNPINNED}
    return digest(msgspec.json.encode(described, order="sorted"))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Pins:
    def __init__(self, state: str | None, server: str) -> None:
        """`server` is its URL or command, so that pins outlast a policy and a service's name."""
        self.server = server
        self.folder = f"{state or state_folder()}/pins/{digest(server.encode())[:32]}"

    def see(self, tools: list[Tool]) -> list[Tool | None]:
        """Pins those that are new. Gives, for each that has changed, what it was."""
        pins = [self.load(tool) or self.first(tool) for tool in tools]
        return [None if p.sha256 == fingerprint(t) else p.tool for p, t in zip(pins, tools, strict=True)]

    def approve(self, tool: Tool) -> None:
        self.store(tool, replace=True)

    def path(self, tool: Tool) -> str:
        return f"{self.folder}/{digest(tool['name'].encode())[:32]}.json"

    def load(self, tool: Tool) -> Pin | None:
        try:
            with open(self.path(tool), "rb") as file:
                pin = msgspec.json.decode(file.read(), type=Pin)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unusable(f"cannot read {self.path(tool)}: {cause(error)}") from None
        except (ValueError, msgspec.DecodeError):
            pin = Pin(0)
        if pin.schema > VERSION:
            raise unusable(f"{self.path(tool)} is from a newer Fumehood: upgrade")
        if pin.schema != VERSION or pin.sha256 != fingerprint(pin.tool):
            raise unusable(f"{self.path(tool)} is damaged; removing it pins the tool as it is next seen")
        return pin

    def first(self, tool: Tool) -> Pin:
        self.store(tool, replace=False)
        if pin := self.load(tool):
            return pin
        raise unusable(f"{self.path(tool)} was removed while it was in use; try again")

    def store(self, tool: Tool, replace: bool) -> None:
        tool = {key: value for key, value in tool.items() if key not in UNPINNED}
        data = msgspec.json.encode(Pin(VERSION, self.server, fingerprint(tool), tool))
        if len(data) > MAX_TOOL:
            raise unusable(f"a tool's definition is over {MAX_TOOL >> 10} KiB; have the server shorten it")
        draft = f"{self.folder}/.{os.urandom(8).hex()}"
        try:
            for folder in (os.path.dirname(self.folder), self.folder):
                os.makedirs(folder, 0o700, exist_ok=True)
            if not replace and len(os.listdir(self.folder)) >= MAX_PINS:
                raise unusable(f"the server has listed over {MAX_PINS} tools; see {self.folder}")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileExistsError):
                (os.replace if replace else os.link)(draft, self.path(tool))
        except OSError as error:
            raise unusable(f"cannot write in {self.folder}: {cause(error)}") from None
        finally:
            with suppress(OSError):
                os.unlink(draft)


def unusable(remedy: str) -> SetupError:
    """The workload is told the message, so the path is in the remedy."""
    return SetupError("the server's tools cannot be checked against their pins", remedy)
