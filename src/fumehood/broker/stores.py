"""The system's trust stores, each in the format and place that its readers expect.

They serve programs that read no variable, or that were started with an empty environment.
"""

import base64
import contextlib
import hashlib
import json
import os
import ssl
import struct
from collections.abc import Callable, Iterator, Mapping

from fumehood.authority.roots import CERTIFICATE, MAX_BUNDLE, read_file
from fumehood.ipc.inside import NSS_DATABASE

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Arch, Alpine, NixOS
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",
)
JAVA_STORES = (
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/etc/pki/ca-trust/extracted/java/cacerts",
)
HASHED_FOLDERS = ("/etc/ssl/certs", "/etc/pki/tls/certs")
# p11-kit reads these for GnuTLS and NSS, on Fedora, Arch and SUSE.
ANCHORS = (
    "/etc/pki/ca-trust/source/anchors",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/trust/anchors",
)
CHROMIUMS = ("/etc/chromium", "/etc/chromium-browser", "/etc/opt/chrome", "/etc/opt/edge", "/etc/brave")
FIREFOX = "/etc/firefox/policies/policies.json"
SINGLES = "/etc/fumehood/roots"
# The encodings of a name's string types, by their DER tags.
TEXTS = {12: "utf-8", 28: "utf-32-be", 30: "utf-16-be"} | dict.fromkeys((19, 20, 22, 26), "latin-1")


def system_stores(own: list[bytes], bundle: bytes, java: bytes) -> dict[str, bytes]:
    """`own` are the roots to add, in DER. `bundle` and `java` hold them and the system's."""
    bundles = [place for path in SYSTEM_BUNDLES for place in places(path)] or SYSTEM_BUNDLES[:1]
    files = dict.fromkeys(bundles, bundle)
    files |= {place: java for path in JAVA_STORES for place in places(path)}
    folders = {places(path)[-1] for path in HASHED_FOLDERS if os.path.isdir(path)}
    for folder in folders:
        files |= hashed_files(own, folder, os.path.exists)
    files |= {f"{folder}/fumehood.pem": pem(own) for folder in (*folders, *filter(os.path.isdir, ANCHORS))}
    return files | browser_stores(own)


def hashed_files(own: list[bytes], folder: str, exists: Callable[[str], bool]) -> dict[str, bytes]:
    """Each root, under the first free name that OpenSSL would try in that folder."""
    files = {}
    for root in own:
        stem, number = f"{folder}/{subject_hash(root)}", 0
        while f"{stem}.{number}" in files or exists(f"{stem}.{number}"):
            number += 1
        files[f"{stem}.{number}"] = pem([root])
    return files


def browser_stores(own: list[bytes]) -> dict[str, bytes]:
    singles = {f"{SINGLES}/{number}.pem": pem([root]) for number, root in enumerate(own)}
    chromium = json.dumps({"CACertificates": [base64.b64encode(root).decode() for root in own]}).encode()
    files = {f"{folder}/policies/managed/fumehood.json": chromium for folder in CHROMIUMS}
    files[FIREFOX] = json.dumps({"policies": {"Certificates": {"Install": list(singles)}}}).encode()
    with contextlib.suppress(ImportError):  # a Python built without SQLite; NSS then refuses the gateway
        files[NSS_DATABASE] = nss_database(own)
    return files | singles


def system_roots(environ: Mapping[str, str]) -> list[bytes]:
    for path in (*SYSTEM_BUNDLES, environ.get("SSL_CERT_FILE", "")):
        with contextlib.suppress(OSError, ValueError):
            return roots_in(read_file(path, MAX_BUNDLE))
    return []


def roots_in(bundle: bytes) -> list[bytes]:
    return [base64.b64decode(text) for text in CERTIFICATE.findall(bundle)]


def places(path: str) -> list[str]:
    """Where a store that the host has lies in the sandbox's /etc, with no symlink on the way."""
    if not os.path.exists(path):
        return []
    folder, name = os.path.split(path)
    resolved = (f"{os.path.realpath(folder)}/{name}", os.path.realpath(path))
    inside = [place for place in resolved if place.startswith(("/etc/ssl/", "/etc/pki/", "/etc/ca-cert"))]
    return inside or [path]


