"""Reads and writes an agent's TOML settings. Writing keeps every value, but no comment."""

import datetime
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from fumehood.policy.document import MAX_BYTES, has_long_key


def parse_toml(raw: bytes) -> dict[str, Any]:
    """Raises ValueError or RecursionError."""
    text = raw.decode("utf-8-sig")
    if len(raw) > MAX_BYTES or has_long_key(text):
        raise ValueError("too long")
    return tomllib.loads(text)


def as_toml(data: Mapping[str, Any]) -> str:
    return "".join(f"{line}\n" for line in _table(data, "")).lstrip("\n")


def _table(data: Mapping[str, Any], name: str) -> Iterator[str]:
    lines = [f"{_key(key)} = {_value(value)}" for key, value in data.items() if not isinstance(value, dict)]
    if name and (lines or not data):
        yield f"\n[{name}]"
    yield from lines
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _table(value, f"{name}.{_key(key)}" if name else _key(key))


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: object) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'[\x00-\x1f\x7f"\\]', lambda found: f"\\u{ord(found[0]):04x}", value) + '"'
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value).lower()
