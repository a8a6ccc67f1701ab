"""Posts JSON to a decider's server: directly, on kept connections, and within one deadline."""

import socket
import ssl
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from fumehood.authority import http_client, roots
from fumehood.authority.http_client import time_left
from fumehood.authority.resources import Resources
from fumehood.errors import PolicyError, SetupError
from fumehood.policy.services import parse_url
from fumehood.protocols.hosts import is_ip, join_host_port

MAX_REPLY = 64 * 1024  # with its head; a decision is a few words
MAX_IDLE = 4


class NoAnswerError(Exception):
    """The message is logged, so it holds nothing that the server sent."""


class DeciderClient:
    """Safe in several threads: a connection is either idle or held by one of them."""

    def __init__(self, url: str, token_env: str | None, resources: Resources, ca_file: str | None) -> None:
        self.to = to = parse_url(url)
        self.resolve, environ = resources.resolve, resources.environ
        self.headers = {"Host": join_host_port(to.address, to.port), "Content-Type": "application/json"}
        if token_env:
            token = environ.get(token_env, "").strip()
            if not (token and token.isascii() and token.isprintable()):
                raise PolicyError(f"{token_env} holds no usable token", "set it to one line of ASCII")
            self.headers["Authorization"] = f"Bearer {token}"
        try:
            paths = environ.get("SSL_CERT_FILE"), environ.get("SSL_CERT_DIR"), ca_file
            self.tls = roots.load(*paths) if to.tls else None
        except SetupError as error:
            raise PolicyError(error.message, error.remedy) from None
        self.idle: list[socket.socket] = []
        self.close = weakref.finalize(self, _close_all, self.idle)

    def post(self, path: str, question: object, deadline: float) -> dict[str, Any]:
        """`path` goes after the URL's own, and `deadline` is on the monotonic clock."""
        request = self.to.path + path, msgspec.json.encode(question), deadline
        try:
            # The server may have closed an idle connection. A question changes nothing, so it is repeated.
            with suppress(IndexError, ConnectionError, ssl.SSLEOFError):
                return self._exchange(self.idle.pop(), *request)
            return self._exchange(self._connect(deadline), *request)
        except TimeoutError:
            raise NoAnswerError("it did not answer in time") from None
        except ssl.SSLCertVerificationError:
            raise NoAnswerError("its certificate is not trusted") from None
        except OSError:
            raise NoAnswerError("it could not be reached, or hung up") from None
        except http_client.BadReply as error:
            raise NoAnswerError(f"its answer {error}") from None
        except (ValueError, RecursionError):
            raise NoAnswerError("its answer is malformed") from None

    def _exchange(
        self, connection: socket.socket, target: str, body: bytes, deadline: float
    ) -> dict[str, Any]:
        try:
            reply = http_client.post(connection, target, self.headers, body, deadline, MAX_REPLY)
            if reply.status != 200:
                raise NoAnswerError(f"it answered with status {reply.status}")
            if not reply.complete:
                raise ConnectionResetError
        except BaseException:
            connection.close()  # or a late reply would be taken for the next question's
            raise
        if reply.reusable and len(self.idle) < MAX_IDLE and self.close.alive:
            self.idle.append(connection)
        else:
            connection.close()
        return msgspec.json.decode(reply.body, type=dict[str, Any])

    def _connect(self, deadline: float) -> socket.socket:
        host = self.to.address
        for address in [host] if is_ip(host) else self.resolve(host, deadline):
            with ExitStack() as stack:  # what is returned is another object
                try:
                    connection = stack.enter_context(
                        socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                    )
                    connection.settimeout(time_left(deadline))
                    connection.connect((address, self.to.port))
                except TimeoutError:
                    raise
                except OSError:
                    continue
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(time_left(deadline))
                return (
                    self.tls.wrap_socket(connection, server_hostname=host) if self.tls else connection.dup()
                )
        time_left(deadline)
        raise ConnectionRefusedError


def _close_all(connections: list[socket.socket]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()
