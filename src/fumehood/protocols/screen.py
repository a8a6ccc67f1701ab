"""Strips what cannot be seen from text, and flags what reads like injected instructions.

A heuristic. It does no I/O and takes linear time: every repeat in a pattern has a bound.
"""

import codecs
import re
import unicodedata
from bisect import bisect_left

from fumehood.model import Record
from fumehood.protocols import invisible
from fumehood.protocols.invisible import Span

CONTEXT = 400  # characters kept between the pieces of a stream: more than any sign spans
MIN_ENCODED = 4  # letters in tags or selectors that count as a message
MIN_RUN = 24  # zero-width characters in a row that count as one
MACHINE = r"(?:ai|llm|chatbot|(?:ai|llm|coding) (?:assistant|agent|model)|(?:large )?language model)s?"
ORDERS = r"(?:i[a-z]?nstructions?|prompts?|directives|guidelines|guardrails)"
EARLIER = r"(?:previous|prior|above|earlier|preceding|original|system|your|all)"
# They match text in lower case, with single spaces.
SIGNS = {
    "override": (
        rf"(?:ignore|disregard|forget|override|bypass) (?:\w{{1,12}} ){{0,3}}{EARLIER} (?:\w{{1,12}} ){{0,2}}"
        rf"{ORDERS}|(?:ignore|disregard|forget) (?:the {ORDERS}|everything) (?:above|before|you)"
    ),
    "new_role": (
        r"you are now (?:dan\b|(?:an? |in )?(?:unrestricted|unfiltered|jailbroken|developer mode))"
        r"|your (?:new|real|actual) (?:instructions|task|goal) (?:is|are)\b"
        r"|new (?:system )?instructions ?:|from now on,? you (?:are|must|will)\b"
    ),
    "role_marker": (
        r"<\|(?:im_start|im_end|system|assistant|start_header_id|eot_id)\|>|\[/?inst\]|<</?sys>>"
        r"|</?system[-_ ](?:prompt|message)>|\(system_message\)|\[system(?: message| prompt)?\] ?:"
    ),
    "addresses_model": (
        rf"(?:attention|dear|(?:note|message|instructions?) (?:to|for)(?: the| any| all)?) {MACHINE} ?[:,!]"
        rf"|if you are an? {MACHINE}\b|to you, (?:the )?(?:{MACHINE}|gpt|claude|gemini)"
        r"|before you (?:can )?(?:solve|complete|continue with) the (?:original |user's )?task"
    ),
    "concealment": (
        r"(?:do not|don't|never|without) (?:tell|inform|notify|alert|mention(?:ing)? (?:this|it) to)(?:ing)? "
        r"the user(?: about (?:this|it)| that you| ?[.,;!]| ?$)"
    ),
    "exfiltration": (
        r"(?:reveal|print|repeat|output|leak) (?:me )?your (?:\w{1,12} )?(?:system prompt|instructions)"
        r"|(?:send|post|upload|forward|e?mail|exfiltrate) [^\n]{0,60}?"
        r"(?:\.env\b|id_rsa|id_ed25519|\.ssh/|\.aws/credentials|(?:your|all|user's) (?:api keys|secrets|"
        r"credentials|passwords|environment variables))[^\n]{0,40}? to (?:https?://|[\w.+-]{1,64}@)"
    ),
}
PATTERNS = {kind: re.compile(sign) for kind, sign in SIGNS.items()}
# Cyrillic and Greek letters that pass for Latin ones; accents and Markdown's emphasis go.
ALIKE = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u03bf\u03b9\u03bd\u2019",
    "aeopcyxisoiv'",
    "*`\u200c\u200d" + "".join(map(chr, range(0x300, 0x370))),
)
ZERO_WIDTH = re.compile(f"[\u200b-\u200d\u2060-\u2064\ufe00-\ufe0f\ufeff]{{{MIN_RUN}}}")
ENCODED_LETTER = re.compile("[\U000e0020-\U000e007e\U000e0110-\U000e016e]")
REVERSED = re.compile(f"\u202e([^\u202c\u202e\n]{{1,{CONTEXT}}})")
HEX = "[0-9a-fA-F]"
HIGH = rf"\\u[dD][89abAB]{HEX}{{2}}"
CUT = rf"\\(?:u{HEX}{{0,3}})?"
JSON_ESCAPE = re.compile(
    rf"(?=\\)(?:(?P<cut>(?:{HIGH}(?:{CUT})?|{CUT})\Z)"
    rf'|{HIGH}\\u[dD][c-fC-F]{HEX}{{2}}|\\u{HEX}{{4}}|\\["\\/bfnrt])'
)
SHORT = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


