"""The HTTP client of deciders and OAuth: a blocking POST on a connected socket, which follows no redirect."""

import socket
import time
from collections.abc import Mapping

import httptools


class BadReply(Exception):
    """The message may be logged, so it holds nothing that the server sent."""


class Reply:
    """What httptools calls as it parses."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.body, self.status = b"", 0
        self.complete = self.reusable = False

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("two replies to one request")

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.complete, self.reusable = self.status >= 200, self.parser.should_keep_alive()


def post(
    sock: socket.socket, target: str, headers: Mapping[str, str], body: bytes, deadline: float, most: int
) -> Reply:
    """`most` bounds the reply with its head, and `deadline` is on the monotonic clock."""
    lines = [f"POST {target} HTTP/1.1", *map(": ".join, headers.items()), f"Content-Length: {len(body)}"]
    reply, size = Reply(), 0
    sock.settimeout(time_left(deadline))
    sock.sendall("\r\n".join([*lines, "", ""]).encode() + body)
    while not reply.complete:
        sock.settimeout(time_left(deadline))
        if not (data := sock.recv(most)):
            if reply.status < 200:
                raise ConnectionResetError
            break  # a body with no stated length ends with the connection, and one that is cut is no JSON
        if (size := size + len(data)) > most:
            raise BadReply(f"is longer than {most // 1024} KiB")
        try:
            reply.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BadReply("is not HTTP") from None
    return reply


def time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
