"""Finds the characters that a model reads and a person does not see. Linear time, no I/O."""

import re
import unicodedata
from collections.abc import Iterator

Span = tuple[int, int]

INVISIBLE = (
    "\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9a\x9c-\x9f"  # controls but tab, line ends, ESC and CSI
    "\u061c\u200e\u200f\u202a-\u202e"  # direction
    "\xad\u034f\u115f\u1160\u17b4\u17b5\u180e\u200b-\u200d\u2060-\u206f\u3164\ufeff\uffa0\ufff0-\ufffb"
    "\ufe00-\ufe0f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"  # selectors, tags
)
MAX_ESCAPE = 512  # of a longer terminal escape only the start goes, so the rest can be seen
# No escape takes a quotation mark or a line end with it, so JSON and event streams keep their shape.
TERMINAL = (
    r"(?:\x1b\[|\x9b)[0-?]{0,64}+[ !#-/]{0,4}+[@-~]"
    rf'|\x1b[\]PX^_][^\x07\x1b\x9c"\r\n]{{0,{MAX_ESCAPE}}}+(?:\x07|\x9c|\x1b\\)'
    r"|\x1b[ #-/]{0,2}+[0-~]|[\x1b\x9b]"
)
UNSEEN = re.compile(f"(?=[\x1b\x9b{INVISIBLE}])(?:{TERMINAL}|[{INVISIBLE}]+)")
# What the next piece of a stream could complete.
UNFINISHED = re.compile(
    r'(?:(?:\x1b\[|\x9b)[ !#-?]*+|\x1b[\]PX^_][^\x07\x1b\x9c"\r\n]*+\x1b?|\x1b[ #-/]*+'
    rf"|[{INVISIBLE}]{{1,64}}+)\Z"
)
ZWNJ, ZWJ, TEXT_STYLE, EMOJI_STYLE, KEYCAP, BLACK_FLAG = "\u200c\u200d\ufe0e\ufe0f\u20e3\U0001f3f4"
# Arabic, Syriac, N'Ko, the scripts of India and Sri Lanka, Tibetan, Myanmar, Khmer and Mongolian
JOINING = re.compile("[\u0620-\u0dff\u0f00-\u109f\u1780-\u18af\ufb50-\ufdff\ufe70-\ufefc]")
EMOJI = re.compile(
    "[\xa9\xae\u203c\u2049\u2122\u2139\u2190-\u2bff\u3030\u303d\u3297\u3299\U0001f000-\U0001faff]"
)
SELECTOR = re.compile("[\ufe00-\ufe02\U000e0100-\U000e011f]")
FLAGS = {"".join(chr(0xE0000 + ord(c)) for c in region + "\x7f") for region in ("gbeng", "gbsct", "gbwls")}
TAGS = {0xE0000 + code: code for code in range(32, 127)}
# Variation selectors can encode bytes: the first 16 values, then the other 240.
TO_ASCII = TAGS | {0xE0100 + code - 16: code for code in range(32, 127)}


def unseen(text: str, start: int = 0) -> Iterator[Span]:
    """What to take out, in order. The text before `start` is only context."""
    for match in UNSEEN.finditer(text, start):
        first, end = match.span()
        if not (first and is_legitimate(text[first - 1], match[0], text[end : end + 1])):
            yield first, end


def stable_end(text: str, start: int) -> int:
    """The index up to which later text cannot change what is stripped. About MAX_ESCAPE at most follows."""
    tail = max(start, len(text) - MAX_ESCAPE - 4)
    if not (unfinished := UNFINISHED.search(text, tail)):
        return len(text)
    for first, end in unseen(text, tail):
        if first < unfinished.start() < end and text[first] == "\x1b":  # its last character is a control
            return first
    return unfinished.start()


def is_legitimate(before: str, run: str, after: str) -> bool:
    """Whether these are part of an emoji or of a word's spelling."""
    if run in (ZWNJ, ZWJ) and JOINING.match(before):
        return True
    if run in (ZWJ, EMOJI_STYLE + ZWJ):
        return bool(EMOJI.match(before) and EMOJI.match(after))
    if run in (TEXT_STYLE, EMOJI_STYLE):
        return bool(EMOJI.match(before)) or after == KEYCAP
    if SELECTOR.fullmatch(run):
        return unicodedata.name(before, "").startswith("CJK")
    return before == BLACK_FLAG and run in FLAGS


def without(text: str, spans: list[Span], filler: str = "") -> str:
    ends, starts = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return filler.join(text[end:start] for end, start in zip(ends, starts, strict=True))
