"""Plain data as bytes, and back. Decoding builds eight built-in types and runs nothing.

A value is a tag and a 32-bit number. The number counts the items or the bytes that follow.
"""

import struct
from typing import Any

MAX_BYTES = 64 << 20
MAX_VALUES = 1_000_000  # an empty dict is 5 bytes here and 64 in memory, so bytes alone bound too little
MAX_DEPTH = 100  # well inside the interpreter's recursion limit
MAX_INT_BYTES = 1024  # short enough that the caller can still print it

_HEAD = struct.Struct("<cI")
_FLOAT = struct.Struct("<d")
_CONSTANTS = (None, False, True)


class NotPlainError(ValueError):
    """The value, or the bytes, are not plain data within the limits."""


def _check(size: int, values: int, depth: int) -> None:
    if size > MAX_BYTES:
        raise NotPlainError(f"it is larger than {MAX_BYTES >> 20}MiB")
    if values > MAX_VALUES:
        raise NotPlainError(f"it holds more than {MAX_VALUES:,} values")
    if depth > MAX_DEPTH:
        raise NotPlainError(f"it is nested more than {MAX_DEPTH} deep")


def _scalar(value: Any) -> tuple[bytes, bytes]:
    kind = type(value)  # exactly: a subclass would come back as something else
    if kind is str:
        return b"s", value.encode("utf-8", "surrogatepass")
    if kind is bytes:
        return b"b", value
    if kind is float:
        return b"f", _FLOAT.pack(value)
    if kind is not int:
        raise NotPlainError(f"it holds a value of type {kind.__name__}")
    if (size := value.bit_length() // 8 + 1) > MAX_INT_BYTES:
        raise NotPlainError(f"it holds an int of more than {MAX_INT_BYTES} bytes")
    return b"i", value.to_bytes(size, "little", signed=True)


def encode(whole: object) -> bytearray:
    out, values = bytearray(), 0

    def write(value: Any, depth: int) -> None:
        nonlocal values
        values += 1
        _check(len(out) + _HEAD.size, values, depth)
        if value is None or type(value) is bool:
            out.extend(_HEAD.pack(b"c", _CONSTANTS.index(value)))
        elif type(value) is list:
            out.extend(_HEAD.pack(b"l", len(value)))
            for item in value:
                write(item, depth + 1)
        elif type(value) is dict:
            out.extend(_HEAD.pack(b"d", len(value)))
            for key, item in value.items():
                if type(key) is not str:
                    raise NotPlainError(f"it holds a dict with a key of type {type(key).__name__}")
                write(key, depth + 1)
                write(item, depth + 1)
        else:
            tag, body = _scalar(value)
            _check(len(out) + _HEAD.size + len(body), values, depth)
            out.extend(_HEAD.pack(tag, len(body)))
            out.extend(body)

    write(whole, 0)
    return out


def decode(data: bytes | bytearray) -> Any:
    view, at, values = memoryview(data), 0, 0

    def read(depth: int) -> Any:
        nonlocal at, values
        values += 1
        _check(len(view), values, depth)
        tag, number = _HEAD.unpack_from(view, at)
        at += _HEAD.size
        if tag == b"c":
            return _CONSTANTS[number]
        if tag == b"l":
            return [read(depth + 1) for _ in range(number)]
        if tag == b"d":
            return {read_key(depth + 1): read(depth + 1) for _ in range(number)}
        body = view[at : at + number]
        at += number
        if tag == b"s":
            return str(body, "utf-8", "surrogatepass")
        if tag == b"b":
            return bytes(body)
        if tag == b"f":
            return _FLOAT.unpack(body)[0]
        if tag == b"i" and number <= MAX_INT_BYTES:
            return int.from_bytes(body, "little", signed=True)
        raise NotPlainError("it is malformed")

    def read_key(depth: int) -> str:
        # Only a str has a salted hash. Numbers can be chosen to collide, and stall the caller.
        if type(key := read(depth)) is not str:
            raise NotPlainError("it is malformed")
        return key

    try:
        whole = read(0)
    except (struct.error, IndexError, UnicodeDecodeError):
        raise NotPlainError("it is malformed") from None
    if at != len(view):
        raise NotPlainError("it is malformed")
    return whole
