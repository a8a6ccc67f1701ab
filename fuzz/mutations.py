"""Changes that a fuzzer of bytes seldom finds: another type, another word, one part many times over."""

import json
import re
import tomllib
from random import Random
from typing import Any

STRETCHED = 60_000  # bytes: within most limits of size, and enough for quadratic time to take seconds
ODD = (
    *(None, True, 0, -1, 0.5, 2**63, -(2**64), 10**400, 1e308, float("nan"), float("inf")),
    *(
        "",
        " ",
        "*",
        "**",
        ".",
        "..",
        "/",
        "%",
        "{",
        "{x}",
        "\0",
        "\n",
        "\x1b[2J",
        "\ud800",
        "\xdf",
        "\u0130",
        "\xb2",
    ),
    *("9" * 5000, [], {}, [[]], [None], {"": {}}),
)


def reshaped(data: bytes, random: Random) -> bytes | None:
    """The document as JSON, with one value or key changed. None if it is neither JSON nor TOML."""
    try:
        text = data.decode()
        root = [json.loads(text) if text.startswith(("{", '[{"')) else tomllib.loads(text)]
    except (ValueError, RecursionError):
        return None
    places: list[tuple[Any, Any]] = [(root, 0)]
    for holder, key in places:
        if isinstance(inner := holder[key], dict | list):
            places += ((inner, step) for step in (inner if isinstance(inner, dict) else range(len(inner))))
    if len(places) == 1:
        return None
    (holder, key), (other, other_key) = random.choice(places[1:]), random.choice(places)
    old, odd = holder[key], random.choice(ODD)
    value = random.choice([odd, odd, f"{old}{odd}", [old], [old, old], other[other_key]])
    if isinstance(holder, dict) and random.random() < 0.3:
        value, key = holder.pop(key), str(random.choice([odd, other_key, f"{key}{odd}"]))
    holder[key] = value
    try:
        return json.dumps(root[0], default=str).encode()
    except (ValueError, RecursionError):  # it now holds itself
        return None


def reworded(data: bytes, random: Random) -> bytes | None:
    """With a word, or a few, in place of another."""
    if not (words := re.findall(rb"\w+|.", data, re.S)):
        return None
    at, start = random.randrange(len(words)), random.randrange(len(words))
    odd = str(random.choice(ODD)).encode(errors="surrogatepass")
    words[at : at + random.randrange(3)] = random.choice([[odd], words[start : start + random.randrange(6)]])
    return b"".join(words)


def stretched(data: bytes, random: Random) -> bytes:
    start = random.randrange(len(data))
    part = data[start : start + random.choice([1, 1, 2, 3, random.randint(4, 40)])]
    return data[:start] + part * (STRETCHED // len(part)) + data[start:]
