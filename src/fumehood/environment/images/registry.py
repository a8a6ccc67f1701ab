"""The pulling half of the OCI distribution protocol."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar
from urllib.parse import urljoin

import msgspec
from urllib3 import BaseHTTPResponse

from fumehood.environment.images import documents, transport
from fumehood.environment.images.documents import INDEXES, MANIFESTS, MAX_DOCUMENT, Descriptor, Image
from fumehood.environment.images.references import DIGEST, HUB, Remote
from fumehood.environment.images.tokens import Tokens
from fumehood.environment.images.transport import AGAIN, Origin, Passing, Unreachable, read_body
from fumehood.errors import FumehoodError, SetupError

MAX_REDIRECTS = 10
PAUSES = (0.2, 0.5, 1.0, 3.0, 8.0)  # seconds before each new attempt
MAX_PAUSE = 30  # seconds that a server may ask for; a longer wait is the user's to choose
MAX_ERROR = 16 << 10  # bytes
ACCEPT = {"Accept": ", ".join((*INDEXES, *MANIFESTS))}
T = TypeVar("T")
Pause = Callable[[float], object]


class Fault(msgspec.Struct):
    code: str = ""


class Faults(msgspec.Struct):
    errors: list[Fault]


class Registry:
    def __init__(self, source: Remote, writable: Sequence[str], stack: ExitStack) -> None:
        scheme = "http" if source.registry in transport.listed_in(transport.PLAIN) else "https"
        host = f"registry-1.{HUB}" if source.registry == HUB else source.registry
        self.source, self.url = source, f"{scheme}://{host}/v2/{source.repository}"
        self.transport = transport.Transport(source.registry, Origin.of(self.url))
        stack.callback(self.transport.close)
        self.tokens = Tokens(source, self.transport, writable)
        self.has_answered = False

    def find(self, pause: Pause) -> Image:
        def read(descriptor: Descriptor) -> bytes:
            kind = "manifests" if descriptor.media_type in (*INDEXES, *MANIFESTS) else "blobs"
            return self.retry(lambda: self._document(f"{kind}/{descriptor.digest}"), pause)[0]

        wanted = self.source.digest
        data, stated = self.retry(lambda: self._document(f"manifests/{wanted or self.source.tag}"), pause)
        digest = documents.digest_of(data, wanted or "sha256:")
        if wanted and digest != wanted:
            raise documents.mismatch(wanted)
        if re.fullmatch(DIGEST, stated) and documents.digest_of(data, stated) != stated:
            documents.read_document(data)  # the digest of schema 1 leaves out its signature: name that cause
            raise documents.mismatch(stated)
        return documents.find_image(data, digest, read)

    def retry(self, attempt: Callable[[], T], pause: Pause, reached: Callable[[], int] = int) -> T:
        """A failure does not count if the attempt has `reached` further than any before."""
        failures, best = 0, reached()
        while True:
            try:
                return attempt()
            except Passing as error:
                if reached() > best:
                    failures, best = 0, reached()
                is_absent = isinstance(error, Unreachable) and not self.has_answered
                if is_absent or failures == len(PAUSES) or error.after > MAX_PAUSE:
                    raise SetupError(error.message, error.remedy) from None
                pause(max(PAUSES[failures], error.after))
                failures += 1

    @contextmanager
    def get(self, path: str, headers: dict[str, str]) -> Iterator[BaseHTTPResponse]:
        """Yields a 200, or for a range a 206 or 416."""
        url, has_renewed = f"{self.url}/{path}", False
        for _ in range(MAX_REDIRECTS + 2):
            origin = Origin.of(url)
            sent = self.tokens.header if (is_own := origin == self.transport.origin) else ""
            with self.transport.request(url, headers | ({"Authorization": sent} if sent else {})) as response:
                self.has_answered = True
                if response.status == 200 or ("Range" in headers and response.status in (206, 416)):
                    yield response
                    return
                body = read_body(response, MAX_ERROR)
            if response.status in (301, 302, 303, 307, 308):
                try:
                    url = urljoin(url, response.headers.get("Location", ""))
                except ValueError:
                    url = ""  # which is refused above
            elif response.status == 401 and is_own and not has_renewed:
                self.tokens.renew(sent, response.headers.getlist("WWW-Authenticate"))
                has_renewed = True
            else:
                raise self._failure(path, origin, response, body)
        raise SetupError(f"the registry redirects more than {MAX_REDIRECTS} times", "tell its operator")

    def _document(self, path: str) -> tuple[bytes, str]:
        with self.get(path, ACCEPT if path.startswith("manifests/") else {}) as response:
            data = read_body(response, MAX_DOCUMENT)
        if len(data) > MAX_DOCUMENT:
            raise SetupError(f"its {path} has more than {MAX_DOCUMENT >> 20} MiB", documents.REBUILD)
        return data, response.headers.get("Docker-Content-Digest", "")

    def _failure(self, path: str, origin: Origin, response: BaseHTTPResponse, body: bytes) -> FumehoodError:
        """Only the error's code is quoted, as a server's own words may echo a token."""
        status, code, name = response.status, "", path.partition("/")[2]
        with suppress(msgspec.DecodeError, ValueError, RecursionError, IndexError):
            code = msgspec.json.decode(body, type=Faults).errors[0].code
        who = (
            str(origin) if origin == self.transport.origin else f"{origin}, to which the registry redirects,"
        )
        answered = f"{who} answered {status}" + (f" ({code})" if re.fullmatch("[A-Z_]{1,40}", code) else "")
        if status in (408, 429) or status >= 500:
            error = Passing(answered, AGAIN)
            wait = response.headers.get("Retry-After", "")
            seconds = int(wait) if re.fullmatch("[0-9]{1,9}", wait) else 0
            if status == 429:
                remedy = f"wait {seconds} s" if seconds else "wait"
                if not self.tokens.login:
                    remedy += f", or run `docker login {self.source.registry}` for a higher limit"
                error = Passing(f"{origin} limits the rate of pulls, and that limit is reached", remedy)
            error.after = seconds
            return error
        if origin != self.transport.origin:
            return SetupError(answered, AGAIN)
        if status in (401, 403):
            return self.tokens.refusal()
        if status == 404 and code == "NAME_UNKNOWN":
            return SetupError(f"{origin} has no repository {self.source.repository}", "check the name")
        if status == 404 and name == self.source.tag:
            listing = f"skopeo list-tags docker://{self.source.registry}/{self.source.repository}"
            return SetupError(
                f"{origin} has no tag {name} in that repository",
                f"check the name; `{listing}` lists the tags",
            )
        if status == 404:
            return SetupError(f"{origin} does not have {name}", "check the digest, or push the image again")
        return SetupError(answered, "check that this host is a registry")
