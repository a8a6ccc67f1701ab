"""Fetches an image's layers, several at once. Concurrent pulls share a blob, and a cut one is resumed."""

import fcntl
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from fumehood.environment.images import documents, locks, records
from fumehood.environment.images.bundles import PIECE, Span
from fumehood.environment.images.documents import Descriptor, Image
from fumehood.environment.images.progress import REDRAW_SECONDS, Progress
from fumehood.environment.images.references import Remote
from fumehood.environment.images.registry import Registry
from fumehood.environment.images.transport import AGAIN, CONNECTIONS, Passing
from fumehood.evidence.state import is_full, remove

STOP_SECONDS = 0.5  # to wait for the other downloads once one has failed. Each owns all that it uses


class Stopped(Exception):
    """The pull has failed elsewhere, or was interrupted."""


class RegistrySource:
    def __init__(
        self, state: str, source: Remote, writable: Sequence[str], stack: ExitStack, progress: Progress
    ) -> None:
        self.state, self.stack, self.progress = state, stack, progress
        self.registry = Registry(source, writable, stack)
        self.stop = threading.Event()
        self.is_fetched = False

    def find(self) -> Image:
        return self.registry.find(self.progress.pause)

    def fetch(self, image: Image) -> list[Span]:
        blobs = {layer.digest: layer for layer in image.layers}
        os.makedirs(records.downloads(self.state), 0o700, exist_ok=True)
        self.stack.callback(self._clear, list(blobs))
        claims = self.stack.enter_context(locks.holder(self.state))
        for digest in blobs:
            while not locks.attempt(claims, f"use {digest}", fcntl.F_RDLCK):
                self.progress.pause(locks.POLL_SECONDS)
        self.progress.begin("pulling", sum(blob.size for blob in blobs.values()))
        self._download_all(deque(sorted(blobs.values(), key=lambda blob: -blob.size)))
        self.is_fetched, spans = True, []
        for layer in image.layers:
            fd = os.open(f"{records.downloads(self.state)}/{layer.digest}", os.O_RDONLY)
            self.stack.callback(os.close, fd)
            if os.fstat(fd).st_size != layer.size:
                raise documents.mismatch(layer.digest, "stated size")
            spans.append(Span(fd, 0, layer.size))
        return spans

    def pause(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Stopped

    def _download_all(self, queue: deque[Descriptor]) -> None:
        errors: list[Exception] = []

        def work() -> None:
            try:
                while True:
                    try:
                        blob = queue.popleft()
                    except IndexError:
                        return
                    with locks.locked(self.state, f"write {blob.digest}", self.pause):
                        Download(self, blob).run()
            except Exception as error:
                errors.append(error)
                self.stop.set()

        threads = [threading.Thread(target=work, daemon=True) for _ in range(min(CONNECTIONS, len(queue)))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive() and not errors:
                    thread.join(REDRAW_SECONDS)
                    self.progress.show()
        finally:
            self.stop.set()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(STOP_SECONDS)
        if errors:
            raise errors[0]

    def _clear(self, digests: list[str]) -> None:
        """What a failed download has fetched is kept for the next, unless it fills the disk."""
        with suppress(OSError):
            if self.is_fetched or is_full(self.state):
                for digest in digests:
                    locks.remove_download(self.state, digest)


class Download:
    """One blob, whose lock the caller holds. It gets its name only once it has been checked."""

    def __init__(self, source: RegistrySource, blob: Descriptor) -> None:
        self.source, self.blob = source, blob
        self.path = f"{records.downloads(source.state)}/{blob.digest}"
        self.running, self.size = documents.hasher(blob.digest), 0

    def run(self) -> None:
        part = f"{self.path}.part"
        if os.path.exists(self.path):  # checked again, as it may be from before a power cut
            self._read(self.path)
            if self._is_right():
                return
            self._restart()
            remove(self.path)
        with open(part, "ab", buffering=0) as file:
            self.fd = file.fileno()
            self._read(part)
            is_resumed = self.size > 0
            self._complete()
            if is_resumed and not self._is_right():  # what was there may be another registry's lie
                self._truncate()
                self._complete()
        if not self._is_right():
            remove(part)
            raise documents.mismatch(self.blob.digest)
        os.rename(part, self.path)

    def _is_right(self) -> bool:
        return self.running.hexdigest() == self.blob.digest.partition(":")[2]

    def _count(self, piece: bytes) -> None:
        self.source.pause(0)
        self.running.update(piece)
        self.size += len(piece)
        self.source.progress.count(len(piece))

    def _read(self, path: str) -> None:
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(PIECE):
                self._count(piece)

    def _restart(self) -> None:
        self.source.progress.count(-self.size)
        self.running, self.size = documents.hasher(self.blob.digest), 0

    def _truncate(self) -> None:
        os.ftruncate(self.fd, 0)
        self._restart()

    def _complete(self) -> None:
        if self.size < self.blob.size:
            self.source.registry.retry(self._attempt, self.source.pause, lambda: self.size)

    def _attempt(self) -> None:
        cut = Passing(f"the download of {self.blob.digest} ends before its stated size", AGAIN)
        headers = {"Range": f"bytes={self.size}-"} if self.size else {}
        with self.source.registry.get(f"blobs/{self.blob.digest}", headers) as response:
            if response.status == 200:  # the server does not do ranges
                self._truncate()
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {self.size}-"):
                self._truncate()
                raise cut
            while piece := response.read1(PIECE):
                if self.size + len(piece) > self.blob.size:
                    self._truncate()
                    raise documents.mismatch(self.blob.digest, "stated size")
                left = memoryview(piece)
                while left:
                    left = left[os.write(self.fd, left) :]
                self._count(piece)
        if self.size < self.blob.size and not self._is_right():
            raise cut
