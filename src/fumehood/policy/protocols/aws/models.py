"""botocore's service models, read as files: importing botocore takes a fifth of a second.

Only `list_folders` and `read_data` touch those files. Their paths start at botocore's data folder.
"""

import os
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from typing import Protocol

import msgspec

from fumehood.errors import missing_extra

PLAIN_PATH = re.compile(r"(?:\w[\w.-]{0,99}(?:/|\Z)){0,3}", re.ASCII)  # SERVICE/VERSION/FILE at the deepest


class Files(Protocol):
    def is_installed(self) -> bool: ...
    def list_folders(self, path: str) -> list[str]: ...
    def read_data(self, path: str, most: int) -> bytes: ...


class Installed:
    def is_installed(self) -> bool:
        return find_spec("botocore") is not None

    def list_folders(self, path: str) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(self.on_disk(path)) if entry.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read_data(self, path: str, most: int) -> bytes:
        is_plain = os.path.exists(path := self.on_disk(path))
        with open(path if is_plain else f"{path}.gz", "rb") as file:
            data = file.read(most or -1)
        return data if is_plain else zlib.decompressobj(31).decompress(data, most)

    def on_disk(self, path: str) -> str:
        spec = find_spec("botocore")
        if not (spec and spec.origin):
            raise missing_extra("an aws service needs botocore, which is not installed", "aws")
        if not PLAIN_PATH.fullmatch(path):
            raise FileNotFoundError(path)
        return os.path.join(os.path.dirname(spec.origin), "data", path)


files: Files = Installed()  # a broker, which has no files, puts its own here


def list_folders(path: str = "") -> list[str]:
    """At the top, the services; in a service, its versions. Empty if there is no such folder."""
    return files.list_folders(path)


def read_data(path: str, most: int = 0) -> bytes:
    """A file, decompressed if botocore keeps it as .gz. With `most`, only its start."""
    return files.read_data(path, most)


def is_installed() -> bool:
    return files.is_installed()


def model_path(service: str) -> str:
    """Of the newest version. Empty for a service that botocore does not know."""
    versions = list_folders(service) if service else []
    return f"{service}/{max(versions)}/service-2.json" if versions else ""


class Use(msgspec.Struct, gc=False):
    shape: str


class Shape(msgspec.Struct, gc=False):
    type: str
    members: dict[str, Use] = {}
    required: tuple[str, ...] = ()
    payload: str = ""  # the member that is the whole body
    member: Use | None = None  # of a list
    value: Use | None = None  # of a map
    enum: tuple[str, ...] = ()
    document: bool = False
    sensitive: bool = False

    def uses(self) -> Iterator[Use]:
        return filter(None, (*self.members.values(), self.member, self.value))


class Operation(msgspec.Struct, gc=False):
    input: Use | None = None
    output: Use | None = None


class Model(msgspec.Struct):
    operations: dict[str, Operation] = {}
    shapes: dict[str, Shape] = {}

    def parameters(self, operation: str) -> dict[str, Shape]:
        """Those that rules see, so without an uploaded body."""
        use = self.operations.get(operation, Operation()).input
        shape = self.shapes[use.shape] if use else Shape("structure")
        found = self.fields(shape)
        if shape.payload and found[shape.payload].type == "blob":
            del found[shape.payload]
        return found

    def fields(self, shape: Shape) -> dict[str, Shape]:
        """Of a structure, or of the items in a list of them."""
        return {name: self.shapes[use.shape] for name, use in self.item(shape).members.items()}

    def item(self, shape: Shape) -> Shape:
        while shape.member:
            shape = self.shapes[shape.member.shape]
        return shape


@lru_cache(maxsize=64)  # a rule on aws:* may have all of them read
def model_of(service: str) -> Model:
    """Empty for a service that botocore does not know."""
    path = model_path(service)
    return msgspec.json.decode(read_data(path), type=Model) if path else Model()
