"""The TLS contexts that verify servers. Sandboxes that trust the same roots share one.

Loading the system's roots takes a megabyte, and tens of milliseconds in which the supervisor does nothing
else. A context holds no session and no client key, so nothing passes from one sandbox to another through it.
"""

import ssl
import time

from fumehood.errors import SetupError
from fumehood.evidence.state import file_version

MAX_CONTEXTS = 8
FRESH_SECONDS = 60  # a file in a folder of roots can change while the folder does not

contexts: dict[object, tuple[object, float, ssl.SSLContext]] = {}  # with what it was made from, and when


def verifying_context(
    file: str | None, folder: str | None, extra: str | None, alpn: tuple[str, ...]
) -> ssl.SSLContext:
    """With no `file` or `folder`, the system's roots. It is shared, so it must not be changed."""
    default = ssl.get_default_verify_paths()
    paths = (file, folder, extra) if file or folder else (default.cafile, default.capath, extra)
    key, versions, now = (paths, alpn), [file_version(path) for path in paths if path], time.monotonic()
    known = contexts.pop(key, None)
    if not known or known[0] != versions or now - known[1] > FRESH_SECONDS:
        known = versions, now, load(file, folder, extra, alpn)
    contexts[key] = known
    if len(contexts) > MAX_CONTEXTS:
        del contexts[next(iter(contexts))]
    return known[2]


def load(file: str | None, folder: str | None, extra: str | None, alpn: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if file or folder:
            context.load_verify_locations(file, folder)
        else:
            context.load_default_certs()
        if extra:
            context.load_verify_locations(extra)
    except OSError as error:
        remedy = "network.ca_file and SSL_CERT_FILE must be files of certificates in PEM"
        raise SetupError(f"cannot load the trusted roots: {error.strerror}", remedy) from None
    if alpn:
        context.set_alpn_protocols(alpn)
    return context
