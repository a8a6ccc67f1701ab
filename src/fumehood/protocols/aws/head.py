"""The head of a request to AWS. The front reads it and the broker signs it, so both split it here."""

import re
from urllib.parse import unquote_to_bytes

from fumehood.protocols import http
from fumehood.protocols.attributes import BAD_ESCAPE, Unreadable

MAX_PAIRS = 20_000  # the largest batch of CloudWatch metrics has a few thousand
FORM = "application/x-www-form-urlencoded"
CBOR = "smithy-rpc-v2-cbor"
PRESIGNED = {"x-amz-signature", "x-amz-credential", "x-amz-algorithm", "signature", "awsaccesskeyid"}


def decoded(text: bytes) -> str:
    if BAD_ESCAPE.search(text):
        raise Unreadable("it has a broken escape")
    try:
        return unquote_to_bytes(text).decode()
    except UnicodeError:
        raise Unreadable("it is not valid UTF-8") from None


def pairs(text: bytes) -> list[tuple[str, str]]:
    if text.count(b"&") >= MAX_PAIRS:
        raise Unreadable(f"it has more than {MAX_PAIRS} parameters")
    if b";" in text:
        raise Unreadable("it has a bare semicolon, at which some servers split")
    parts = (part.partition(b"=") for part in text.replace(b"+", b" ").split(b"&") if part)
    return [(decoded(name), decoded(value)) for name, _, value in parts]


def safe_name(name: str) -> str:
    """A name that the workload chose, made short and inert for a reason."""
    return re.sub(r"[^\w.:-]", "?", name[:60], flags=re.ASCII)


class Head:
    def __init__(self, method: str, target: bytes, headers: http.Headers, bucket: str = "") -> None:
        """A bucket that the host names becomes the first segment, as if the path named it."""
        if len(target) > http.MAX_HEAD or not http.TARGET.fullmatch(target):
            raise Unreadable("its target is not a path")
        path, _, query = target.partition(b"?")
        self.method = method
        self.path = [decoded(segment) for segment in path[1:].split(b"/")]
        self.segments = [bucket, *self.path] if bucket else self.path
        self.query = pairs(query)
        if any(name.lower() in PRESIGNED for name, _ in self.query):
            raise Unreadable("it is presigned")
        self.headers: dict[str, str] = {}
        for raw, value in headers:
            if (name := raw.decode("latin-1").lower()) in self.headers:
                raise Unreadable(f"the header {safe_name(name)} is repeated")
            self.headers[name] = value.decode(errors="replace").strip(" \t")
        self.media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if (
            method == "POST"
            and self.media_type.startswith("multipart/")
            and "authorization" not in self.headers
        ):
            raise Unreadable("it is a browser's upload")
