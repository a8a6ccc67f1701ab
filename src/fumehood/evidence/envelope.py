"""The DSSE envelope around an in-toto statement, with one Ed25519 signature."""

import base64
import json
from hashlib import sha256
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.evidence import keys

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_ENVELOPE = 32 * 1024 * 1024  # the longest line of a log, in base64, with room to spare
MAX_PUNCTUATION = 16  # brackets and commas; an envelope has six, so this bounds its nesting and its fields


def sign(body: bytes, state: str) -> dict[str, Any]:
    if len(body) > MAX_ENVELOPE * 2 // 3:
        raise FumehoodError("the statement is too large to be verified later", "export the audit log instead")
    key = keys.signing_key(state)
    signature = base64.b64encode(key.sign(_signed_bytes(body))).decode()
    return {
        "payloadType": PAYLOAD_TYPE,
        "payload": base64.b64encode(body).decode(),
        "signatures": [{"keyid": _key_id(key.public_key().public_bytes_raw()), "sig": signature}],
    }


def payload(document: bytes, public_key: bytes) -> bytes:
    """The bytes that the key signed, or a ValueError with the reason.

    DSSE lets an envelope carry further fields. They are unsigned, and a reader could take them for
    verified, so here they fail.
    """
    match _parse(document):
        case {
            "payloadType": str(kind),
            "payload": str(encoded),
            "signatures": [{"keyid": str(key_id), "sig": str(signature), **beside}],
            **others,
        } if not (beside or others):
            body = _decode(encoded)
        case _:
            raise ValueError("the envelope's fields were changed")
    if kind != PAYLOAD_TYPE:
        raise ValueError(f"the payload's type is not {PAYLOAD_TYPE}")
    if key_id != _key_id(public_key):
        raise ValueError("it names another key; for one from another machine, pass its key with --key")
    if not keys.is_signed(public_key, _signed_bytes(body), _decode(signature)):
        raise ValueError("the signature does not match: the attestation was changed")
    return body


def _signed_bytes(body: bytes) -> bytes:
    """DSSE's pre-authentication encoding. A log's seal starts otherwise, so neither passes for the other."""
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(body), body)


def _key_id(public_key: bytes) -> str:
    return sha256(keys.PUBLIC_KEY_HEADER + public_key).hexdigest()


def _parse(document: bytes) -> object:
    if len(document) > MAX_ENVELOPE:
        raise ValueError(f"an attestation is at most {MAX_ENVELOPE} bytes")
    if sum(map(document.count, b"[{,")) > MAX_PUNCTUATION:
        raise ValueError("it holds more than one envelope does")
    try:
        return json.loads(document.decode(), object_pairs_hook=_once_each)
    except ValueError:
        raise ValueError("it is not one whole JSON object, with each field once") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which of two payloads counts."""
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("a field is repeated")
    return fields


def _decode(text: str) -> bytes:
    """Either alphabet, as DSSE asks. Encoding again exposes what a decoder skips, such as spare bits."""
    try:
        data = base64.urlsafe_b64decode(text)
        if text.encode() in (base64.b64encode(data), base64.urlsafe_b64encode(data)):
            return data
    except ValueError:
        pass
    raise ValueError("its base64 was changed")
