"""Sizes, durations and counts, as people write them."""

import re
from collections.abc import Callable

from fumehood.errors import PolicyError
from fumehood.model import format_duration, format_size

MAX_TEXT = 64  # keeps both the patterns and the error messages short
MAX_SIZE = 2**50
MAX_DURATION = 3650 * 86400.0

_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    )
    for name in names.split()
}
_SIZE_HINT = 'write a size such as "512MiB" or "2GiB"; a bare number counts bytes'
_DURATION_HINT = 'write a duration such as "90s", "10m", "1h30m" or "7d"; a bare number counts seconds'


def parse_size(value: object, *, least: int = 1) -> int:
    """Bytes. G and GiB are powers of 1024; GB is a power of 1000."""
    size = _amount(value, _bytes, "a size", _SIZE_HINT)
    if not least <= size <= MAX_SIZE:
        raise PolicyError(f"a size here must be from {format_size(least)} to 1PiB", _SIZE_HINT)
    return int(size)


def parse_duration(value: object, *, least: float = 0.001) -> float:
    """Seconds."""
    seconds = _amount(value, _seconds, "a duration", _DURATION_HINT)
    if not least <= seconds <= MAX_DURATION:
        raise PolicyError(f"a duration must be from {format_duration(least)} to 3650d", _DURATION_HINT)
    return round(float(seconds), 6)


def parse_number(value: object, *, least: float, most: float) -> float:
    hint = f"write a number from {least} to {most}"
    number = _amount(value, _bare, "a number", hint)
    if not least <= number <= most:
        raise PolicyError("the number is out of range", hint)
    return float(number)


def parse_count(value: object, *, most: int) -> int:
    number = parse_number(value, least=1, most=most)
    if not number.is_integer():
        raise PolicyError(f"{number} is not a whole number", f"write a whole number from 1 to {most}")
    return int(number)


def _amount(value: object, parse: Callable[[str], float | None], what: str, hint: str) -> float:
    """The result may be NaN, which fails the callers' range checks because they ask for what is inside."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise PolicyError(f"expected {what}", hint)
    amount = parse(value.strip())
    if amount is None:
        if re.search("[0-9],[0-9]", value):
            hint = "write decimals with a point, and no separator between thousands"
        raise PolicyError(f"{value!r} is not {what}", hint)
    return amount


def _bare(text: str) -> float | None:
    return float(text) if re.fullmatch(_NUMBER, text) else None


def _terms(text: str) -> list[tuple[str, str]]:
    """Each number with its unit, or nothing if the text holds anything else."""
    terms = re.findall(rf"({_NUMBER})\s*([a-zA-Z]*)", text)
    return terms if "".join(map("".join, terms)) == "".join(text.split()) else []


def _bytes(text: str) -> float | None:
    match _terms(text):
        case [(number, unit)] if unit.lower() in _BYTES:
            # In whole numbers: as floats, 4.1 * 10**9 comes out one byte short.
            whole, _, fraction = number.partition(".")
            scale: int = 10 ** len(fraction)
            return int(whole + fraction) * _BYTES[unit.lower()] // scale
    return None


def _seconds(text: str) -> float | None:
    terms = _terms(text)
    if len(terms) == 1 and not terms[0][1]:
        return float(terms[0][0])
    # A capital M is months to some tools and minutes to others.
    if not terms or any(unit == "M" or unit.lower() not in _SECONDS for _, unit in terms):
        return None
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in terms)
