"""Checks a log against a public key, one line at a time."""

import re
from hashlib import sha256
from typing import BinaryIO

from fumehood.evidence.audit import MAX_LINE, NO_PREVIOUS, SCHEMA, SEAL, SEAL_CONTEXT, SIGNATURE_FIELD
from fumehood.evidence.keys import is_signed
from fumehood.evidence.reader import lines, parse
from fumehood.model import Event, Record

# The only bytes that the signature cannot cover, so they have exactly one spelling.
SIGNATURE = re.compile(rb'([0-9a-f]{128})"\}\n')


class Verdict(Record, frozen=True):
    valid: bool
    line: int | None = None
    reason: str | None = None
    sandbox_id: str | None = None
    events: int | None = None
    policy_hash: str | None = None


def verify(file: BinaryIO, public_key: bytes) -> Verdict:
    head, number, sandbox_id = NO_PREVIOUS, 0, None
    for number, line in enumerate(lines(file), 1):
        event = parse(line)
        if event is None:
            return Verdict(False, number, _unreadable(line))
        if reason := _chain_fault(event, number, head):
            return Verdict(False, number, reason)
        if number == 1:
            sandbox_id = event.get("sandbox_id")
        if event["type"] == SEAL:
            if reason := _seal_fault(event, line, public_key):
                return Verdict(False, number, reason)
            if file.read(1):
                return Verdict(False, number + 1, "something was added after the seal")
            return Verdict(True, sandbox_id=sandbox_id, events=number, policy_hash=event.get("policy_hash"))
        head = sha256(line).hexdigest()
    if not number:
        return Verdict(False, 1, "the file is empty")
    return Verdict(False, number, "no seal follows: the log was cut short, or its sandbox is running or lost")


def _unreadable(line: bytes) -> str:
    if len(line) > MAX_LINE:
        return f"the line is longer than {MAX_LINE} bytes"
    return "not an audit event" if line.endswith(b"\n") else "the line is cut short"


def _chain_fault(event: Event, number: int, head: str) -> str | None:
    if event.get("schema") != SCHEMA:
        return f"the schema is not {SCHEMA}"
    if event.get("seq") != number:
        return f"expected event {number}: lines were removed, added or reordered"
    if event.get("prev") != head:
        return "the chain is broken: this line or the one before it was changed"
    return None


def _seal_fault(event: Event, line: bytes, public_key: bytes) -> str | None:
    signed, _, rest = line.rpartition(SIGNATURE_FIELD)
    signature = SIGNATURE.fullmatch(rest)
    if not signature:
        return "the seal's signature is missing or malformed"
    if event.get("key") != public_key.hex():
        return "the seal names another key; for a log from another machine, pass its key with --key"
    if not is_signed(public_key, SEAL_CONTEXT + signed, bytes.fromhex(signature[1].decode())):
        return "the signature does not match: the log was changed"
    if event.get("count") != event["seq"] - 1:
        return "the seal's count is wrong"
    return None
