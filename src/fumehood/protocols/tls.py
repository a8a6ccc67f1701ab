"""Reads the server name from a TLS ClientHello, without I/O."""

MAX_HELLO = 64 * 1024  # on the wire; one with post-quantum key shares is under 4 KiB
HANDSHAKE, CLIENT_HELLO, SERVER_NAME, HOST_NAME = 22, 1, 0, 0


class BadHello(ValueError):
    """The reason quotes nothing of the hello."""


class HelloParser:
    """Of one connection, whose first bytes may be split into segments and records in any way."""

    def __init__(self) -> None:
        self.wire = bytearray()  # all that was fed
        self.read = 0
        self.message = bytearray()
        self.server_name: bytes | None = None

    def feed(self, data: bytes) -> bool:
        """Whether the hello is complete, and `server_name` final."""
        wire, message = self.wire, self.message
        wire += data
        while len(wire) >= self.read + 5:
            start = self.read + 5
            end = start + int.from_bytes(wire[start - 2 : start])
            if wire[self.read] != HANDSHAKE or end == start:
                raise BadHello("something else comes before the end of the ClientHello")
            if end > MAX_HELLO:
                raise BadHello(f"the ClientHello exceeds {MAX_HELLO} bytes")
            if end > len(wire):
                break
            message += wire[start:end]
            self.read = end
            if message[0] != CLIENT_HELLO:
                raise BadHello("the handshake does not start with a ClientHello")
            if len(message) >= 4 + int.from_bytes(message[1:4]):
                self.server_name = server_name(Fields(bytes(message[1:])).last(3))
                return True
        return False


class Fields:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.data):
            raise BadHello("a field of the ClientHello is cut short")
        return self.data[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def vector(self, prefix: int) -> "Fields":
        return Fields(self.take(self.number(prefix)))

    def last(self, prefix: int) -> "Fields":
        """A server might read what follows, such as a second name, so nothing may."""
        vector = self.vector(prefix)
        if self:
            raise BadHello("the ClientHello has bytes left over")
        return vector


def server_name(hello: Fields) -> bytes | None:
    hello.take(2 + 32)  # version and random
    for prefix in (1, 2, 1):  # session, ciphers and compression
        hello.vector(prefix)
    extensions = hello.last(2) if hello else hello
    name = None
    while extensions:
        kind, extension = extensions.number(2), extensions.vector(2)
        if kind == SERVER_NAME:
            names = extension.last(2)
            if name is not None or names.number(1) != HOST_NAME:
                raise BadHello("the ClientHello's server name is repeated, or of an unknown type")
            name = names.last(2).data
    return name
