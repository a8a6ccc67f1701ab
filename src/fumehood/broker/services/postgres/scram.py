"""The client's side of SCRAM-SHA-256 (RFC 5802 and 7677). A message that is wrong raises ValueError."""

import asyncio
import hashlib
import hmac
import os
import re
import stringprep
import unicodedata
from base64 import b64decode, b64encode

MAX_ITERATIONS = 1_000_000  # the server chooses; its default is 4096, and this many take under a second
CHALLENGE = re.compile(rb"r=([!-+\--~]+),s=([A-Za-z0-9+/=]+),i=([1-9][0-9]{0,9})")
PROHIBITED = (
    stringprep.in_table_a1,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c5,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)


def saslprep(password: str) -> str:
    """RFC 4013, as PostgreSQL applies it: a password that the profile rejects is used as it is."""
    spaced = (" " if stringprep.in_table_c12(char) else char for char in password)
    text = "".join(char for char in spaced if not stringprep.in_table_b1(char))
    if not text or any(table(char) for char in text for table in PROHIBITED):
        return password
    backwards = [stringprep.in_table_d1(char) for char in text]
    if any(backwards) and (any(map(stringprep.in_table_d2, text)) or not (backwards[0] and backwards[-1])):
        return password
    return unicodedata.normalize("NFKC", text)


def end_point(certificate: bytes) -> bytes | None:
    """The tls-server-end-point binding (RFC 5929). None if the signature has no one hash, as with Ed25519."""
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm

    try:
        algorithm = x509.load_der_x509_certificate(certificate).signature_hash_algorithm
    except (ValueError, UnsupportedAlgorithm):
        return None
    if algorithm is None:
        return None
    name = "sha256" if algorithm.name in ("md5", "sha1") else algorithm.name
    return hashlib.new(name, certificate).digest()


class KeyCache:
    """Keeps the last derived key. A role's salt changes only with its password, so one is enough."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.made_from: object = None
        self.key = b""

    async def derive(self, password: str, salt: bytes, iterations: int) -> bytes:
        async with self.lock:
            if self.made_from != (password, salt, iterations):
                prepared = saslprep(password).encode()
                self.key = await asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", prepared, salt, iterations)
                self.made_from = password, salt, iterations
            return self.key


class Scram:
    def __init__(self, offered: list[bytes], binding: bytes | None) -> None:
        self.bound = bool(binding) and b"SCRAM-SHA-256-PLUS" in offered
        self.mechanism = b"SCRAM-SHA-256-PLUS" if self.bound else b"SCRAM-SHA-256"
        if self.mechanism not in offered:
            raise ValueError("it does not offer SCRAM-SHA-256")
        # "y" lets a server that did offer binding see that the offer was removed on the way.
        header = b"p=tls-server-end-point,," if self.bound else b"y,," if binding else b"n,,"
        self.channel = b64encode(header + (binding if binding and self.bound else b""))
        self.nonce = b64encode(os.urandom(18))
        self.bare = b"n=,r=" + self.nonce  # the user is the start-up message's
        self.first = header + self.bare
        self.signature = b""

    async def prove(self, challenge: bytes, password: str, keys: KeyCache) -> bytes:
        match = CHALLENGE.fullmatch(challenge)
        if not match or not match[1].startswith(self.nonce) or match[1] == self.nonce:
            raise ValueError("its SCRAM challenge is malformed")
        if int(match[3]) > MAX_ITERATIONS:
            raise ValueError(f"it asks for more than {MAX_ITERATIONS:,} SCRAM iterations")
        salted = await keys.derive(password, b64decode(match[2], validate=True), int(match[3]))
        answer = b"c=" + self.channel + b",r=" + match[1]
        transcript = b",".join((self.bare, challenge, answer))
        key = hmac.digest(salted, b"Client Key", "sha256")
        mask = hmac.digest(hashlib.sha256(key).digest(), transcript, "sha256")
        self.signature = hmac.digest(hmac.digest(salted, b"Server Key", "sha256"), transcript, "sha256")
        return answer + b",p=" + b64encode(bytes(a ^ b for a, b in zip(key, mask, strict=True)))

    def verify(self, last: bytes) -> None:
        if not hmac.compare_digest(last, b"v=" + b64encode(self.signature)):
            raise ValueError("it did not prove that it knows the password")
