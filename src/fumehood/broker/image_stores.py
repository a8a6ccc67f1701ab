"""The trust stores of a sandbox that runs in an image.

None of the image's own stores is replaced. Its tools rewrite and append to those, which would drop the
gateway's CA or copy it into a layer that is saved. So variables name a bundle of ours, and programs that
read none find one more file in the folder of roots.
"""

import contextlib
import os
import re
import shlex
import ssl
import stat
from collections.abc import Iterable, Iterator, Mapping

from fumehood.authority.roots import MAX_BUNDLE, read_file
from fumehood.broker import stores
from fumehood.environment.lookup import Tree
from fumehood.ipc.gateway.control import Image

# Where an administrator adds roots, before a tool builds the stores from them.
ADDED = ("/usr/local/share/ca-certificates", *stores.ANCHORS)
MAX_ADDED = 256  # files in one such folder
MAX_ROOTS = 4096  # a system has about 150
# What comes before a certificate in JKS, and in PKCS #12 with no password.
IN_JAVA_STORE = re.compile(
    rb"(?s)(?:\x00\x05X\.509\x00\x00..|\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01\xa0\x82..\x04\x82..)"
    rb"(?=\x30\x82(..))"
)
APT_SETTINGS, PROFILE = "/etc/apt/apt.conf.d/99fumehood-roots", "/etc/profile.d/fumehood-roots.sh"


class ImageStores:
    def __init__(self, image: Image) -> None:
        self.files, self.env = Tree(image.layers), image.env

    def roots(self, variables: Iterable[str]) -> list[bytes]:
        """Those of the image's bundles, and of the files that its variables name."""
        bundles = {self.files.resolve(path) for path in stores.SYSTEM_BUNDLES}
        named = {self.env[name] for name in variables if name in self.env}
        added = [f"{folder}/{name}" for folder in ADDED for name in self.files.names(folder, MAX_ADDED)]
        found: dict[bytes, None] = {}
        for path in (*sorted(filter(None, bundles)), *sorted(named), *added):
            if len(found) < MAX_ROOTS:
                found |= dict.fromkeys(_roots_in(self.files.read(path, MAX_BUNDLE)))
        return list(found)[:MAX_ROOTS]

    def has_bundle(self) -> bool:
        return any(self.files.read(path, 1) for path in stores.SYSTEM_BUNDLES)

    def java_roots(self) -> Iterator[bytes]:
        """`keytool` adds a root to Java's store alone."""
        named = re.findall(r"-Djavax\.net\.ssl\.trustStore=(\S+)", self.env.get("JAVA_TOOL_OPTIONS", ""))
        own = f"{self.env.get('JAVA_HOME', '')}/lib/security/cacerts"
        for path in filter(None, {*map(self.files.resolve, (*stores.JAVA_STORES, own, *named[-1:]))}):
            store = self.files.read(path, MAX_BUNDLE)
            for _, found in zip(range(MAX_ROOTS), IN_JAVA_STORE.finditer(store), strict=False):
                yield store[found.end() : found.end() + 4 + int.from_bytes(found[1])]

    def additions(self, own: list[bytes], bundle: str, env: Mapping[str, str]) -> dict[str, bytes]:
        """`bundle` is the path of ours."""
        files = stores.browser_stores(own)
        folders = list(filter(self._is_dir, stores.HASHED_FOLDERS)) or stores.HASHED_FOLDERS[:1]
        for folder in filter(None, set(map(self.files.resolve, folders))):
            files |= stores.hashed_files(own, folder, lambda path: bool(self.files.mode(path)))
        if self._is_dir("/etc/apt"):
            files[APT_SETTINGS] = f'Acquire::https::CAInfo "{bundle}";\n'.encode()
        if self._is_dir(os.path.dirname(PROFILE)):  # `su -` starts with no variables
            lines = (f'[ -n "${{{name}-}}" ] || export {name}={shlex.quote(env[name])}\n' for name in env)
            files[PROFILE] = "".join(lines).encode(errors="replace")
        return files

    def _is_dir(self, path: str) -> bool:
        return stat.S_ISDIR(self.files.mode(path))


def added_on_host(environ: Mapping[str, str]) -> list[bytes]:
    """The roots that this machine has besides the public ones: its mirrors and proxies need them."""
    paths = []
    for folder in ADDED:
        for above, _, names in os.walk(folder):
            paths += [f"{above}/{name}" for name in sorted(names)[:MAX_ADDED]]
    system = set(stores.system_roots(environ))
    # A file in such a folder counts only once it is in the bundle.
    roots = [root for path in paths for root in _host_roots(path) if root in system]
    roots += [root for root in _host_roots(environ.get("SSL_CERT_FILE", "")) if root not in system]
    return list(filter(_is_certificate, list(dict.fromkeys(roots))[:MAX_ADDED]))


def _host_roots(path: str) -> list[bytes]:
    with contextlib.suppress(OSError, ValueError):
        return _roots_in(read_file(path, MAX_BUNDLE))
    return []


def _roots_in(bundle: bytes) -> list[bytes]:
    try:
        return stores.roots_in(bundle)
    except ValueError:
        return []


def _is_certificate(root: bytes) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=root)
    except (ssl.SSLError, ValueError):
        return False
    return True
