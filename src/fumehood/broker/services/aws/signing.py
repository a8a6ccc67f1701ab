"""Signature Version 4. The tests hold it to botocore's signer, which is too slow to import for this."""

import hashlib
import hmac
import re
from typing import NamedTuple
from urllib.parse import quote

from fumehood.broker.exchange import Outgoing
from fumehood.protocols import http

ALGORITHM = "AWS4-HMAC-SHA256"
CREDENTIAL = re.compile(
    ALGORITHM + r" +Credential=(\w{1,128})/[0-9]{8}/([a-z0-9-]{1,40})/([\w.-]{1,64})/aws4_request *,",
    re.ASCII,
)
OURS = (b"authorization", b"date", b"x-amz-date", b"x-amz-security-token")
UNSIGNED = (b"user-agent", b"x-amzn-trace-id", b"accept-encoding")  # proxies on the way change them


class AccessKeys(NamedTuple):
    id: str
    secret: str
    token: str = ""


class Scope(NamedTuple):
    region: str
    name: str  # the service's signing name


def query_of(pairs: list[tuple[str, str]]) -> str:
    """Each name and value in its one canonical spelling, in the order given."""
    return "&".join(f"{quote(name, '')}={quote(value, '')}" for name, value in pairs)


def sign(request: Outgoing, keys: AccessKeys, scope: Scope, digest: str, time: str) -> http.Headers:
    """The headers to send. The target is in canonical spelling, and `time` like 20240131T235959Z."""
    headers = [*http.without(request.headers, *OURS), (b"X-Amz-Date", time.encode())]
    if keys.token:
        headers.append((b"X-Amz-Security-Token", keys.token.encode()))
    signed = [(name.lower(), b" ".join(value.split())) for name, value in http.without(headers, *UNSIGNED)]
    signed = sorted([*signed, (b"host", request.authority)])
    names = ";".join(name.decode() for name, _ in signed)
    path, _, query = request.target.decode().partition("?")
    ordered = sorted(part.partition("=")[::2] for part in query.split("&") if part)
    start = request.method, path if scope.name == "s3" else quote(path), "&".join(map("=".join, ordered)), ""
    canonical = "\n".join(start).encode() + b"".join(b"%b:%b\n" % header for header in signed)
    canonical += f"\n{names}\n{digest}".encode()
    steps = time[:8], scope.region, scope.name, "aws4_request"
    text = "\n".join((ALGORITHM, time, "/".join(steps), hashlib.sha256(canonical).hexdigest()))
    key = b"AWS4" + keys.secret.encode()
    for step in (*steps, text):
        key = hmac.digest(key, step.encode(), "sha256")
    value = f"Credential={keys.id}/{'/'.join(steps)}, SignedHeaders={names}, Signature={key.hex()}"
    return [*headers, (b"Authorization", f"{ALGORITHM} {value}".encode())]