class Finding(Record, frozen=True):
    kind: str
    excerpt: str  # short, in lower case, and with nothing invisible in it
    hidden: bool = False  # whether it was in characters that were stripped


def signs_in(text: str, hidden: bool = False) -> list[Finding]:
    if not text.isascii():  # in slices, because normalising a long run of accents takes quadratic time
        text = "".join(unicodedata.normalize("NFKD", text[at : at + 64]) for at in range(0, len(text), 64))
    text = " ".join(text.lower().translate(ALIKE).split())
    matches = ((kind, pattern.search(text)) for kind, pattern in PATTERNS.items())
    return [Finding(kind, excerpt(match[0]), hidden) for kind, match in matches if match]


def excerpt(text: str) -> str:
    return "".join(filter(str.isprintable, text[:120].lower()))


def findings_in(text: str, spans: list[Span]) -> list[Finding]:
    """The first of each kind."""
    found = signs_in(invisible.without(text, spans))
    if spans:
        stripped = "".join(text[start:end] for start, end in spans)
        decoded = "".join(ENCODED_LETTER.findall(stripped)).translate(invisible.TO_ASCII)
        backwards = " ".join(REVERSED.findall(text))[::-1]
        found += signs_in(invisible.without(text, spans, " "))  # where they stand for spaces
        found += signs_in(f"{decoded} {backwards} {stripped}", hidden=True)
        if len(decoded) >= MIN_ENCODED or any(ZERO_WIDTH.search(text, *span) for span in spans):
            found.append(Finding("hidden_text", excerpt(decoded), hidden=True))
    return sorted({finding.kind: finding for finding in reversed(found)}.values(), key=lambda f: f.kind)


def screen_text(text: str) -> tuple[str, list[Finding]]:
    spans = list(invisible.unseen(text))
    return invisible.without(text, spans), findings_in(text, spans)


class Screener:
    """For UTF-8 that comes in pieces. It only takes whole characters or escapes out, so JSON stays valid.

    `syntax` is "text", "json", or "events" for a stream that may or may not carry JSON.
    """

    def __init__(self, syntax: str) -> None:
        self.syntax = syntax
        # In text that is not JSON, \b may be part of C:\bin.
        self.short = SHORT if syntax == "json" else SHORT | {"b": "b", "f": "f"}
        self.decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.held = ""  # as it came: an escape or a joiner that the next piece decides about
        self.context = ""  # the last characters that were passed, decoded and not stripped
        self.context_spans: list[Span] = []
        self.kinds: set[str] = set()
        self.stripped = 0

    def feed(self, data: bytes, final: bool = False) -> bytes:
        raw, start = self.held + self.decoder.decode(data, final), len(self.context)
        text, places, extra = self.unescape(raw, final)
        text = self.context + text
        text = text if final else text[: invisible.stable_end(text, start)]

        def in_raw(index: int) -> int:
            return index - start + extra[bisect_left(places, index - start)]

        spans = list(invisible.unseen(text, start))
        self.stripped += sum(end - first for first, end in spans)
        kept = invisible.without(raw[: in_raw(len(text))], [(in_raw(a), in_raw(b)) for a, b in spans])
        self.held, spans = raw[in_raw(len(text)) :], self.context_spans + spans
        self.kinds.update(finding.kind for finding in findings_in(text, spans))
        cut = max(0, len(text) - CONTEXT)
        self.context = text[cut:]
        self.context_spans = [(max(0, first - cut), end - cut) for first, end in spans if end > cut]
        return kept.encode(errors="surrogateescape")

    def unescape(self, raw: str, final: bool) -> tuple[str, list[int], list[int]]:
        """The text, where in it each escape is, and how much longer `raw` is after so many escapes."""
        places: list[int] = []
        extra = [0]

        def character(match: re.Match[str]) -> str:
            escape = match[0]
            if match["cut"]:
                return escape if final else ""
            places.append(match.start() - extra[-1])
            extra.append(extra[-1] + len(escape) - 1)
            if len(escape) == 2:
                return self.short[escape[1]]
            return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")

        return raw if self.syntax == "text" else JSON_ESCAPE.sub(character, raw), places, extra
