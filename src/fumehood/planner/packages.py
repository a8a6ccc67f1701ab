"""What the host's package manager says that it installed in /etc.

The databases are the administrator's. An entry that cannot be understood vouches for nothing.
"""

import binascii
import hashlib
import os
import re
import subprocess
import zlib
from collections.abc import Callable, Iterator

MAX_DATABASE = 256 << 20  # of one file; the largest, dpkg's status, has a few MiB
RPM_SECONDS = 60
RPM_FOLDERS = ("/var/lib/rpm", "/usr/lib/sysimage/rpm")
RPM_FILES = ("rpmdb.sqlite", "Packages", "Packages.db")
# Whatever a manager installs or removes changes one of these.
DATABASES = (
    *("/var/lib/dpkg/status", "/var/lib/ucf/hashfile", "/var/lib/pacman/local", "/lib/apk/db/installed"),
    *(f"{folder}/{name}" for folder in RPM_FOLDERS for name in RPM_FILES),
)
ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by the length of a checksum in hex


def checksum(content: bytes, algorithm: str = "md5") -> bytes:
    return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest().encode()


class Packages:
    """`root` is a prefix for each host path, and is empty except in tests."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.paths: set[str] = set()  # folders and symlinks too
        self.checksums: dict[str, set[bytes]] = {}
        self.templates: set[bytes] = set()  # the MD5 of each file that a package has anywhere
        self.generated: dict[str, bytes] = {}  # the MD5 of what a package's script last handed to ucf
        self.has_dpkg = False
        managers: tuple[Callable[[], None], ...] = (self._dpkg, self._pacman, self._apk, self._rpm)
        for read in managers:
            read()

    def shipped(self, path: str, content: bytes) -> bool:
        """Whether a package has this very content: at this path, or as a template for its script to copy."""
        if content and checksum(content) in self.templates:
            return True
        known = self.checksums.get(path, ())
        return any(len(it) in ALGORITHMS and checksum(content, ALGORITHMS[len(it)]) == it for it in known)

    def _add(self, path: bytes, digest: bytes = b"") -> None:
        if path.startswith(b"/etc/"):
            self.paths.add(name := os.fsdecode(path.rstrip(b"/")))
            if digest:
                self.checksums.setdefault(name, set()).add(digest)

    def _read(self, path: str) -> bytes:
        try:
            with open(self._root + path, "rb", buffering=0) as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_DATABASE))
        except OSError:
            return b""

    def _names(self, folder: str) -> Iterator[str]:
        try:
            yield from (f"{folder}/{name}" for name in os.listdir(self._root + folder))
        except OSError:
            return

    def _dpkg(self) -> None:
        for path, digest in re.findall(rb"\n (/etc/.+) ([0-9a-f]{32})\b", self._read("/var/lib/dpkg/status")):
            self._add(path, digest)
            self.has_dpkg = True
        for name in self._names("/var/lib/dpkg/info"):
            if name.endswith(".md5sums"):
                self.templates.update([line[:32] for line in self._read(name).split(b"\n")])
            elif name.endswith(".list"):
                for path in re.findall(rb"\n(/etc/.+)", self._read(name)):
                    self._add(path)
        for digest, path in re.findall(
            rb"(?m)^([0-9a-f]{32}) +(/etc/.+)", self._read("/var/lib/ucf/hashfile")
        ):
            self.generated[os.fsdecode(path)] = digest

    def _pacman(self) -> None:
        for package in self._names("/var/lib/pacman/local"):
            if b"\netc/" not in self._read(f"{package}/files"):
                continue
            try:
                tree = zlib.decompressobj(wbits=31).decompress(self._read(f"{package}/mtree"), MAX_DATABASE)
            except zlib.error:
                continue
            for path, words in re.findall(rb"(?m)^\.(/etc/\S+)(.*)", tree):
                digest = re.search(rb" sha256digest=([0-9a-f]{64})", words)
                plain = re.sub(rb"\\([0-3][0-7]{2})", lambda octal: bytes([int(octal[1], 8)]), path)
                self._add(plain, digest[1] if digest else b"")

    def _apk(self) -> None:
        folder = path = b""
        for key, value in re.findall(rb"(?m)^([FRZ]):(.*)", self._read("/lib/apk/db/installed")):
            if key == b"F":
                folder = path = b"/" + value
                self._add(folder)
            elif key == b"R":
                self._add(path := folder + b"/" + value)
            elif re.fullmatch(rb"Q1[A-Za-z0-9+/]{27}=", value):
                self._add(path, binascii.hexlify(binascii.a2b_base64(value[2:])))

    def _rpm(self) -> None:
        """RPM's database has had three formats, so the system's rpm is asked, without the user's settings."""
        folders = [self._root + folder for folder in RPM_FOLDERS]
        found = [f for f in folders if any(os.path.exists(f"{f}/{name}") for name in RPM_FILES)]
        if not found:
            return
        layout = r"[%{FILEDIGESTS} %{FILENAMES}\n]"
        query = ("--query", "--all", "--nodigest", "--nosignature", "--qf", layout)
        try:
            listed = subprocess.run(
                ["/usr/bin/rpm", "--dbpath", found[0], *query],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={"HOME": "/nonexistent"},
                timeout=RPM_SECONDS,
                check=False,
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            return
        for digest, path in re.findall(rb"(?m)^([0-9a-f]*) (/etc/.+)", listed):
            self._add(path, digest)
