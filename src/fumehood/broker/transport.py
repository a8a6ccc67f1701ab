"""A connection to a server, with or without TLS.

The event loop's own transports lose what has arrived but is unread, in two ordinary cases: when a write
fails because the server answered early and closed, and when a TLS peer closes while reading is paused.
"""

import asyncio
import contextlib
import socket
import ssl

from fumehood.ipc.gateway.link import buffer_share
from fumehood.ipc.gateway.sockets import unacknowledged

READ_SIZE = 64 * 1024
READS_A_TURN = 16  # then other connections get theirs
HIGH_WATER = 64 * 1024


class Transport:
    """Calls an asyncio protocol as a transport would, but only the end of reading ends it."""

    serving = 0  # in this process

    def __init__(self, sock: socket.socket) -> None:
        self.loop = asyncio.get_running_loop()
        self.sock = sock
        self.protocol = asyncio.Protocol()
        self.tls: ssl.SSLObject | None = None
        self.alpn: str | None = None
        self.unsent = bytearray()
        self.write_error: OSError | None = None
        self.reading = self.blocked = self.closed = self.ending = self.is_serving = False

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname=host)
        while not self.tls:
            with contextlib.suppress(ssl.SSLWantReadError):
                tls.do_handshake()
                self.tls, self.alpn = tls, tls.selected_alpn_protocol()
            await self.loop.sock_sendall(self.sock, self.outgoing.read())
            if not self.tls:
                data = await self.loop.sock_recv(self.sock, READ_SIZE)
                self.incoming.write(data) if data else self.incoming.write_eof()

    def serve(self, protocol: asyncio.Protocol) -> None:
        self.protocol, self.is_serving = protocol, True
        Transport.serving += 1
        self.resume_reading()
        if self.tls and self.incoming.pending:  # it came with the end of the handshake
            self.loop.call_soon(self.received, b"")

    def pause_reading(self) -> None:
        if self.reading:
            self.reading = False
            self.loop.remove_reader(self.sock.fileno())

    def resume_reading(self) -> None:
        if not self.reading and not self.closed:
            self.reading = True
            self.loop.add_reader(self.sock.fileno(), self.readable)

    def readable(self) -> None:
        """Reads until nothing is left, since after a reset the loop calls only once."""
        for _ in range(READS_A_TURN):
            if not self.reading:
                return
            try:
                data = self.sock.recv(min(READ_SIZE, buffer_share(Transport.serving)))
            except BlockingIOError:
                return
            except OSError as error:
                return self.abort(error)
            if not data:
                return self.abort(self.write_error)  # a write may have been the one to learn of a reset
            self.received(data)
        self.loop.call_soon(self.readable)

    def received(self, data: bytes) -> None:
        ended, error = False, None
        if self.tls:
            self.incoming.write(data)
            parts = []
            try:
                while not ended and (self.incoming.pending or self.tls.pending()):
                    parts.append(self.tls.read(READ_SIZE))
                    ended = not parts[-1]
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as failure:
                ended, error = True, None if isinstance(failure, ssl.SSLZeroReturnError) else failure
            data = b"".join(parts)
            if self.outgoing.pending:
                self.send(self.outgoing.read())
        if data and not self.closed:
            self.protocol.data_received(data)
        if ended:
            self.abort(error)

    def write(self, data: bytes) -> None:
        if self.tls and not self.closed:
            self.tls.write(data)
            data = self.outgoing.read()
        self.send(data)

    def send(self, data: bytes) -> None:
        if self.closed or self.write_error:
            return
        if not self.unsent:
            if not (data := data[self.attempt(data) :]):
                return
            self.loop.add_writer(self.sock.fileno(), self.writable)
        self.unsent += data
        if len(self.unsent) > HIGH_WATER:
            self.blocked = True

    def attempt(self, data: bytes | bytearray) -> int:
        """How much of the data is done with: sent, or never to be."""
        try:
            return self.sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            self.write_error = error
            return len(data)

    def writable(self) -> None:
        del self.unsent[: self.attempt(self.unsent)]
        if not self.unsent and not self.closed:
            self.loop.remove_writer(self.sock.fileno())
            self.blocked = False
            self.protocol.resume_writing()
            if self.ending:
                self.write_eof()

    def delivered(self) -> bool:
        return not self.unsent and unacknowledged(self.sock) <= self.ending

    def write_eof(self) -> None:
        self.ending = True
        if not self.unsent:
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_WR)

    def abort(self, error: Exception | None = None) -> None:
        if not self.closed:
            self.closed = True
            Transport.serving -= self.is_serving
            self.pause_reading()
            self.loop.remove_writer(self.sock.fileno())
            self.sock.close()
            protocol, self.protocol = self.protocol, asyncio.Protocol()
            protocol.connection_lost(error)
