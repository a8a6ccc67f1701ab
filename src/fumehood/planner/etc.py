"""What a sandbox gets of the host's /etc: what packages put there, and not what administrators did."""

import fnmatch
import os
import re
import stat

from fumehood.planner.packages import DATABASES, Packages, checksum
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import Host, ctime_stamp, parent, within_any

MAX_ENTRIES = 100_000
MAX_FILE = 8 << 20  # the linker's cache and a bundle of certificates have under 1 MiB
MAX_TOTAL = 128 << 20

# Each is a pattern beneath /etc, and covers all that is in a folder.
NEVER = (
    *("passwd*", "group*", "shadow*", "gshadow*", "hosts"),
    *("hostname", "resolv.conf", "nsswitch.conf", "mtab"),
    *("gitconfig", "gitattributes", "fumehood", "ld.so.preload", "ssh", "ssl/private", "sudoers*"),
    *("*.dpkg-*", "*.ucf-*", "*.rpmnew", "*.pacnew", "*.apk-new"),
)
# No checksum can vouch for these: programs make them from what is installed.
GENERATED = (
    *("ld.so.cache", "ld-musl-*", "alternatives", "crypto-policies", "localtime", "timezone", "os-release"),
    *("debian_version", "shells", "papersize", "python3/debian_config", "dotnet/install_location*"),
    *("xml/catalog", "xml/*.xml", "sgml/catalog", "sgml/*.cat", "texmf/ls-R", "texmf/web2c"),
)
TRUST_STORES = (
    *("ssl/certs", "ssl/cert.pem", "ssl/ca-bundle.pem", "ca-certificates/extracted"),
    *("pki/tls/certs", "pki/tls/cert.pem", "pki/ca-trust/extracted", "pki/java"),
)
# Programs fail without these, or accept weaker ciphers. An edited one comes without comments and passwords.
ESSENTIAL = (
    *("ssl/openssl.cnf", "pki/tls/openssl.cnf", "java*/security/java.security", "java*/jvm*.cfg"),
    *("services", "protocols", "mime.types", "fonts/fonts.conf", "R/Renviron", "R/ldpaths", "R/Makeconf"),
    "maven/m2.conf",
)
# Only dpkg records what its packages' scripts write. Elsewhere, that is what no package owns in these.
WITHOUT_DPKG = ("fonts", "terminfo", "java*", "maven/logging", "texmf")
_SECRET = rb"""(?ix) :// [^/\s:@]* : [^/\s@]+ @
    | (?: (?<!challenge)passw | passphrase | (?<!by)pass\b | secret | token | credential | pw\b | _pat\b
        | (?:api|access|auth|licen[cs]e).?key | (?<![a-z])pin(?![a-z]) )
      [\w.-]{0,64} ["']? (?: [ \t]* [=:] [ \t]* %s ) ["']? [^\s"'=]"""
SECRET = re.compile(_SECRET % b"")
MAYBE_SECRET = re.compile(_SECRET % rb"| [ \t]+")  # in a file of any format, as in `bindpw WORD`
OPENSSLS_EXAMPLES = re.compile(rb"(?m)^secret = (pass:insta |\$insta::secret |)#.*\n")  # in the stock file
# R's users are told to keep tokens in this file, under any name.
NOT_RS_OWN = re.compile(rb"(?m)^(?!#|$|(R_\w+|EDITOR|PAGER|LN_S|MAKE|SED|TAR)=).*\n?")
# A login shell resets PATH, and counts on the user's own profile to add the toolchains again.
KEEP_PATH = b"fumehood_path=$PATH\n%s\nPATH=$fumehood_path\nunset fumehood_path\n"


def _matcher(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(f"/etc/{p}{rest}") for p in patterns for rest in ("", "/*")))


def without_comments(content: bytes) -> bytes:
    return re.sub(rb"(?m)^[ \t]*#.*\n?", b"", content)


def without_secrets(content: bytes) -> bytes:
    lines = re.split(rb"(?<=\n)(?<!\\\n)", without_comments(content))
    return b"".join(line for line in lines if not SECRET.search(line))


