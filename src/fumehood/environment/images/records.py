"""What is stored about each image. A record is written last, so that an image is whole or absent.

images/v1/
  names/HASH.json   one for each name; its modification time is the image's last use
  downloads/        the blobs of pulls that are under way, or were cut short
  lock              see `locks`
"""

import hashlib
import os
from contextlib import suppress

import msgspec

from fumehood.environment import layers
from fumehood.environment.base import Base
from fumehood.environment.images.references import Local, Remote
from fumehood.errors import SetupError
from fumehood.evidence import state as files

VERSION = 1
OWNER = "image/"  # then the name: who keeps its layer


class Record(msgspec.Struct, frozen=True):
    version: int
    name: str  # the reference, in full
    digest: str  # of the manifest; for a Docker archive, which has none, of the configuration
    indexes: tuple[str, ...]  # the digests of the indexes that led to it
    config: str  # the configuration's digest
    platform: str
    layers: tuple[str, ...]
    env: dict[str, str]
    workdir: str
    user: str
    pulled: str
    stamp: tuple[int, ...] = ()  # the version of a local image's archive or index
    shell: tuple[str, ...] = ()  # its SHELL, which a Dockerfile inherits
    has_triggers: bool = False  # it has ONBUILD instructions
    devcontainer_keys: tuple[str, ...] = ()  # those that its `devcontainer.metadata` label sets

    def as_base(self, reference: str) -> Base:
        return Base(self.layers, reference, self.digest, self.env, self.workdir, self.user)


def store(state: str) -> str:
    return f"{state}/images/v1"


def downloads(state: str) -> str:
    return f"{store(state)}/downloads"


def path(state: str, name: str) -> str:
    return f"{store(state)}/names/{hashlib.sha256(os.fsencode(name)).hexdigest()}.json"


def stamp_of(source: Remote | Local) -> tuple[int, ...] | None:
    """None if a local image is not there."""
    if isinstance(source, Remote):
        return ()
    return files.file_version(f"{source.path}/index.json" if source.form == "oci" else source.path)


def read(file: str) -> Record | None:
    """One that is damaged counts as missing, and the next pull replaces it."""
    try:
        with open(file, "rb", buffering=0) as opened:
            record = msgspec.json.decode(opened.read(), type=Record)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None
    except OSError as error:  # not taken for damage, or `prune` would remove a good image
        raise SetupError(f"cannot read {file}: {files.cause(error)}", "run `fumehood doctor`") from None
    return record if record.version == VERSION and all(map(layers.is_id, record.layers)) else None


def is_whole(state: str, record: Record) -> bool:
    return bool(record.layers) and all(layers.exists(state, layer) for layer in record.layers)


def is_pinned(record: Record, source: Remote | Local) -> bool:
    """Whether NAME@DIGEST means this image, which may have been pulled by a tag."""
    if isinstance(source, Local) or source.digest not in (record.digest, *record.indexes):
        return False
    return record.name.startswith(tuple(f"{source.registry}/{source.repository}{mark}" for mark in ":@"))


def current(state: str, source: Remote | Local) -> Record | None:
    """The record, if a launch can use it as it is. That counts as a use."""
    record = read(file := path(state, str(source)))
    if not (record and record.stamp == stamp_of(source) and is_whole(state, record)):
        return None
    with suppress(OSError):
        os.utime(file)
    return record


def listed(state: str) -> list[Record]:
    folder = f"{store(state)}/names"
    found = (read(f"{folder}/{name}") for name in layers.names_in(folder) if name.endswith(".json"))
    return sorted((record for record in found if record), key=lambda record: record.name)


def save(state: str, record: Record) -> None:
    """Call it with the name locked, and the layers leased or held."""
    from fumehood.workspace.files import durable

    file, owner = path(state, record.name), OWNER + record.name
    os.makedirs(os.path.dirname(file), 0o700, exist_ok=True)
    # Until the record is replaced, the image that it names must stay too.
    earlier = old.layers if (old := read(file)) and is_whole(state, old) else ()
    layers.keep(state, owner, {*earlier, *record.layers})
    durable.write(file, msgspec.json.encode(record))
    if earlier and earlier != record.layers:
        layers.keep(state, owner, record.layers)


def remove(state: str, name: str) -> None:
    """Call it with the name locked. The space is freed by the next `layers.collect` after its last use."""
    files.remove(path(state, name))
    layers.release(state, OWNER + name)
