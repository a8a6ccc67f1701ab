"""Finds well-known formats of secret in bytes that are about to leave. A heuristic, in linear time."""

import binascii
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote_to_bytes

from fumehood.protocols.http import Headers

STEP = 64 * 1024  # scanned between two turns of the event loop
OVERLAP = 4096  # more than the longest format needs, even with every byte escaped twice
DECODINGS = 2

# Each starts with a literal, which the regex engine skips to, and each repeat has a bound.
FORMATS = {
    "an AWS access key": rb"A(?<![A-Z0-9]A)[KS]IA[A-Z2-7]{16}(?![A-Z0-9])",
    "a Google API key": rb"AIza[\w-]{35}(?![\w-])",
    "a Google access token": rb"ya29\.[\w-]{40}",
    "an Azure storage key": rb"AccountKey=[A-Za-z0-9+/]{86}==",
    "a GitHub token": rb"g(?:h[pousr]_[A-Za-z0-9]{36}|ithub_pat_\w{60})",
    "a GitLab token": rb"glpat-[\w-]{20}",
    "a Slack token": rb"xox[abeprs]-[0-9]{1,16}-[A-Za-z0-9-]{16}",
    "a Stripe key": rb"k_live_(?<=[sr]k_live_)[A-Za-z0-9]{24}",
    "an Anthropic key": rb"sk-ant-[a-z]{3,8}[0-9]{2}-[\w-]{40}",
    "an OpenAI key": rb"sk-(?:(?:proj|svcacct|admin)-[\w-]{48}|[A-Za-z0-9]{20}T3BlbkFJ)",
    "an npm token": rb"npm_[A-Za-z0-9]{36}",
    "a PyPI token": rb"pypi-AgE[\w-]{50}",
    "a Hugging Face token": rb"hf_[A-Za-z]{34}(?![A-Za-z0-9])",
    "a SendGrid key": rb"SG\.[\w-]{22}\.[\w-]{43}",
    "a private key": rb"-----BEGIN[ +](?:[A-Z0-9]{1,12}[ +]){0,2}PRIVATE[ +]KEY(?:[ +]BLOCK)?-----",
}
PATTERNS = {kind: re.compile(pattern) for kind, pattern in FORMATS.items()}
JSON_ESCAPE = re.compile(rb"\\u00([2-7][0-9a-fA-F])")


def scan(data: bytes, harmless: Sequence[bytes] = ()) -> Iterator[str | None]:
    """For each step through the data, the kind of secret in it or None. `harmless` are the stand-ins."""
    for start in range(0, len(data), STEP):
        yield kind_in(data[start : start + STEP + OVERLAP], harmless)


def find(data: bytes, harmless: Sequence[bytes] = ()) -> str | None:
    return next(filter(None, scan(data, harmless)), None)


def find_in_headers(headers: Headers, harmless: Sequence[bytes] = ()) -> str | None:
    lines = [b": ".join(header) for header in headers]
    for _, value in headers:
        if value[:6].lower() == b"basic ":
            try:
                lines.append(binascii.a2b_base64(value[6:] + b"=="))
            except binascii.Error:
                continue
    return find(b"\n".join(lines), harmless)


def kind_in(data: bytes, harmless: Sequence[bytes]) -> str | None:
    for _ in range(DECODINGS + 1):
        for kind, pattern in PATTERNS.items():
            for match in pattern.finditer(data):
                # Only the match is excused, so a step that ends inside a stand-in changes nothing.
                if not any(stand_in.startswith(match[0]) for stand_in in harmless):
                    return kind
        decoded = unquote_to_bytes(JSON_ESCAPE.sub(rb"%\1", data).replace(b"\\/", b"/"))
        if decoded == data:
            break
        data = decoded
    return None
