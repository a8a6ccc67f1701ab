"""The TLS context that verifies servers, with every root loaded at once, as a broker can read none later.

Loading the system's roots takes a megabyte and tens of milliseconds, so the brokers' fork server does it, and
brokers that trust the same roots inherit the result. A context holds no session and no client key.
"""

import os
import re
import stat
import time
from typing import TYPE_CHECKING

from fumehood.errors import SetupError
from fumehood.evidence.state import file_version

if TYPE_CHECKING:
    import ssl

MAX_BUNDLE = 4 << 20  # twenty times the usual system bundle
MAX_CONTEXTS = 8
FRESH_SECONDS = 60  # a file in a folder of roots can change while the folder does not
CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]*)-----END CERTIFICATE-----")
HASHED_NAME = re.compile(r"[0-9a-f]{8}\.[0-9]+")  # the only files that OpenSSL looks for in a folder

contexts: "dict[object, tuple[object, float, ssl.SSLContext]]" = {}  # with what it was made from, and when


def verifying_context(file: str | None, folder: str | None, extra: str | None) -> "ssl.SSLContext":
    """With no `file` or `folder`, the system's roots."""
    paths = (*root_paths(file, folder), extra)
    versions, now = [file_version(path) for path in paths if path], time.monotonic()
    known = contexts.pop(paths, None)
    if not known or known[0] != versions or now - known[1] > FRESH_SECONDS:
        known = versions, now, load(file, folder, extra)
    contexts[paths] = known
    if len(contexts) > MAX_CONTEXTS:
        del contexts[next(iter(contexts))]
    return known[2]


def root_paths(file: str | None, folder: str | None) -> tuple[str | None, str | None]:
    import ssl

    default = ssl.get_default_verify_paths()
    return (file, folder) if file or folder else (default.cafile, default.capath)


def load(file: str | None, folder: str | None, extra: str | None) -> "ssl.SSLContext":
    import ssl

    context, (file, folder) = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), root_paths(file, folder)
    try:
        for path in filter(None, (file, extra)):
            context.load_verify_locations(path)
        bundled = set(CERTIFICATE.findall(read_file(file))) if file else set()
    except OSError as error:
        remedy = "network.ca_file and SSL_CERT_FILE must be files of certificates in PEM"
        raise SetupError(f"cannot load the trusted roots: {error.strerror}", remedy) from None
    for each in filter(os.path.isdir, (folder or "").split(":")):
        for name in filter(HASHED_NAME.fullmatch, os.listdir(each)):
            try:
                found = set(CERTIFICATE.findall(read_file(f"{each}/{name}")))
                if not (found and found <= bundled):
                    context.load_verify_locations(f"{each}/{name}")
            except OSError:
                continue  # as OpenSSL passes over a link that leads nowhere
    return context


def certificates_in(path: str) -> bytes:
    """Only those blocks, so a key that shares their file is left out."""
    return b"\n".join(found[0] for found in CERTIFICATE.finditer(read_file(path)))


def read_file(path: str, most: int = MAX_BUNDLE) -> bytes:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)  # a pipe must not stall the launch
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(0, "it is not an ordinary file")
        with open(fd, "rb", closefd=False) as file:
            return file.read(most)
    finally:
        os.close(fd)