def pem(roots: list[bytes]) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, roots)).encode()


def java_store(roots: list[bytes]) -> bytes:
    """A JKS file: unlike PKCS #12, every Java reads its certificates without being told a password."""
    parts = [struct.pack(">III", 0xFEEDFEED, 2, len(roots))]
    for number, root in enumerate(roots):
        # A trusted certificate: its alias, date, type and bytes.
        parts += [struct.pack(">IH8sQH5sI", 2, 8, b"%08d" % number, 0, 5, b"X.509", len(root)), root]
    store = b"".join(parts)
    salt = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # the customary password; the format's words
    return store + hashlib.sha1(salt + store, usedforsecurity=False).digest()


def nss_database(roots: list[bytes]) -> bytes:
    """A cert9.db. Each row is a PKCS #11 object, and each column an attribute, named by its number."""
    import sqlite3

    rows: list[dict[str, bytes]] = []
    for number, root in enumerate(dict.fromkeys(roots)):
        serial, issuer, subject = identity(root)
        sha1, md5 = (hashlib.new(name, root, usedforsecurity=False).digest() for name in ("sha1", "md5"))
        both = {"a1": b"\1", "a2": b"\0", "a170": b"\1"}  # on the token, not private, and modifiable
        both |= {"a3": b"Fumehood %d" % number, "a81": issuer, "a82": serial}  # a3 is the label
        certificate = {"a0": (1).to_bytes(4), "a80": bytes(4), "a11": root, "a101": subject, "a102": sha1}
        rows.append(both | certificate)
        # Its trust: a root for servers, and for neither clients, code nor mail.
        trust = {"a0": (0xCE534353).to_bytes(4), "ace536358": (0xCE534352).to_bytes(4), "ace536360": b"\0"}
        trust |= dict.fromkeys(("ace536359", "ace53635a", "ace53635b"), (0xCE534353).to_bytes(4))
        rows.append(both | trust | {"ace5363b4": sha1, "ace5363b5": md5})
    columns = list(rows[0] | rows[1])
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {', '.join(columns)})")
        values = [(number, *map(row.get, columns)) for number, row in enumerate(rows, 1)]
        database.executemany(f"INSERT INTO nssPublic VALUES (?{', ?' * len(columns)})", values)
        return database.serialize()


def subject_hash(root: bytes) -> str:
    """The name under which OpenSSL looks in a folder: a hash of the subject, in lower case and UTF-8."""
    canonical = b""
    for part in members(identity(root)[2]):
        attributes = []
        for attribute in members(part):
            kind, value = members(attribute)
            if value[0] in TEXTS:
                text = split(value)[0].decode(TEXTS[value[0]], "replace").encode()
                value = encode(12, b" ".join(text.lower().split()))
            attributes.append(encode(0x30, kind + value))
        canonical += encode(0x31, b"".join(sorted(attributes)))
    return hashlib.sha1(canonical, usedforsecurity=False).digest()[3::-1].hex()


def identity(root: bytes) -> tuple[bytes, bytes, bytes]:
    """The serial number, issuer and subject in DER, of a certificate that `cryptography` has accepted."""
    fields = [field for field in members(next(members(root))) if field[0] != 0xA0]  # less the version
    return fields[0], fields[2], fields[4]


def split(der: bytes) -> tuple[bytes, bytes]:
    """The content of the first element, and what follows that element."""
    start, size = 2, der[1]
    if size > 0x7F:
        start += size & 0x7F
        size = int.from_bytes(der[2:start])
    return der[start : start + size], der[start + size :]


def members(element: bytes) -> Iterator[bytes]:
    content = split(element)[0]
    while content:
        rest = split(content)[1]
        yield content[: len(content) - len(rest)]
        content = rest


def encode(tag: int, content: bytes) -> bytes:
    size = len(content).to_bytes((len(content).bit_length() + 7) // 8 or 1)
    return bytes([tag] if len(content) < 0x80 else [tag, 0x80 | len(size)]) + size + content
