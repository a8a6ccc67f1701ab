"""From a registry or a local image to a layer and its record. Concurrent pulls do the work once."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from msgspec.structs import replace

from fumehood.environment import layers
from fumehood.environment.images import locks, records
from fumehood.environment.images.bundles import Span
from fumehood.environment.images.documents import Image, Settings
from fumehood.environment.images.local import LocalSource
from fumehood.environment.images.progress import OnProgress, Progress
from fumehood.environment.images.records import Record
from fumehood.environment.images.references import Local, Remote
from fumehood.environment.unpack import Blob, unpack
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import FREE_SPACE, cause
from fumehood.model import timestamp


class Source(Protocol):
    def find(self) -> Image: ...

    def fetch(self, image: Image) -> list[Span]: ...


def pull(
    state: str,
    source: Remote | Local,
    on_progress: OnProgress | None,
    writable: Sequence[str],
    *,
    refresh: bool = False,
) -> Record:
    """With `refresh`, the source is asked even if the image is cached."""
    progress, outcome = Progress(str(source), on_progress), "could not be pulled"
    try:
        with reporting(f"image {source}"), locks.locked(state, f"name {source}", progress.wait_for_another):
            known = None if refresh else records.current(state, source) or _by_digest(state, source)
            earlier = records.read(records.path(state, str(source)))
            record = known or _pull(state, source, writable, progress)
            if earlier and earlier.layers != record.layers:
                with suppress(SetupError):
                    layers.collect(state)  # or each rebuild of a local image would leave a copy
        outcome = "is ready"
        return record
    finally:
        progress.end(outcome)


@contextmanager
def reporting(place: str) -> Iterator[None]:
    try:
        yield
    except FumehoodError as error:
        raise error.within(place) from None
    except OSError as error:
        remedy = FREE_SPACE if error.errno in (errno.ENOSPC, errno.EDQUOT) else "run `fumehood doctor`"
        raise SetupError(f"{place}: {cause(error)}", remedy) from None


def _by_digest(state: str, source: Remote | Local) -> Record | None:
    """What was pulled by a tag can be named by its digest, with no network."""
    with layers.hold(state):
        for record in records.listed(state) if source.digest else ():
            if records.is_pinned(record, source) and records.is_whole(state, record):
                records.save(state, record := replace(record, name=str(source)))
                return record
    return None


def _pull(state: str, source: Remote | Local, writable: Sequence[str], progress: Progress) -> Record:
    stamp = records.stamp_of(source) or ()  # taken first, so that a change during the reading is seen later
    progress.begin("finding")
    with ExitStack() as stack:
        origin: Source
        if isinstance(source, Local):
            origin = LocalSource(state, source, stack, progress)
        else:
            from fumehood.environment.images.downloads import RegistrySource

            origin = RegistrySource(state, source, writable, stack, progress)
        image = origin.find()
        stack.enter_context(locks.locked(state, f"image {image.digest}", progress.wait_for_another))
        twin = _lease_twin(state, source, image, stack)
        # A local image must hold its layers, or one that a workload wrote could claim any cached image's.
        spans = origin.fetch(image) if isinstance(source, Local) or not twin else []
        ids = twin or (_unpack(state, image, spans, stack, progress),)
        records.save(state, record := _record(str(source), image, ids, stamp))
    return record


def _lease_twin(state: str, source: Remote | Local, image: Image, stack: ExitStack) -> tuple[str, ...]:
    """The layers of this image, if it has been unpacked before."""
    # A Docker archive has no manifest to bind its files to its digest. Only unpacking them proves that.
    is_bound = image.digest != image.config_digest
    for record in records.listed(state):
        is_same = (record.digest, record.config) == (image.digest, image.config_digest)
        if is_same and record.layers and (is_bound or record.name == str(source)):
            with suppress(layers.MissingLayer):
                stack.callback(os.close, layers.lease(state, record.layers))
                return record.layers
    return ()


def _unpack(state: str, image: Image, spans: list[Span], stack: ExitStack, progress: Progress) -> str:
    blobs = [
        Blob(f"/proc/self/fd/{span.fd}", diff_id, span.offset, span.size)
        for span, diff_id in zip(spans, image.config.rootfs.diff_ids or (), strict=True)
    ]
    progress.begin("unpacking", sum(span.size for span in spans))
    draft = stack.enter_context(layers.new(state))
    unpack(blobs, draft, progress.advance)
    return draft.commit()


def _record(name: str, image: Image, ids: tuple[str, ...], stamp: tuple[int, ...]) -> Record:
    settings = image.config.config or Settings()
    pairs = (entry.partition("=") for entry in settings.env or ())
    return Record(
        version=records.VERSION,
        name=name,
        digest=image.digest,
        indexes=image.indexes,
        config=image.config_digest,
        platform=str(image.config),
        layers=ids,
        env={key: value for key, equals, value in pairs if key and equals},
        workdir=settings.working_dir or "",
        user=settings.user or "",
        pulled=timestamp(),
        stamp=stamp,
        shell=tuple(settings.shell or ()),
        has_triggers=bool(settings.on_build),
        devcontainer_keys=settings.labels.devcontainer_keys() if settings.labels else (),
    )
