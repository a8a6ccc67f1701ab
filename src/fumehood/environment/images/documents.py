"""Indexes, manifests and configurations, in OCI's and Docker's media types. All are untrusted."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta

from fumehood.environment.images.references import DIGEST
from fumehood.environment.unpack.calls import MAX_LAYERS, Limits
from fumehood.errors import SetupError, UnsupportedError

MAX_DOCUMENT = 4 << 20  # bytes: what the distribution specification has registries accept
MAX_SIZE = Limits().size  # bytes of all layers together, before unpacking as after
MAX_INDEXES = 4  # one inside another
MAX_ENV = 256 << 10  # bytes, well within what a program can be started with

OCI, DOCKER = "application/vnd.oci.image.", "application/vnd.docker."
INDEXES = (f"{OCI}index.v1+json", f"{DOCKER}distribution.manifest.list.v2+json")
MANIFESTS = (f"{OCI}manifest.v1+json", f"{DOCKER}distribution.manifest.v2+json")
CONFIGS = (f"{OCI}config.v1+json", f"{DOCKER}container.image.v1+json")
LAYERS = (
    *(f"{OCI}layer.v1.tar{packing}" for packing in ("", "+gzip", "+zstd")),
    *(f"{DOCKER}image.rootfs.diff.tar{packing}" for packing in ("", ".gzip", ".zstd")),
)
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# The flags in /proc/cpuinfo that each level of x86-64 adds.
LEVELS = {
    "v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
    "v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}
REBUILD = "pull or build the image again, or use another"

Digest = Annotated[str, Meta(pattern=rf"\A(?:{DIGEST})\Z")]
Word = Annotated[str, Meta(max_length=255)]
Text = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]*\Z")]
T = TypeVar("T")


class Hash(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class Platform(msgspec.Struct, frozen=True):
    os: Word = ""
    architecture: Word = ""
    variant: Word | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


class Descriptor(msgspec.Struct, frozen=True, rename="camel"):
    digest: Digest
    size: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    media_type: Word = ""
    urls: list[str] | None = None
    platform: Platform | None = None
    annotations: dict[str, str] | None = None
    artifact_type: Word | None = None


class Document(msgspec.Struct, frozen=True, rename="camel"):
    """An index or a manifest: its own fields say which, as only they are covered by its digest."""

    schema_version: int
    media_type: Word = ""
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class Labels(msgspec.Struct, frozen=True):
    devcontainer: str | None = msgspec.field(default=None, name="devcontainer.metadata")

    def devcontainer_keys(self) -> tuple[str, ...]:
        """Those that it gives a value, within bounds. Like the editors, this passes over a damaged label."""
        try:
            found = msgspec.json.decode(self.devcontainer or "[]", type=list[dict[str, Any]] | dict[str, Any])
        except (msgspec.DecodeError, ValueError, RecursionError):
            return ()
        entries = found if isinstance(found, list) else [found]
        return tuple(sorted({key[:64] for entry in entries for key in entry if entry[key]})[:100])


class Settings(msgspec.Struct, frozen=True, rename="pascal"):
    env: list[str] | None = None
    working_dir: Text | None = None
    user: Text | None = None
    shell: Annotated[list[Text], Meta(max_length=100)] | None = None
    on_build: list[str] | None = None
    labels: Labels | None = None


class Rootfs(msgspec.Struct, frozen=True):
    type: Literal["layers"]
    diff_ids: Annotated[list[Digest], Meta(max_length=MAX_LAYERS)] | None = None


class Config(Platform, frozen=True, kw_only=True):
    rootfs: Rootfs
    config: Settings | None = None


class Image(NamedTuple):
    digest: str
    indexes: tuple[str, ...]
    config_digest: str
    config: Config
    layers: Sequence[Descriptor]


def decode(data: bytes, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise SetupError(f"its {what} is not valid: {shown(str(error))}", REBUILD) from None


def shown(text: str) -> str:
    return ascii(text[:200])[1:-1]


def some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(map(shown, names[:12])) + ", ..." * (len(names) > 12) or "none"


def hasher(digest: str) -> Hash:
    return hashlib.new(digest.partition(":")[0])


def digest_of(data: bytes, like: str = "sha256:") -> str:
    (running := hasher(like)).update(data)
    return f"{like.partition(':')[0]}:{running.hexdigest()}"


def mismatch(digest: str, what: str = "digest") -> SetupError:
    return SetupError(f"the content of {digest} does not match its {what}", REBUILD)


def read_checked(read: Callable[[Descriptor], bytes], descriptor: Descriptor) -> bytes:
    if descriptor.size > MAX_DOCUMENT:
        raise SetupError(f"{descriptor.digest} is a document of more than {MAX_DOCUMENT >> 20} MiB", REBUILD)
    data = read(descriptor)
    if digest_of(data, descriptor.digest) != descriptor.digest:
        raise mismatch(descriptor.digest)
    if len(data) != descriptor.size:
        raise mismatch(descriptor.digest, "stated size")
    return data


def find_image(data: bytes, digest: str, read: Callable[[Descriptor], bytes]) -> Image:
    """From an index or manifest whose digest has been checked, to this machine's image."""
    indexes: list[str] = []
    document = read_document(data)
    while document.manifests is not None:
        if len(indexes) == MAX_INDEXES:
            raise SetupError(f"it has more than {MAX_INDEXES} indexes, one inside another", REBUILD)
        indexes.append(digest)
        entry = choose(document.manifests)
        digest, document = entry.digest, read_document(read_checked(read, entry))
    if not document.config or document.config.media_type not in CONFIGS:
        kind = shown(document.config.media_type) if document.config else "no configuration"
        raise UnsupportedError(f"it is an artifact ({kind}), not an image", "name a container image")
    layers = document.layers or []
    for layer in layers:
        if layer.urls or re.search("foreign|nondistributable", layer.media_type):
            raise UnsupportedError(
                f"its layer {layer.digest} is a foreign one, to be fetched from a URL of the image's choice",
                "use an image that holds all its layers",
            )
        if layer.media_type not in LAYERS:
            raise UnsupportedError(
                f"it has a layer of the type {shown(layer.media_type)}",
                "use an image whose layers are tar archives: plain, gzip or zstd, and not encrypted",
            )
    if sum(layer.size for layer in layers) > MAX_SIZE:
        raise SetupError(f"its layers have more than {MAX_SIZE >> 30} GiB", "use a smaller image")
    config = read_config(read_checked(read, document.config), len(layers))
    return Image(digest, tuple(indexes), document.config.digest, config, layers)


