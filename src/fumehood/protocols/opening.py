"""Tells from a client's first bytes whether a server could take them for TLS or HTTP, without I/O.

It errs towards HTTP, as lenient servers do. The strict parser then refuses what is not quite that.
"""

import re
from typing import Literal

from fumehood.protocols.methods import KNOWN_METHODS

Kind = Literal["tls", "http1", "http2", "other"]

MAX_LINE = 16 * 1024
MAX_PADDING = 256  # some servers skip any amount of white space, so it must not outlast our reading
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_SPACE = rb"[\t\x0b\x0c\r \x1c-\x1f\x85\xa0]"  # all that some server splits a request line at
START = re.compile(rb"((?:\n|%s|(?!))*+)([!-~]*+)(%s*+)([^\n]*+)(\n?)" % (_SPACE, _SPACE))
METHODS = {method.encode() for method in KNOWN_METHODS}  # some servers take these without a version
TARGET = re.compile(rb"(?i)/|https?://")
VERSION = re.compile(rb"(?i)%sHTTP/[0-9]" % _SPACE)


def classify(data: bytes) -> Kind | None:
    """None while more bytes could change the answer. No server can act on a request before then."""
    if data[:1] in (b"\x14", b"\x15", b"\x16", b"\x17"):  # the types of TLS record
        if data[1:2] == b"\x03" or (data[0] == 0x16 and data[5:6] == b"\x01"):
            return "tls"
        return None if len(data) < (6 if data[0] == 0x16 else 2) else "other"
    if PREFACE.startswith(data[: len(PREFACE)]):
        return "http2" if len(data) >= len(PREFACE) else None
    line = START.match(data, 0, MAX_LINE)
    assert line
    before, method, gap, rest, ended = line.groups()
    if len(before) + len(gap) > MAX_PADDING:
        return "http1"
    if rest and not gap:
        return "other"  # the first word is not text
    endless = not ended and len(data) >= MAX_LINE
    if VERSION.search(gap + rest) or (TARGET.match(rest) and (endless or method.upper() in METHODS)):
        return "http1"
    return "other" if ended or endless else None
