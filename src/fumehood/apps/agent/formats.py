"""An agent's settings as JSON or TOML. Writing keeps every value, but no comment."""

import io
import json
import re
import tomllib
from typing import Any

from fumehood.policy.document import MAX_BYTES, has_long_key
from fumehood.policy.fields import MAX_DOCUMENT

ASSIGNMENT = re.compile(r"""(?:export\s+)?([\w.-]+)(?:\s*=|:\s)\s*(?:(["'`])(.*?)\2|([^#]*))""")


class BoundedBuffer(io.BytesIO):
    """Indentation, or a table's name before each table in it, can make a small file's data fill gigabytes."""

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_DOCUMENT:
            raise ValueError("too long")
        return super().write(data)


def parse_toml(raw: bytes) -> dict[str, Any]:
    """Raises ValueError or RecursionError, as the writers do."""
    text = raw.decode("utf-8-sig")
    if len(raw) > MAX_BYTES or has_long_key(text):
        raise ValueError("too long")
    return tomllib.loads(text)


def parse_dotenv(raw: bytes) -> dict[str, str]:
    """As Node's dotenv reads values of one line: the last one wins, and nothing is expanded."""
    if len(raw) > MAX_DOCUMENT:
        raise ValueError("too long")
    lines = raw.decode("utf-8-sig", "replace").splitlines()
    found = filter(None, (ASSIGNMENT.match(line.strip()) for line in lines))
    return {one[1]: (one[3] or one[4] or "").strip() for one in found}


def as_toml(data: dict[str, Any]) -> bytes:
    import tomli_w

    tomli_w.dump(data, buffer := BoundedBuffer())
    return buffer.getvalue()


def as_json(data: dict[str, Any]) -> bytes:
    buffer = BoundedBuffer()
    for piece in json.JSONEncoder(indent=2).iterencode(data):
        buffer.write(piece.encode())
    return buffer.getvalue() + b"\n"
