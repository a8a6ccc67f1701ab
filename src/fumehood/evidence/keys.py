"""The machine's Ed25519 key. `cryptography` is slow to import, so it is loaded on first use."""

import binascii
import os
import re
from functools import lru_cache
from typing import TYPE_CHECKING

from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import ELSEWHERE, cause, create, remove

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KEY_FILE = "signing.key"
LATER_FORMAT = b"fumehood key "  # and its version. Version 1 is bare hex; any later one must start so
MAX_KEY_FILE = 4096  # many times any form of one key
PUBLIC_KEY_HEADER = bytes.fromhex("302a300506032b6570032100")  # DER SubjectPublicKeyInfo, RFC 8410


def preload(state: str) -> None:
    """Imports `cryptography` and checks the key now, so that sealing a log later is quick and safe."""
    signing_key(state)


def signing_key(state: str) -> "Ed25519PrivateKey":
    """The key, made on first use. Read each time: a supervisor may outlive a state folder."""
    path = f"{state}/{KEY_FILE}"
    try:
        try:
            return _decode(_read(path))
        except FileNotFoundError:
            _generate(path)
            return _decode(_read(path))
    except OSError as error:
        raise SetupError(f"cannot use the signing key {path}: {cause(error)}", ELSEWHERE) from None
    except ValueError:
        raise SetupError(
            f"the signing key {path} is damaged",
            "restore it from a backup, or move it away to start a new key; "
            "older logs then need `fumehood verify --key` with the old public key",
        ) from None


def _read(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if os.fstat(fd).st_mode & 0o077:
            raise SetupError(f"others have access to the signing key {path}", "chmod 600 it")
        stored = os.read(fd, MAX_KEY_FILE)
        if stored.startswith(LATER_FORMAT):
            raise SetupError(f"the signing key {path} is from a newer Fumehood", "upgrade Fumehood")
        return stored
    finally:
        os.close(fd)


@lru_cache(maxsize=16)
def _decode(stored: bytes) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    # Any 32 bytes are a valid private key, so only the public half stored after it can reveal damage.
    pair = binascii.unhexlify(stored.strip())
    key = Ed25519PrivateKey.from_private_bytes(pair[:32])
    if key.public_key().public_bytes_raw() != pair[32:]:
        raise ValueError("the halves differ")
    return key


def _generate(path: str) -> None:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(create(draft, os.O_EXCL), "wb") as file:
            file.write(
                binascii.hexlify(key.private_bytes_raw() + key.public_key().public_bytes_raw()) + b"\n"
            )
            file.flush()
            os.fsync(file.fileno())
        os.link(draft, path)  # unlike rename, never replaces: of several racing processes, one wins
    except FileExistsError:
        pass
    finally:
        remove(draft)


def public_key(state: str) -> bytes:
    return signing_key(state).public_key().public_bytes_raw()


def to_pem(public: bytes) -> str:
    body = binascii.b2a_base64(PUBLIC_KEY_HEADER + public).decode()
    return f"-----BEGIN PUBLIC KEY-----\n{body}-----END PUBLIC KEY-----\n"


def read_public_key(path: str) -> bytes:
    """Reads a file that holds what `fumehood key` printed, with or without --json."""
    remedy = "save the output of `fumehood key` on the machine that wrote the log"
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_KEY_FILE)
    except (OSError, ValueError) as error:
        raise FumehoodError(f"cannot read the key {path}: {cause(error)}", remedy) from None
    header = binascii.b2a_base64(PUBLIC_KEY_HEADER, newline=False)
    found = re.findall(header + rb"([A-Za-z0-9+/]{43}=)", text)
    if len(found) != 1:
        raise FumehoodError(f"{path} does not hold exactly one Ed25519 public key", remedy)
    return binascii.a2b_base64(found[0])


def is_signed(public: bytes, message: bytes, signature: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True
