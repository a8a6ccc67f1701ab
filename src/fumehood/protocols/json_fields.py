"""Empties the string values of named fields in JSON as it streams, keeping its length."""

import re
from collections.abc import Sequence

CONTEXT = 256  # room for a name, and the white space around its colon
VALUE = re.compile(rb'(?:[^"\\]+|\\.|(?!))*+', re.DOTALL)


class Blanker:
    """`"name":"abc"` becomes `"name":""   `. Only a backslash whose escape is unfinished is held back."""

    def __init__(self, names: Sequence[str]) -> None:
        choices = b"|".join(re.escape(name.encode()) for name in names)
        self.opening = re.compile(rb'"(?:%b)"\s*:\s*"' % choices)
        self.context = self.held = b""
        self.inside = self.closed = False  # a value; whether its new closing quote has gone out

    def feed(self, data: bytes) -> bytes:
        out, data, self.held = bytearray(), self.context + self.held + data, b""
        at, since = len(self.context), 0
        while at < len(data):
            if not self.inside:
                found = self.opening.search(data, since)
                end = found.end() if found else len(data)
                self.inside, self.closed = bool(found), False
                out += data[at:end]
            else:
                value = VALUE.match(data, at)
                assert value
                end = value.end()
                if data[end : end + 1] == b'"':
                    self.inside, end = False, end + 1
                else:
                    self.held, data = data[end:], data[:end]
                if end > at:
                    out += (b"" if self.closed else b'"').ljust(end - at)
                    self.closed = True
                since = end
            at = end
        self.context = b"" if self.inside else data[max(since, len(data) - CONTEXT) :]
        return bytes(out)
