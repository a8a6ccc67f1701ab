"""Splits a terminal's output into text and control sequences (ECMA-48), wherever the writes were cut.

What is malformed, too long, or begun by an 8-bit control never comes out. Nor does any control character
but those in `_PLAIN`. So what does come out leaves a terminal between sequences, and cannot join up into a
new one.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

MAX_PARAMETERS = 256  # characters; a few colours with three components each take a quarter of that
MAX_STRING = 4096  # characters; room for a link's address

ESC, BEL, ST = "\x1b", "\x07", "\x1b\\"
# With NUL, bell, backspace, tab, the line ends, and the two shifts. Not ENQ, which makes a terminal type, nor
# CAN, with which a ZMODEM transfer begins. Undecodable bytes are surrogates, and may be 8-bit controls.
_PLAIN = r"[^\x01-\x06\x10-\x1f\x80-\x9f\udc80-\udc9f]+"
_TEXT = re.compile(rf"(?:{_PLAIN}|\x1b\[[0-9;:]{{0,{MAX_PARAMETERS}}}m)+")
_BODY = {
    "escape": re.compile(r"[ -/]*"),
    "control": re.compile(r"[ -?]*"),
    "string": re.compile(r"[^\x07\n\x18\x1a\x1b\x9c\udc9c]*"),
}
_STRINGS = "]PX^_k"  # OSC, DCS, SOS, PM, APC, and the title of screen and tmux


class Token(NamedTuple):
    """Text may hold complete colour sequences (SGR), which are too frequent to give out one by one."""

    kind: Literal["text", "escape", "control", "command"]  # ESC ...; ESC [ ...; ESC ] ...
    body: str
    end: str = ""


class Parser:
    def __init__(self, encoding: str = "utf-8") -> None:
        self._decode = codecs.getincrementaldecoder(encoding)("surrogateescape").decode
        self._replacement = "\ufffd" if codecs.lookup(encoding).name == "utf-8" else "?"
        self._state = "text"
        self._body = ""
        self._introducer = ""  # of a string
        self._is_8_bit = False

    def feed(self, data: bytes, final: bool = False) -> Iterator[Token]:
        text, at = self._decode(data, final), 0
        while at < len(text):
            if self._state == "text":
                if match := _TEXT.match(text, at):
                    yield Token("text", match[0])
                    at = match.end()
                    continue
            elif self._state != "ending":
                match = _BODY[self._state].match(text, at)
                assert match
                self._body = (self._body + match[0])[: MAX_STRING + 1]
                if (at := match.end()) == len(text):
                    return
            token, is_used = self._step(text[at])
            at += is_used
            if token:
                yield token

    def _step(self, char: str) -> tuple[Token | None, bool]:
        """Takes a character that is no part of a body. It is not used up if it only cuts a sequence short."""
        state, body = self._state, self._body
        if state == "text":
            return self._begin(char), True
        if state == "string":
            return self._in_string(char)
        if state == "ending":
            if char == "\\":
                return self._end_string(ST), True
            self._enter("escape")
            return None, False
        if state == "escape" and not body and (char == "[" or char in _STRINGS):
            self._enter("control" if char == "[" else "string", char)
            return None, True
        self._state = "text"
        if not "0" <= char <= "~":
            return None, False
        if self._is_8_bit or len(body) > MAX_PARAMETERS:
            return None, True
        return Token("escape" if state == "escape" else "control", body, char), True

    def _enter(self, state: str, introducer: str = "", is_8_bit: bool = False) -> None:
        self._state, self._body, self._introducer, self._is_8_bit = state, "", introducer, is_8_bit

    def _begin(self, char: str) -> Token | None:
        code = ord(char) & 0xFF
        if char == ESC:
            self._enter("escape")
        elif code >= 0x80 and (short := chr(code - 0x40)) in "[" + _STRINGS:
            self._enter("control" if short == "[" else "string", short, is_8_bit=True)
        elif char >= "\udc80":
            return Token("text", self._replacement)
        return None

    def _in_string(self, char: str) -> tuple[Token | None, bool]:
        if char == ESC:
            self._state = "ending"
        elif char == BEL and self._introducer == "]":
            return self._end_string(BEL), True
        elif char == "\n" and self._is_8_bit:  # likely a stray byte, which must not hide all that follows
            self._state = "text"
            return None, False
        elif char in (BEL, "\n"):
            self._body += char
        else:
            self._state = "text"
        return None, True

    def _end_string(self, end: str) -> Token | None:
        self._state = "text"
        if self._introducer != "]" or self._is_8_bit or len(self._body) > MAX_STRING:
            return None
        return Token("command", self._body, end)
