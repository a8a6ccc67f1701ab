"""How each tool was described when it was first seen, or last approved. Every call here blocks."""

import hashlib
from typing import Any

import msgspec

from fumehood.broker.supervisor import SupervisorClient
from fumehood.errors import SetupError
from fumehood.ipc.gateway import control

VERSION = 1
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
    def __init__(self, supervisor: SupervisorClient, service: str, server: str) -> None:
        """`server` is its URL or command."""
        self.supervisor, self.service, self.server = supervisor, service, server

    def see(self, tools: list[Tool]) -> list[Tool | None]:
        """Pins those that are new. Gives, for each that has changed, what it was."""
        pins = [self.load(tool) or self.first(tool) for tool in tools]
        return [None if p.sha256 == fingerprint(t) else p.tool for p, t in zip(pins, tools, strict=True)]

    def approve(self, tool: Tool) -> None:
        self.store(tool, replace=True)

    def load(self, tool: Tool) -> Pin | None:
        try:
            path, data = self.supervisor.call(
                control.ReadPin(self.service, name_of(tool)), tuple[str, bytes | None]
            )
        except OSError as error:
            raise unusable(f"cannot read pins/ in the state folder: {error.strerror}") from None
        try:
            pin = None if data is None else msgspec.json.decode(data, type=Pin)
        except (ValueError, msgspec.DecodeError):
            pin = Pin(0)
        if pin and pin.schema > VERSION:
            raise unusable(f"{path} is from a newer Fumehood: upgrade")
        if pin and (pin.schema != VERSION or pin.sha256 != fingerprint(pin.tool)):
            raise unusable(f"{path} is damaged; removing it pins the tool as it is next seen")
        return pin

    def first(self, tool: Tool) -> Pin:
        self.store(tool, replace=False)
        if pin := self.load(tool):
            return pin
        raise unusable("a pin was removed while it was in use; try again")

    def store(self, tool: Tool, replace: bool) -> None:
        tool = {key: value for key, value in tool.items() if key not in UNPINNED}
        data = msgspec.json.encode(Pin(VERSION, self.server, fingerprint(tool), tool))
        if len(data) > MAX_TOOL:
            raise unusable(f"a tool's definition is over {MAX_TOOL >> 10} KiB; have the server shorten it")
        try:
            self.supervisor.call(control.StorePin(self.service, name_of(tool), data, replace))
        except OSError as error:
            raise unusable(f"cannot write in pins/ in the state folder: {error.strerror}") from None


def name_of(tool: Tool) -> str:
    return digest(tool["name"].encode())[:32]


def unusable(remedy: str) -> SetupError:
    """The workload is told the message, so the path is in the remedy."""
    return SetupError("the server's tools cannot be checked against their pins", remedy)
