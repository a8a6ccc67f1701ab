"""Images in an OCI folder, an OCI archive, or what `docker save` writes."""

import os
import re
import stat
from contextlib import ExitStack, suppress

import msgspec

from fumehood.environment.images import bundles, documents, records, references
from fumehood.environment.images.bundles import Span
from fumehood.environment.images.documents import REBUILD, Descriptor, Image, decode, shown, some
from fumehood.environment.images.places import open_beneath
from fumehood.environment.images.progress import Progress
from fumehood.errors import PolicyError, SetupError
from fumehood.evidence.state import cause

NAME_KEYS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
NAMED_BY_DIGEST = r"(?:\./)?(?:blobs/(sha256|sha512)/|sha256:)?([0-9a-f]{64}|[0-9a-f]{128})(?:\.json)?"


class Index(msgspec.Struct):
    manifests: list[Descriptor] | None


class Saved(msgspec.Struct, rename="pascal"):
    """An entry of a Docker archive's manifest.json."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class LocalSource:
    def __init__(self, state: str, source: references.Local, stack: ExitStack, progress: Progress) -> None:
        self.source, self.progress = source, progress
        self.saved_layers: list[str] | None = None
        try:
            fd = open_beneath(None, source.path)
        except OSError as error:
            raise SetupError(f"cannot open {source.path}: {cause(error)}", "check the path") from None
        stack.callback(os.close, fd)
        if (is_folder := stat.S_ISDIR(os.fstat(fd).st_mode)) != (source.form == "oci"):
            remedy = "write oci:DIR" if is_folder else "write oci-archive:FILE or docker-archive:FILE"
            raise SetupError(f"{source.path} is a {'folder' if is_folder else 'file'}", remedy)
        self.files = (
            bundles.Folder(fd, stack)
            if is_folder
            else bundles.open_archive(fd, records.store(state), stack, progress)
        )

    def find(self) -> Image:
        image = self._saved_image() if self.source.form == "docker-archive" else self._oci_image()
        if self.source.digest not in ("", image.digest, *image.indexes):
            raise SetupError(
                f"it has changed: its digest is now {image.digest}",
                "if you trust the change, name that digest",
            )
        return image

    def fetch(self, image: Image) -> list[Span]:
        """Where each layer lies. A change after this check fails the check of its diff ID."""
        if self.saved_layers is None:
            spans = [self._span(_blob_name(layer)) for layer in image.layers]
            digests = [layer.digest for layer in image.layers]
            for layer, span in zip(image.layers, spans, strict=True):
                if span.size != layer.size:
                    raise documents.mismatch(layer.digest, "stated size")
        else:
            spans = list(map(self._span, self.saved_layers))
            digests = list(map(_digest_in, self.saved_layers))
        if (total := sum(span.size for span in spans)) > documents.MAX_SIZE:
            raise SetupError(
                f"its layers have more than {documents.MAX_SIZE >> 30} GiB", "use a smaller image"
            )
        self.progress.begin("checking", total)
        for digest, span in zip(digests, spans, strict=True):
            if digest:  # a layer of an old Docker archive has only its diff ID
                self._check(digest, span)
        return spans

    def _check(self, digest: str, span: Span) -> None:
        running = documents.hasher(digest)
        for at in range(0, span.size, bundles.PIECE):
            running.update(piece := os.pread(span.fd, min(bundles.PIECE, span.size - at), span.offset + at))
            self.progress.advance(len(piece))
        if running.hexdigest() != digest.partition(":")[2]:
            raise documents.mismatch(digest)

    def _oci_image(self) -> Image:
        if not self.files.find("index.json"):
            is_saved = self.source.form != "oci" and self.files.find("manifest.json")
            remedy = "write docker-archive:FILE" if is_saved else "name what `skopeo copy ... oci:DIR` makes"
            raise SetupError("it has no index.json, so it is not an OCI image", remedy)
        listed = decode(self._read("index.json"), Index, "index.json").manifests or []
        entries = list(filter(documents.is_runnable, listed))
        names = [[(entry.annotations or {}).get(key, "") for key in NAME_KEYS] for entry in entries]
        pinned = [entry for entry in entries if entry.digest == self.source.digest and not self.source.tag]
        chosen = pinned or [entries[number] for number in self._select(names)]
        if len({entry.digest for entry in chosen}) > 1 and not all(entry.platform for entry in chosen):
            raise SetupError("it holds several images that no tag tells apart", "copy one out with skopeo")
        entry = documents.choose(chosen)

        def read(descriptor: Descriptor) -> bytes:
            return self._read(_blob_name(descriptor))

        return documents.find_image(documents.read_checked(read, entry), entry.digest, read)

    def _saved_image(self) -> Image:
        if not self.files.find("manifest.json"):
            remedy = (
                "write oci-archive:FILE" if self.files.find("index.json") else "make it with `docker save`"
            )
            raise SetupError("it has no manifest.json, so it is not a Docker archive", remedy)
        entries = decode(self._read("manifest.json"), list[Saved], "manifest.json")
        chosen = [entries[number] for number in self._select([entry.repo_tags or [] for entry in entries])]
        if len({entry.config for entry in chosen}) > 1:
            raise SetupError("it holds several images that no tag tells apart", "save one alone")
        data, named = self._read(chosen[0].config), _digest_in(chosen[0].config)
        if named and documents.digest_of(data, named) != named:
            raise documents.mismatch(named)
        self.saved_layers = chosen[0].layers or []
        digest = documents.digest_of(data)
        return Image(digest, (), digest, documents.read_config(data, len(self.saved_layers)), ())

    def _select(self, names: list[list[str]]) -> list[int]:
        """The entries with the wanted tag. With none wanted: the only image, or else `latest`."""
        if not names:
            raise SetupError("it holds no image", REBUILD)
        tag = self.source.tag
        if not tag and len(set(map(tuple, names))) == 1:
            return list(range(len(names)))
        wanted = {tag or "latest", _in_full(tag)} - {""}
        if found := [number for number, its in enumerate(names) if wanted & {*its, *map(_in_full, its)}]:
            return found
        if found := [n for n, its in enumerate(names) if tag and any(one.endswith(f":{tag}") for one in its)]:
            return found  # the caller refuses several that differ
        tags = some([name for its in names for name in its if name])
        raise SetupError(
            f"it has no tag {shown(tag)}" if tag else "it holds several images",
            f"write {self.source.form}:{self.source.path}:TAG; its tags are: {tags}",
        )

    def _span(self, name: str) -> Span:
        if not (span := self.files.find(name)):
            raise SetupError(f"its file {shown(name)} is missing", REBUILD)
        return span

    def _read(self, name: str) -> bytes:
        if (span := self._span(name)).size > documents.MAX_DOCUMENT:
            raise SetupError(f"its {shown(name)} has more than {documents.MAX_DOCUMENT >> 20} MiB", REBUILD)
        return os.pread(span.fd, span.size, span.offset)


def _blob_name(descriptor: Descriptor) -> str:
    return f"blobs/{descriptor.digest.replace(':', '/')}"


def _digest_in(name: str) -> str:
    found = re.fullmatch(NAMED_BY_DIGEST, name)
    return f"{found[1] or 'sha256'}:{found[2]}" if found else ""


def _in_full(name: str) -> str:
    with suppress(PolicyError):
        return str(references.remote(name))
    return name
