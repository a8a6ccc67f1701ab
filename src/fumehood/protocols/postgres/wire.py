"""PostgreSQL's wire protocol, version 3.0: reading what a client sends, and writing messages. No I/O."""

import struct
from collections.abc import Callable, Sequence

from fumehood.protocols.postgres import steps

MAX_STARTUP = 10_000  # the server's own limit
MAX_NAME = 63  # the server cuts a longer one, so that two names could mean one statement
VERSION, CANCEL, SSL, GSS = 3 << 16, 80877102, 80877103, 80877104
HEAD = struct.Struct("!cI")
NULL = 0xFFFFFFFF
BARE = {b"H": steps.Flush, b"S": steps.Sync, b"X": steps.Terminate}


class Violation(Exception):
    """The connection cannot go on. The text holds nothing that the client sent."""

    def __init__(self, reason: str, sqlstate: str = "08P01") -> None:
        self.reason, self.sqlstate = reason, sqlstate


class Fields:
    def __init__(self, body: bytes) -> None:
        self.body, self.at = body, 0

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.body):
            raise Violation("a message is shorter than its fields")
        return self.body[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def numbers(self, size: int) -> list[int]:
        return [self.number(size) for _ in range(self.number(2))]

    def string(self) -> bytes:
        start, self.at = self.at, self.body.find(0, self.at) + 1
        if not self.at:
            raise Violation("a string in a message has no end")
        return self.body[start : self.at - 1]

    def name(self) -> bytes:
        if len(name := self.string()) > MAX_NAME:
            raise Violation(f"the name of a statement or portal is longer than {MAX_NAME} bytes")
        return name

    def values(self) -> list[bytes | None]:
        return [None if (n := self.number(4)) == NULL else self.take(n) for _ in range(self.number(2))]

    def end(self) -> None:
        if self.at != len(self.body):
            raise Violation("a message is longer than its fields")


def take_opening(buffer: bytearray) -> tuple[int, bytes] | None:
    """The code and body of a packet that comes before the session, once it is whole."""
    if len(buffer) < 4:
        return None
    size = int.from_bytes(buffer[:4])
    if not 8 <= size <= MAX_STARTUP:
        raise Violation("this is not PostgreSQL's start-up packet")
    if len(buffer) < size:
        return None
    packet = bytes(buffer[:size])
    del buffer[:size]
    return int.from_bytes(packet[4:8]), packet[8:]


def startup_parameters(body: bytes) -> dict[str, str]:
    fields, found = Fields(body), {}
    while name := fields.string():
        found[name.decode(errors="replace")] = fields.string().decode(errors="replace")
    fields.end()
    return found


def take_step(buffer: bytearray, read_sql: Callable[[bytes], steps.Sql]) -> steps.Step | None:
    """The next message, once it is whole."""
    if len(buffer) < HEAD.size:
        return None
    kind, size = HEAD.unpack_from(buffer)
    if not 4 <= size <= steps.MAX_MESSAGE:
        raise Violation(f"a message's length is not between 4 bytes and {steps.MAX_MESSAGE >> 20} MiB")
    if len(buffer) <= size:
        return None
    body = bytes(buffer[HEAD.size : size + 1])
    del buffer[: size + 1]
    if kind == b"d":
        return steps.CopyData(body)
    if kind == b"F":
        return steps.FastPath()
    fields = Fields(body)
    step = read_step(kind, fields, read_sql)
    fields.end()
    return step


def read_step(kind: bytes, fields: Fields, read_sql: Callable[[bytes], steps.Sql]) -> steps.Step:
    if kind == b"Q":
        return steps.Query(read_sql(fields.string()))
    if kind == b"P":
        return steps.Parse(fields.name(), read_sql(fields.string()), fields.numbers(4))
    if kind == b"B":
        return steps.Bind(fields.name(), fields.name(), fields.numbers(2), fields.values(), fields.numbers(2))
    if kind == b"E":
        portal, most = fields.name(), fields.number(4)
        return steps.Execute(portal, most if most < 1 << 31 else 0)  # a negative number means all
    if kind in (b"D", b"C") and (target := fields.take(1)) in (b"P", b"S"):
        return (steps.Describe if kind == b"D" else steps.Close)(target == b"P", fields.name())
    if kind in (b"c", b"f"):
        return steps.CopyEnd(fields.string() if kind == b"f" else None)
    if kind in BARE:
        return BARE[kind]()
    raise Violation("a message is of no known type")


def message(kind: bytes, body: bytes = b"") -> bytes:
    return HEAD.pack(kind, len(body) + 4) + body


def string(text: bytes) -> bytes:
    if 0 in text:
        raise Violation("a string holds a zero byte")
    return text + b"\0"


def name(text: bytes) -> bytes:
    if len(text) > MAX_NAME:
        raise Violation("a name is too long")
    return string(text)


def numbers(code: str, values: Sequence[int]) -> bytes:
    return struct.pack(f"!H{len(values)}{code}", len(values), *values)


def query(text: bytes) -> bytes:
    return message(b"Q", string(text))


def parse(statement: bytes, text: bytes, types: Sequence[int] = ()) -> bytes:
    return message(b"P", name(statement) + string(text) + numbers("I", types))


def bind(step: steps.Bind) -> bytes:
    values = [NULL.to_bytes(4) if one is None else len(one).to_bytes(4) + one for one in step.values]
    start = name(step.portal) + name(step.statement) + numbers("H", step.formats) + len(values).to_bytes(2)
    return message(b"B", start + b"".join(values) + numbers("H", step.result_formats))


def about(kind: bytes, portal: bool, target: bytes) -> bytes:
    """Describe or Close."""
    return message(kind, (b"P" if portal else b"S") + name(target))


def execute(portal: bytes, most: int = 0) -> bytes:
    return message(b"E", name(portal) + most.to_bytes(4))


def error(sqlstate: str, text: str, position: int = 0, severity: str = "ERROR") -> bytes:
    fields = ["S" + severity, "V" + severity, "C" + sqlstate, "M" + text]
    fields += [f"P{position}"] if position else []
    body = "".join(field.replace("\0", " ") + "\0" for field in fields)
    return message(b"E", body.encode(errors="replace") + b"\0")


SYNC, FLUSH = message(b"S"), message(b"H")
