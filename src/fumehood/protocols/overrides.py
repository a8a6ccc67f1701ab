"""Finds a `_method` field, with which Rails, Laravel and others take a POST for another method. No I/O.

The search ignores the padding that some parser ignores, so it may find a field that none would.
"""

import re

from fumehood.protocols import http

SMALL = 64 * 1024
TAIL = 128  # kept between pieces: more than the longest spelling of the field's name


def _name_pattern(escape: bytes) -> bytes:
    """The field's name, with each letter in either case, plain or escaped."""
    return b"".join(
        b"(?:[%b]|%b(?:%02x|%02x))" % (pair, escape, pair[0], pair[1])
        for pair in (b"_.", b"mM", b"eE", b"tT", b"hH", b"oO", b"dD")
    )


class Format:
    def __init__(self, padding: bytes, field: bytes, plain: bytes, escaped_padding: bytes = b"") -> None:
        self.padding, self.escaped_padding = padding, escaped_padding
        self.field, self.plain = re.compile(field, re.I), re.compile(plain, re.I)

    def squeezed(self, data: bytes) -> bytes:
        data = data.translate(None, self.padding)
        return re.sub(self.escaped_padding, b"", data) if self.escaped_padding else data


FORMATS = {
    b"urlencoded": Format(
        b" \t\r\n+[]",
        rb"[&;]%b(?:[=\0]|%%00)" % _name_pattern(b"%"),
        rb"&_method=([a-z]{1,16})(?:&|\Z)",
        escaped_padding=rb"%(?:20|5[bBdD])",
    ),
    b"multipart": Format(
        b" \t\r\n\\\"'[]",
        rb"(?:[;:]name[*0-9]{0,4}=(?:utf-8|us-ascii|iso-8859-1)?|content-id:)%b" % _name_pattern(b"%"),
        rb'\ncontent-disposition: form-data; name="_method"\r\n\r\n([a-z]{1,16})\r\n--',
    ),
    b"json": Format(b" \t\r\n", rb'"%b":' % _name_pattern(rb"\\u00"), rb'"_method": ?"([a-z]{1,16})"'),
}


class Search:
    """Through one POST's body, piece by piece."""

    def __init__(self, headers: http.Headers) -> None:
        stated = dict.fromkeys((b"content-type", b"content-encoding"), b"")
        for name, value in headers:
            if (name := http.fold(name)) in stated:
                stated[name] += value.lower()
        kind = stated[b"content-type"] or b"urlencoded"  # as Rack takes it
        self.tails = {one: b"&" for word, one in FORMATS.items() if word in kind}
        self.is_form = any(one is not FORMATS[b"json"] for one in self.tails)
        self.hidden = self.is_form and stated[b"content-encoding"] not in (b"", b"identity")

    def feed(self, data: bytes) -> int:
        """How many such fields there may be, up to the end of this piece."""
        found = 2 * self.hidden
        for one, tail in self.tails.items():
            text = one.squeezed(tail + data)
            found += len(one.field.findall(text))
            self.tails[one] = text[-TAIL:]
        return found

    def is_worth_holding(self, body: bytes | None, length: int | None) -> bool:
        """Whether the body has the field, or is a small form that has not come yet."""
        if body is not None:
            return self.method_in(body) != "POST"
        return self.is_form and length is not None and length <= SMALL

    def method_in(self, body: bytes) -> str | None:
        """For a whole body: the method that it asks for, POST if none, or None if that is in doubt."""
        self.tails = dict.fromkeys(self.tails, b"&")
        if not (found := body and self.feed(body)):
            return "POST"
        values = [value for one in self.tails for value in one.plain.findall(b"&" + body)]
        return values[0].decode().upper() if found == len(values) == 1 else None