def read_document(data: bytes) -> Document:
    document = decode(data, Document, "manifest")
    if document.schema_version != 2:
        raise UnsupportedError(
            f"its manifest has schema version {document.schema_version}, and only 2 is read",
            "convert it with `skopeo copy --format oci`, or use a newer image",
        )
    is_index = document.manifests is not None
    # Other tools could take such a document for another image with the same digest.
    if (is_index and (document.config or document.layers)) or document.media_type in (
        MANIFESTS if is_index else INDEXES
    ):
        raise SetupError("its manifest can be read both as an index and as an image", REBUILD)
    return document


def read_config(data: bytes, layers: int) -> Config:
    config = decode(data, Config, "configuration")
    if not _is_native(config):
        raise _no_match([config])
    if (count := len(config.rootfs.diff_ids or ())) != layers:
        raise SetupError(f"its manifest has {layers} layers, but its configuration has {count}", REBUILD)
    env = "".join(config.config.env or ()) if config.config else ""
    if "\0" in env or len(env.encode()) > MAX_ENV:
        raise SetupError(f"its ENV has a NUL, or more than {MAX_ENV >> 10} KiB", REBUILD)
    return config


def is_runnable(entry: Descriptor) -> bool:
    """Not a signature, an attestation, or something of a type that is yet to be invented."""
    return (
        entry.media_type in (*INDEXES, *MANIFESTS)
        and entry.artifact_type in (None, "", *CONFIGS)
        and "vnd.docker.reference.type" not in (entry.annotations or {})
        and not (entry.platform and entry.platform.os == "unknown")
    )


def choose(entries: Sequence[Descriptor]) -> Descriptor:
    """The first for this machine. The baseline is preferred, so that a fleet's nodes get the same image."""
    entries = list(filter(is_runnable, entries))
    for variant in _variants():
        for entry in entries:
            if (on := entry.platform) and _is_native(on) and (on.variant or "") == variant:
                return entry
    for entry in entries:
        if not entry.platform:  # its configuration will say
            return entry
    raise _no_match([entry.platform for entry in entries if entry.platform])


def _architecture() -> str:
    return ARCHITECTURES.get(machine := os.uname().machine, machine)


def _is_native(on: Platform) -> bool:
    return on.os == "linux" and ARCHITECTURES.get(on.architecture, on.architecture) == _architecture()


def _variants() -> list[str]:
    """Those that this processor runs."""
    if _architecture() != "amd64":
        return ["", "v8", "8", "v8.0"]
    with open("/proc/cpuinfo") as file:
        flags = set(next((line for line in file if line.startswith("flags")), "").split())
    variants = ["", "v1"]
    for level, needed in LEVELS.items():
        if not flags.issuperset(needed.split()):
            break
        variants.append(level)
    return variants


def _no_match(offered: Sequence[Platform]) -> UnsupportedError:
    wanted = f"linux/{_architecture()}"
    return UnsupportedError(
        f"it is not built for this machine, {wanted}; it has: {some(list(map(str, offered)))}",
        f"use a tag that is, or build it with --platform {wanted}",
    )
