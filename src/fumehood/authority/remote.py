"""Posts JSON to a decider's server: directly, on kept connections, within one deadline, following nothing."""

import socket
import ssl
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httptools
import msgspec

from fumehood.errors import PolicyError
from fumehood.policy.services import parse_url
from fumehood.protocols.hosts import is_ip, join_host_port

MAX_REPLY = 64 * 1024  # with its head; a decision is a few words
MAX_IDLE = 4


class NoAnswerError(Exception):
    """The message is logged, so it holds nothing that the server sent."""


class Reply:
    """What httptools calls as it parses."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.body, self.size, self.status = b"", 0, 0
        self.complete = self.reusable = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("two replies to one question")

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.complete, self.reusable = True, self.parser.should_keep_alive()


class Remote:
    """Safe in several threads: a connection is either idle or held by one of them."""

    def __init__(
        self, url: str, token_env: str | None, environ: Mapping[str, str], ca_file: str | None
    ) -> None:
        self.to = to = parse_url(url)
        self.headers = f"Host: {join_host_port(to.address, to.port)}\r\nContent-Type: application/json\r\n"
        if token_env:
            token = environ.get(token_env, "").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise PolicyError(f"{token_env} holds no usable token", "set it to one line of ASCII")
            self.headers += f"Authorization: Bearer {token}\r\n"
        self.tls = ssl.create_default_context() if to.tls else None
        if self.tls and ca_file:
            try:
                self.tls.load_verify_locations(ca_file)
            except OSError:
                raise PolicyError(
                    "network.ca_file cannot be read", "name a file of PEM certificates"
                ) from None
        self.idle: list[socket.socket] = []
        self.close = weakref.finalize(self, _close_all, self.idle)

    def post(self, path: str, question: object, deadline: float) -> dict[str, Any]:
        """`path` goes after the URL's own, and `deadline` is on the monotonic clock."""
        body = msgspec.json.encode(question)
        head = f"POST {self.to.path}{path} HTTP/1.1\r\n{self.headers}Content-Length: {len(body)}\r\n\r\n"
        try:
            reply = self._send(head.encode() + body, deadline)
            answer = msgspec.json.decode(reply.body, type=dict[str, Any])
        except TimeoutError:
            raise NoAnswerError("it did not answer in time") from None
        except ssl.SSLCertVerificationError:
            raise NoAnswerError("its certificate is not trusted") from None
        except OSError:
            raise NoAnswerError("it could not be reached, or hung up") from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, ValueError, RecursionError):
            raise NoAnswerError("its answer is malformed") from None
        return answer

    def _send(self, request: bytes, deadline: float) -> Reply:
        # The server may have closed an idle connection. A question changes nothing, so it can be repeated.
        with suppress(IndexError, ConnectionError, ssl.SSLEOFError):
            return self._exchange(self.idle.pop(), request, deadline)
        return self._exchange(self._connect(deadline), request, deadline)

    def _exchange(self, connection: socket.socket, request: bytes, deadline: float) -> Reply:
        reply = Reply()
        try:
            connection.settimeout(_left(deadline))
            connection.sendall(request)
            while not reply.complete:
                connection.settimeout(_left(deadline))
                if not (data := connection.recv(MAX_REPLY)):
                    raise ConnectionResetError
                reply.size += len(data)
                if reply.size > MAX_REPLY:
                    raise NoAnswerError("its answer is too large")
                reply.parser.feed_data(data)
                if reply.status not in (0, 200):
                    raise NoAnswerError(f"it answered with status {reply.status}")
        except BaseException:
            connection.close()  # or a late reply would be taken for the next question's
            raise
        if reply.reusable and len(self.idle) < MAX_IDLE and self.close.alive:
            self.idle.append(connection)
        else:
            connection.close()
        return reply

    def _connect(self, deadline: float) -> socket.socket:
        for address in _resolve(self.to.address, deadline):
            try:
                connection = socket.create_connection((address, self.to.port), _left(deadline))
            except TimeoutError:
                raise
            except OSError:
                continue
            with connection:  # what is returned is another object
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(_left(deadline))
                if self.tls:
                    return self.tls.wrap_socket(connection, server_hostname=self.to.address)
                return connection.dup()
        _left(deadline)
        raise ConnectionRefusedError


def _resolve(host: str, deadline: float) -> list[str]:
    """In a thread, because the resolver takes no time-out."""
    if is_ip(host):
        return [host]
    found: list[str] = []

    def look_up() -> None:
        with suppress(OSError):
            found.extend(
                str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            )

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(_left(deadline))
    return list(found)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _close_all(connections: list[socket.socket]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()
