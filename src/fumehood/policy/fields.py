"""One field of a JSON document, such as the access token in the file where a program keeps its login.

The supervisor runs this file as a script, so that the rest of such a document, with its refresh token,
reaches neither it nor the broker. So it imports only the standard library.
"""

import base64
import json
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

MAX_DOCUMENT = 32 * 1024 * 1024  # some programs keep their history in the same file
MILLISECONDS_FROM = 1e11  # as seconds, this is the year 5138
# The script's exit statuses.
NOT_JSON, NO_VALUE, NO_EXPIRY = 3, 4, 5
PROBLEMS = {
    NOT_JSON: f"does not hold JSON of up to {MAX_DOCUMENT >> 20} MiB",
    NO_VALUE: "has no text at `field`",
    NO_EXPIRY: "has no time at `expires`",
}
# An unclosed string or comment runs to the end, so that no place is scanned twice.
STRING = r'("(?:[^"\\]|\\.|(?!))*+"?)'


def parse_json(raw: bytes) -> object:
    """Takes comments and trailing commas too, as programs do in their settings. Raises ValueError."""
    if len(raw) > MAX_DOCUMENT:
        raise ValueError("too long")
    text = raw.decode(json.detect_encoding(raw))
    try:
        try:
            return json.loads(text)
        except ValueError:
            for extra in (r"//[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*+[\]}])"):
                text = re.sub(f"{STRING}|{extra}", lambda found: found[1] or " ", text, flags=re.DOTALL)
            return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def field_of(document: object, keys: Sequence[str]) -> object:
    """None if it is missing. A step into a JSON Web Token enters its claims, which are not verified."""
    for key in keys:
        if isinstance(document, str):
            document = _claims(document)
        if isinstance(document, list) and key.isdecimal():
            document = document[int(key)] if int(key) < len(document) else None
        else:
            document = document.get(key) if isinstance(document, dict) else None
    return document


def _claims(token: str) -> object:
    try:
        _, claims, _ = token.split(".")
        return parse_json(base64.urlsafe_b64decode(claims + "=="))
    except ValueError:
        return None


def unix_time(value: object) -> float:
    """From seconds, milliseconds or ISO 8601, which is UTC unless it names a zone. Raises ValueError."""
    if isinstance(value, str) and not re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not 0 <= float(value) < 1e15:
        raise ValueError("not a time")
    return float(value) / (1000 if float(value) >= MILLISECONDS_FROM else 1)


def main() -> int:
    """Reads the document from the input. Prints its expiry, or `inf`, on one line, and then the value."""
    field, expires = json.loads(sys.argv[1])
    try:
        document = parse_json(sys.stdin.buffer.read(MAX_DOCUMENT + 1) or b"")
    except ValueError:
        return NOT_JSON
    if not isinstance(value := field_of(document, field), str):
        return NO_VALUE
    try:
        # A login that never expires has no such field, or null.
        stated = field_of(document, expires) if expires else None
        expiry = float("inf") if stated is None else unix_time(stated)
    except (ValueError, OverflowError):
        return NO_EXPIRY
    sys.stdout.buffer.write(f"{expiry}\n{value}".encode(errors="replace"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
