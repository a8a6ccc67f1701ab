"""The loopback server behind the gateway. As each call arrives, it looks for the decision in the log."""

import json
import ssl
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

SECRET = "fake-soak-3Vb9Lr4TzKp8Wc3N"


class Call(NamedTuple):
    kind: str
    sandbox: str
    path: str
    decisions: int  # that allowed this path, and were in the log by then
    authenticated: bool


class Service(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, context: ssl.SSLContext, logs: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.context, self.logs = context, logs
        self.url = f"https://api.test:{self.server_port}"
        self.calls: list[Call] = []
        self.open: set[object] = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: Any, address: Any) -> None:
        self.open.add(request)
        try:
            with suppress(OSError), self.context.wrap_socket(request, server_side=True) as secured:
                Handler(secured, address, self)
        finally:
            self.open.remove(request)

    def decisions(self, sandbox: str, path: str) -> int:
        try:
            whole_lines = (self.logs / f"{sandbox}.jsonl").read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return 0
        wanted = {"type": "decision", "effect": "allow", "action": "http:GET", "resource": f"api{path}"}
        events = [json.loads(line) for line in whole_lines if path.encode() in line]
        return sum(wanted.items() <= event.items() for event in events)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1
    server: Service

    def do_GET(self) -> None:
        _, kind, sandbox, _ = self.path.split("/")
        decisions = self.server.decisions(sandbox, self.path)
        authenticated = self.headers["Authorization"] == f"Bearer {SECRET}"
        self.server.calls.append(Call(kind, sandbox, self.path, decisions, authenticated))
        body = f"served {kind}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def start_service(folder: Path, logs: Path) -> tuple[Service, Path]:
    """The server, and the file with the authority behind its certificate."""
    sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
    from certificates import CA

    authority = CA(folder)
    return Service(authority.server_context("api.test"), logs), authority.file
