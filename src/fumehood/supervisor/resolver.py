"""A sandbox's stub resolver. It answers from the policy alone, so no query can carry data out.

The packets are opaque here. A confined process reads them, a batch at a time.
"""

import _socket
import contextlib
import marshal
import time
from collections.abc import Callable

import msgspec

from fumehood.ipc import wire
from fumehood.supervisor import parts
from fumehood.supervisor.reactor import Reactor, Timer

BATCH = 32
FLUSH_BATCHES = 129  # more than the socket's buffer holds
MAX_PACKET = 512
PARSE_SECONDS = 5
FLOOD_PAUSE = 4  # times as long as a full batch took, which leaves the other sandboxes most of the time
Query = tuple[str, str, str, int]  # as front/dns.py gives it


class Resolver:
    def __init__(
        self,
        reactor: Reactor,
        sock: _socket.socket,
        own_parts: parts.Parts,
        look_up: Callable[[list[str], Callable[[list[bytes | None]], None]], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.reactor, self.sock, self.parts = reactor, sock, own_parts
        self.look_up, self.on_failure = look_up, on_failure
        self.parser: wire.Reader | None = None
        self.clients: list[tuple[str, int]] = []  # of the batch in hand
        self.is_parsing = self.is_closed = False
        self.pause: Timer | None = None

    def read(self) -> bool:
        """Gives the parser the packets that wait. False if there are none, or a batch is in hand."""
        packets: list[bytes] = []
        if self.clients or self.is_closed:
            return False
        with contextlib.suppress(OSError):
            while len(packets) < BATCH:
                packet, client = self.sock.recvfrom(MAX_PACKET)
                packets.append(packet)
                self.clients.append(client)
        if not packets:
            return False
        self.reactor.unwatch(self.sock.fileno())
        try:
            parser = self.parser = self.parser or self.start_parser()
            wire.send(parser.sock, marshal.dumps(packets))
        except ConnectionError:
            return self.replace_parser()
        except Exception as error:
            self.on_failure(error)
            return False
        self.is_parsing = True
        return True

    def start_parser(self) -> wire.Reader:
        part = parts.start(parts.DNS_PARSER)
        self.parts.adopt(parts.DNS_PARSER, part)
        part.sock.settimeout(PARSE_SECONDS)
        self.reactor.watch(part.sock.fileno(), self.receive)
        return wire.Reader(part.sock, 16 * BATCH * MAX_PACKET)

    def receive(self) -> None:
        assert self.parser
        began = time.monotonic()
        try:
            payload, fds = self.parser.receive()
            wire.close_all(fds)
            fields = msgspec.msgpack.decode(payload, type=list[str | int])
            queries = msgspec.convert([fields[at : at + 4] for at in range(0, len(fields), 4)], list[Query])
            replies = [(bytes.fromhex(missing), bytes.fromhex(found)) for _, missing, found, _ in queries]
            if not self.is_parsing or len(queries) != len(self.clients):
                raise ValueError("an answer that was not asked for")
        except (EOFError, OSError, ValueError):
            self.replace_parser()
            return
        self.is_parsing = False

        def reply(addresses: list[bytes | None]) -> None:
            for client, query, (missing, found), address in zip(
                self.clients, queries, replies, addresses, strict=False
            ):
                with contextlib.suppress(OSError):
                    if packet := (found + (address if query[3] else b"") if address else missing):
                        self.sock.sendto(packet, client)
            self.resume(FLOOD_PAUSE * (time.monotonic() - began) if len(queries) == BATCH else 0)

        self.look_up([query[0] for query in queries], reply)

    def resume(self, seconds: float = 0) -> None:
        self.clients = []
        if self.pause:
            self.pause.cancel()
        if seconds and not self.is_closed:
            self.pause = self.reactor.later(seconds, self.resume)
        elif not self.is_closed:
            self.reactor.watch(self.sock.fileno(), self.read)

    def replace_parser(self) -> bool:
        """The batch goes unanswered, and its clients ask again."""
        self.close_parser()
        self.parts.kill(parts.DNS_PARSER)
        self.resume()
        return False

    def flush(self) -> None:
        for _ in range(FLUSH_BATCHES):
            if not (self.is_parsing or self.read()):
                return
            self.receive()

    def close_parser(self) -> None:
        if self.parser:
            self.reactor.unwatch(self.parser.sock.fileno())
            self.parser.close()
        self.parser, self.is_parsing = None, False

    def close(self) -> None:
        self.is_closed = True
        self.close_parser()
