"""Reads what a terminal sends: the key that opens Fumehood's prompt, and the keys that are typed at it.

A terminal also types replies to a command's queries, and one of those ends in `y`. So control sequences are
taken whole, wherever the reads cut them, and nothing in one is ever text.
"""

import codecs
import re
from collections.abc import Iterator

HOTKEY = b"\x1d"  # Ctrl-]
# Also as kitty's protocol and xterm's modifyOtherKeys send it, with or without Caps Lock and Num Lock.
ANY_HOTKEY = re.compile(
    rb"\x1d | \x1b\[(93(:\d*){0,2}|\d+:\d*:93);(5|69|133|197)(:[12])?u | \x1b\[27;5;93~", re.VERBOSE
)
UNFINISHED = re.compile(rb"\x1b(\[[0-9;:]*)?\Z")
MAX_SEQUENCE = 4096  # characters; no reply or key comes near it

SEQUENCE = re.compile(
    r"""\x1b\[M... | \x1b\[\[.                # the oldest mouse reports; function keys of Linux's console
      | \x1b\[(?![M\[])[0-?]*[ -/]*[@-~]
      | \x1b[\]P_^X].*?(\x07|\x1b\\)
      | \x1bO. | \x1b[^\x1b\[\]P_^XO]""",
    re.VERBOSE | re.DOTALL,
)
PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
NAMES = {
    "enter": ("\r", "\n"),
    "erase": ("\x7f", "\b"),
    "kill": ("\x15",),
    "leave": ("\x03", "\x04"),
    "up": ("\x1b[A", "\x1bOA"),
    "down": ("\x1b[B", "\x1bOB"),
    "page up": ("\x1b[5~",),
    "page down": ("\x1b[6~",),
    "home": ("\x1b[H", "\x1bOH", "\x1b[1~"),
    "end": ("\x1b[F", "\x1bOF", "\x1b[4~"),
    "paste": (PASTE_START,),
}
KEYS = {sent: name for name, spellings in NAMES.items() for sent in spellings}


class Keys:
    """Gives a printable character, or one of `NAMES`, for each key. What is pasted gives only "paste"."""

    def __init__(self, encoding: str) -> None:
        self._decode = codecs.getincrementaldecoder(encoding)("replace").decode
        self._is_pasting = False
        self.unfinished = ""  # the start of a sequence; if no more comes, the Escape key

    def feed(self, data: bytes) -> Iterator[str]:
        text, at = self.unfinished + self._decode(data), 0
        while at < len(text):
            if self._is_pasting:
                if (end := text.find(PASTE_END, at)) < 0:
                    at = max(at, len(text) - len(PASTE_END))
                    break
                self._is_pasting, at = False, end + len(PASTE_END)
                continue
            sent = text[at]
            if sent == "\x1b":
                if not (found := SEQUENCE.match(text, at)):
                    break
                sent = found[0]
            at += len(sent)
            self._is_pasting = sent == PASTE_START
            if sent in KEYS or sent.isprintable():
                yield KEYS.get(sent, sent)
        self.unfinished = text[at:]
        if len(self.unfinished) > MAX_SEQUENCE:
            yield "leave"