class EtcSelection:
    """The files to copy. The bytes that were checked are the ones copied, so a later edit cannot slip in.

    `root` is a prefix for each host path, and is empty except in tests.
    """

    def __init__(self, root: str, hidden: tuple[str, ...]) -> None:
        self._root, self._hidden, self._room = root, hidden, MAX_TOTAL
        self.stamps = {
            root + path: ctime_stamp(root + path) for path in DATABASES
        }  # each from before it was read
        self._packages = Packages(root)
        self.files: dict[str, tuple[bytes, bool]] = {}  # the content, and whether it is a program
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.originals: list[str] = []  # on the host: files that may be read, and folders/ that may be listed
        self._is_never, self._is_whole = _matcher(*NEVER).match, _matcher(*GENERATED).match
        self._may_be_scripts = _matcher(*WITHOUT_DPKG).match
        self._is_trust, self._is_essential = _matcher(*TRUST_STORES).match, _matcher(*ESSENTIAL).match
        self._found_links: dict[str, str] = {}
        self.system_links = self._system_links()
        self._walk()
        self._add_parents()
        self._add_links()
        self._add_parents()
        tops = [root + path for path in self.folders if parent(path) == "/etc"]
        self.originals += [f"{path}/" for path in tops if not os.path.islink(path)]

    def _is_listed(self, path: str) -> bool:
        kinds = self._is_whole, self._is_trust, self._is_essential, self._is_from_script
        return any(is_kind(path) for is_kind in kinds)

    def _is_from_script(self, path: str) -> bool:
        packages = self._packages
        return not packages.has_dpkg and path not in packages.checksums and bool(self._may_be_scripts(path))

    def _system_links(self) -> tuple[str, ...]:
        """The programs that lead out of the system's folders, often by way of /etc/alternatives."""
        host, found = Host(), []
        for folder in (self._root + "/usr/bin", self._root + "/usr/sbin"):
            self.stamps[folder] = ctime_stamp(folder)
            for entry in host.entries(folder, MAX_ENTRIES):
                target = host.trace(entry.path) if entry.is_symlink() and entry.name.isprintable() else None
                if target and target.mode and not within_any(target.real, (*FOLDERS, "/etc")):
                    found.append(entry.path)
        return tuple(sorted(found))

    def _walk(self) -> None:
        todo, left = [("/etc", self._root + "/etc")], MAX_ENTRIES
        while todo and (left := left - 1):
            path, source = todo.pop()
            if self._is_never(path) or within_any(path, self._hidden) or not path.isprintable():
                continue
            try:
                found = os.lstat(source)
                if stat.S_ISLNK(found.st_mode):
                    todo += self._follow(path, source)
                    continue
                self.stamps[source] = found.st_ino, found.st_ctime_ns
                # The modes decide, and not what this user can open: root can open anything.
                if stat.S_ISDIR(found.st_mode) and found.st_mode & 0o005 == 0o005:
                    todo += [(f"{path}/{name}", f"{source}/{name}") for name in os.listdir(source)]
                    if path in self._packages.paths or self._is_listed(path):
                        self.folders.add(path)
                elif stat.S_ISREG(found.st_mode) and found.st_mode & 0o004:
                    self._add_file(path, source, found)
            except OSError:
                continue  # gone meanwhile, or closed to this user

    def _follow(self, path: str, source: str) -> list[tuple[str, str]]:
        """A listed symlink whose target is not granted, such as SUSE's ssl/certs, is replaced by it."""
        real = os.path.realpath(source) if self._is_listed(path) and not self._is_listed(parent(path)) else ""
        inside = real.removeprefix(self._root)
        if real and not (within_any(inside, FOLDERS) or self._is_listed(inside) or os.path.islink(real)):
            return [] if within_any(inside, self._hidden) else [(path, real)]
        self._found_links[path] = source
        return []

    def _add_file(self, path: str, source: str, found: os.stat_result) -> None:
        if found.st_size > min(MAX_FILE, self._room):
            return
        with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            original = file.read(found.st_size + 1)
        content = self._shown(path, original)
        if content is None:
            return
        if path == "/etc/profile":
            content = KEEP_PATH % content
        elif content in (original, without_comments(OPENSSLS_EXAMPLES.sub(b"", original))):
            self.originals.append(source)
        self.files[path] = content, bool(found.st_mode & 0o001)
        self._room -= len(content)

    def _shown(self, path: str, content: bytes) -> bytes | None:
        if b"PRIVATE KEY" in content:  # even a package's: a company's own packages deliver keys
            return None
        if self._packages.shipped(path, content) or self._is_whole(path):
            return content
        if self._is_trust(path):  # servers' keys get left there too
            is_store = b"CERTIFICATE-----" in content or path.endswith(("/cacerts", "/cacerts.bin"))
            return content if is_store else None
        if self._packages.generated.get(path) == checksum(content) or self._is_from_script(path):
            # A script can write the answer to its question there, and that can be a password.
            settings = re.findall(rb"(?m)^[ \t]*[^#;\s].*", content)
            if not any(map(MAYBE_SECRET.search, settings)):
                return content
        if path == "/etc/R/Renviron":
            content = NOT_RS_OWN.sub(b"", content)
        return without_secrets(content) if self._is_essential(path) else None

    def _add_links(self) -> None:
        """A symlink reveals only its target, so it is kept if the sandbox has that target."""
        host, ways = Host(), dict[str, tuple[str, list[str]]]()
        for path, source in self._found_links.items():
            try:
                text = os.readlink(source)
            except OSError:
                continue
            found = host.trace(source)
            if not (text + found.real).isprintable():
                continue
            real = found.real.removeprefix(self._root)
            is_system = within_any(real, FOLDERS) or real == "/dev/null"
            if self._is_whole(path) or self._is_from_script(path) or path in self._packages.paths:
                self.links[path] = text  # even to a toolchain elsewhere, which a plan may grant
            elif is_system and not (self._packages.paths or self._is_listed(path)):
                continue  # with no packages, as on NixOS, that is where the administrator's settings are
            elif found.mode and (is_system or real in self.files or real in self.folders):
                self.links[path] = text
            if found.mode and path in self.links:
                ways[path] = real, [link.removeprefix(self._root) for link in found.links]
        for path, (real, links) in ways.items():
            if any(link not in ways and not within_any(link, FOLDERS) for link in links):
                self.links[path] = real  # the sandbox lacks a link on the way

    def _add_parents(self) -> None:
        for path in (*self.files, *self.links, *self.folders):
            while (path := parent(path)) != "/" and path not in self.folders:
                self.folders.add(path)
        self.folders.discard("/etc")
