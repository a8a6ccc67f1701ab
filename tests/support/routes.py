"""What a test server answers. tests/gateway/conftest.py lists the paths.

A route takes a Request and returns (status, headers, body). The body is bytes, or an iterator of
bytes that yields None while it waits and raises Abort to cut the response short.
"""

import gzip
import hashlib
import json
import random
import time
from urllib.parse import parse_qsl

BLOCK = random.Random(0).randbytes(1 << 18)
KEPT = 16 << 20  # of a request's body; `size` and `sha256` cover all of it


class Abort(Exception):
    pass


class Request:
    def __init__(self, server, version, method, target, header_list, connection):
        self.server, self.version, self.method, self.target = server, version, method, target
        self.path, _, query = target.partition("?")
        self.query = dict(parse_qsl(query))
        self.header_list, self.headers = header_list, {}
        for name, value in header_list:
            earlier = self.headers.get(name.lower())
            self.headers[name.lower()] = value if earlier is None else f"{earlier}, {value}"
        self.connection = connection
        self.size, self.complete = 0, False
        self._kept, self._hash = [], hashlib.sha256()

    def add(self, data):
        if self.size < KEPT:
            self._kept.append(data)
        self.size += len(data)
        self._hash.update(data)

    @property
    def body(self):
        return b"".join(self._kept)

    @property
    def sha256(self):
        return self._hash.hexdigest()

    def __repr__(self):
        return f"<{self.method} {self.target} HTTP/{self.version}>"


def pattern(size):
    """The bytes of /download. Each block starts with its offset, so that a swap shows."""
    for start in range(0, size, len(BLOCK)):
        yield (start.to_bytes(8) + BLOCK[8:])[: size - start]


def pattern_sha256(size):
    digest = hashlib.sha256()
    for block in pattern(size):
        digest.update(block)
    return digest.hexdigest()


def as_json(value, status=200):
    return status, [("Content-Type", "application/json")], json.dumps(value).encode()


def wait(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield None


def described(request):
    return as_json({"method": request.method, "target": request.target, "headers": request.headers})


def compressed(request):
    status, headers, body = described(request)
    return status, [*headers, ("Content-Encoding", "gzip")], gzip.compress(body)


def trickled(request):
    status, headers, body = described(request)
    return status, headers, (bytes([byte]) for byte in body)


def events(request):
    def body():
        for number in range(int(request.query.get("count", 3))):
            while number and not request.server.gate.acquire(blocking=False):
                yield None
            yield f"data: {number}\n\n".encode()

    return 200, [("Content-Type", "text/event-stream")], body()


def paused(request):
    def body():
        yield b"before\n"
        yield from wait(float(request.query.get("seconds", 1)))
        yield b"after\n"

    return 200, [], body()


def aborted(request):
    def body():
        yield b"partial\n"
        yield from wait(0.1)
        while "gated" in request.query and not request.server.gate.acquire(blocking=False):
            yield None
        raise Abort

    return 200, [("Content-Length", request.query["length"])] if "length" in request.query else [], body()


def download(request):
    size = int(request.query["size"])
    return 200, [("Content-Length", str(size))], pattern(size)


def opened(request):
    request.server.gate.release()
    return 200, [], b"next\n"


ROUTES = {
    "/echo": lambda request: (200, [], request.body),
    "/headers": described,
    "/gzip": compressed,
    "/trickle": trickled,
    "/redirect": lambda request: (
        int(request.query.get("code", 302)),
        [("Location", request.query["to"])],
        b"",
    ),
    "/status": lambda request: (int(request.query["code"]), [], b""),
    "/sse": events,
    "/next": opened,
    "/pause": paused,
    "/abort": aborted,
    "/download": download,
    "/upload": lambda request: as_json({"size": request.size, "sha256": request.sha256}),
}


def answer(request):
    """The server's own routes match a whole path, then "*" any; those above match the last segment."""
    own = request.server.routes
    route = own.get(request.path) or own.get("*") or ROUTES.get("/" + request.path.rpartition("/")[2])
    status, headers, body = route(request) if route else (200, [], b"hello\n")
    if isinstance(body, bytes):
        if status not in (204, 304):
            headers = [*headers, ("Content-Length", str(len(body)))]
        body = [body] if body else []
    return status, headers, iter([] if request.method == "HEAD" else body)
