"""The server of `fumehood approvals --web`. It shows the page and takes answers, and can do nothing else.

It uses the standard library, so it needs no extra. It listens on loopback, and parses nothing from another
user. A workload may have our user ID and a way to the port, so each request also needs the token. That is
sent in a header and never in a cookie, which every port of this host would get, a published one included.
"""

import hmac
import re
import secrets
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from fumehood.apps.service import answers, page, shapes
from fumehood.apps.service.origins import LOOPBACK, require_own_origin
from fumehood.apps.service.overview import Overview
from fumehood.apps.service.refusal import Refusal, status_of
from fumehood.authority import pending
from fumehood.errors import FumehoodError
from fumehood.kernel.loopback import is_from_this_user

MAX_BODY = 16 << 10  # the longest reason, with every character escaped
MAX_CONNECTIONS = 64
IDLE_SECONDS = 15
JSON = "application/json"
ANSWER = re.compile(r"/v1/approvals/(ap_[0-9a-f]{16})")
THE_LINK = "open the link that `fumehood approvals --web` printed"
OTHER_USER = b"HTTP/1.0 403 Forbidden\r\n\r\nOnly the user who started this server may use it.\n"


class PageServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, state: str, overview: Overview) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.state, self.overview = state, overview
        self.token = secrets.token_urlsafe(32)
        self.link = f"http://127.0.0.1:{self.server_address[1]}/#session={self.token}"
        self.signed_in = threading.Event()
        self.slots = threading.Semaphore(MAX_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if is_from_this_user(request):
            return self.slots.acquire(blocking=False)
        with suppress(OSError):
            request.send(OTHER_USER, socket.MSG_DONTWAIT)
        return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self.slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # such as a tab that was closed
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    """One request for each connection."""

    server: PageServer
    timeout = IDLE_SECONDS

    def do_GET(self) -> None:
        try:
            require_own_origin(self.command, self.path, self.header, LOOPBACK, THE_LINK)
            if self.command == "GET" and self.path in page.FILES:
                content, media_type = page.FILES[self.path]
                return self.reply(200, content, f"{media_type}; charset=utf-8", page.HEADERS)
            self.require_token()
            status, content = 200, msgspec.json.encode(self.route())
        except FumehoodError as error:
            status, content = status_of(error), answers.error_body(error)
        self.reply(status, content, JSON, page.INERT)

    def do_POST(self) -> None:
        self.do_GET()

    def header(self, name: str) -> list[str]:
        return self.headers.get_all(name, [])

    def require_token(self) -> None:
        given = ",".join(self.header("authorization")).encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {self.server.token}".encode()):
            raise Refusal(401, "the token is missing or wrong", THE_LINK)
        self.server.signed_in.set()

    def route(self) -> object:
        if (self.command, self.path) == ("GET", "/v1/approvals"):
            return self.server.overview.approvals()
        if (self.command, self.path) == ("GET", "/v1/sandboxes"):
            return {"sandboxes": self.server.overview.sandboxes()}
        if self.command == "POST" and (found := ANSWER.fullmatch(self.path)):
            by, origin = pending.this_user(), self.headers.get("origin")
            return answers.give(self.server.state, found[1], self.read_answer(), by, origin)
        raise Refusal(404, "not found", "this server only lists and answers waiting calls")

    def read_answer(self) -> shapes.Answer:
        if self.headers.get_content_type() != JSON:
            raise Refusal(415, "the body must be JSON", f"send Content-Type: {JSON}")
        length = ",".join(self.header("content-length"))
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > MAX_BODY:
            raise Refusal(413, f"the body must state its length, of at most {MAX_BODY} bytes", "send less")
        try:
            return msgspec.json.decode(self.rfile.read(int(length)), type=shapes.Answer)
        except (msgspec.DecodeError, ValueError) as error:
            raise Refusal(
                400, f"bad request: {str(error)[:300]}", 'send {"approve": true} or false'
            ) from None

    def reply(self, status: int, content: bytes, media_type: str, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in (
            headers | {"Content-Type": media_type, "Content-Length": str(len(content))}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing that a client sends is printed."""
