"""Recognises the installation that a program belongs to, and grants it read-only, less its credentials."""

import os
import re
import stat

from fumehood.planner.layout import Layout, planted_link
from fumehood.planner.programs import HEADER, is_script_with_secret
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import Host, Trace, parent, read_start, within, within_any

MAX_ENTRIES = 512  # of PATH, and of one folder of programs

# An installation is known by paths that all exist in the folder above its `bin`.
SIGNS = {
    "conda": ("conda-meta",),
    "Node": ("bin/node", "lib/node_modules"),
    "Go": ("bin/go", "pkg/tool"),
    "Java": ("bin/java", "release"),
    "Ruby": ("bin/ruby", "lib/ruby"),
    "Rust": ("bin/rustc", "lib/rustlib"),
    "Homebrew": ("bin/brew", "Cellar"),
    "asdf": ("bin/asdf", "lib/utils.bash"),
    "Julia": ("bin/julia", "share/julia"),
    "LLVM": ("bin/clang", "lib/clang"),
    "GCC": ("libexec/gcc",),
    "opam": (".opam-switch",),
}
# Of an installation that holds one of these, only the PARTS are granted.
CREDENTIALS = (
    *("credentials", "credentials.toml", "credentials.json", ".env", ".netrc", ".ssh", ".aws"),
    *(".npmrc", "etc/npmrc", ".condarc", "condarc", "pip.conf", ".pypirc", "uv-receipt.toml"),
)
PARTS = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg", "conda-meta", "pkg", "src"),
    *("shims", "versions", "version", "plugins", "pyenv.d", "toolchains", "settings.toml", "Cellar", "opt"),
)
SHARED_IN_HOME = (".local", ".local/share", ".local/state", ".config", ".cache", ".cargo", ".ssh")
# Version managers that work like rbenv, with the language that names their version file.
ENV_MANAGERS = {
    "pyenv": "python",
    "rbenv": "ruby",
    "nodenv": "node",
    "goenv": "go",
    "jenv": "java",
    "plenv": "perl",
    "phpenv": "php",
    "luaenv": "lua",
}
# One version of one tool, as asdf, mise and SDKMAN keep it.
MANAGED = re.compile(r"(.*/\.?(?:asdf|mise|sdkman))/(?:installs|candidates)/[^/]+/[^/]+")
ASDF_ITSELF = ("bin", "lib", "libexec", "version.txt")  # until 0.16, it was a clone beside its data
DOTNET = ("dotnet", "host", "shared", "sdk", "sdk-manifests", "packs", "templates")
# Every installation of their kind has these, so they count as credentials only if they hold a login.
MAY_HOLD_A_LOGIN = ("conf/settings.xml", ".git/config")
LOGIN = re.compile(rb"(?i)https?://[^/\s]+@|<(password|passphrase|httpHeaders)>|extraheader")
XML_COMMENT = re.compile(rb"(?s)<!--.*?(-->|\Z)")


def _is_shared(folder: str, home: str) -> bool:
    """Whether a folder holds much besides one installation."""
    return folder.count("/") == 1 or within(home, folder) or folder.removeprefix(home + "/") in SHARED_IN_HOME


def installation_around(host: Host, folder: str, home: str) -> str:
    """The folder that the programs in this one seem to need, as it holds their libraries. Or ""."""
    prefix = parent(folder) if folder.endswith("/bin") else folder
    has_parts = any(host.exists(f"{prefix}/{part}") for part in ("lib", "lib64", "libexec", "share"))
    return prefix if has_parts and not _is_shared(prefix, home) else ""


class Installations:
    """`untrusted` are the places that an earlier run could have written."""

    def __init__(self, host: Host, home: str, untrusted: tuple[str, ...]) -> None:
        self._host, self._home, self._untrusted = host, home, untrusted
        self.layout = Layout()
        self.env: dict[str, str] = {}
        self.in_part: set[str] = set()  # folders of which only some programs are granted

    def add_interpreter(self, venv: str) -> None:
        """A run may have written the venv, so what it points to is granted only if that is a Python."""
        leads = [f"{venv}/bin/python"]
        for line in os.fsdecode(self._host.read(f"{venv}/pyvenv.cfg")).splitlines()[:MAX_ENTRIES]:
            key, _, value = (part.strip() for part in line.partition("="))
            if key == "home" and value.startswith("/"):
                leads += [f"{value}/python3", f"{value}/python"]
        for lead in leads[:3]:
            found = self._host.trace(lead)
            folder, _, name = found.real.rpartition("/")
            is_python = stat.S_ISREG(found.mode) and name.startswith(("python", "pypy"))
            if is_python and folder.endswith("/bin") and (library := self._python_library(parent(folder))):
                self.layout.add_links_to(self._host, found)
                if _is_shared(parent(folder), self._home):
                    self._grant(found.real, "Python")
                    self._grant(library, "Python")
                else:
                    self._install(parent(folder), "Python")

    def _add_linked_program(self, link: str, target: Trace) -> None:
        if stat.S_ISREG(target.mode) and not self._redirected(target):
            # npm links to lib/node_modules/npm/bin, and the installation is the folder above all that.
            prefix, is_package, _ = target.real.partition("/lib/node_modules/")
            self._recognise(f"{prefix}/bin" if is_package else parent(target.real))
            packages, is_package, _ = target.real.partition("/node_modules/")
            if is_package:  # those of bun, yarn and pnpm have no installation around them
                self._grant(f"{packages}/node_modules", "global packages")
            if self._is_there(target.real) or not is_script_with_secret(self._host, target.real):
                self._grant(link, "an installed program")

    def _recognise(self, folder: str) -> None:
        host, prefix, name = self._host, parent(folder), folder.rpartition("/")[2]
        if name == "shims" and host.exists(f"{prefix}/versions"):
            for manager in ENV_MANAGERS:
                if manager in prefix.rpartition("/")[2] or host.exists(f"{prefix}/libexec/{manager}"):
                    self._install(prefix, manager, is_clone=True)
                    self.env[f"{manager.upper()}_ROOT"] = prefix
        elif name in ("shims", "bin") and all(
            host.trace(f"{prefix}/{it}").is_dir for it in ("shims", "installs")
        ):
            self._add_manager(prefix)
        elif (managed := MANAGED.match(folder)) and not within_any(folder, self._untrusted):
            if not managed[1].endswith("sdkman"):
                self._add_manager(managed[1])
            self._install(managed[0], "an installed version")
        elif name == "bin" and prefix != "/usr" and host.exists(f"{prefix}/pyvenv.cfg"):
            self._install(prefix, "a Python venv")
            self.add_interpreter(prefix)
        elif within_any(folder, (*FOLDERS, *self._untrusted)) or self.layout.visible(folder):
            pass
        elif name in ("bin", "condabin") and (kind := self._kind(prefix)):
            self._install(prefix, kind)
        elif host.exists(f"{folder}/dotnet") and host.exists(f"{folder}/host/fxr"):
            for part in DOTNET:  # not all of ~/.dotnet, which has the user's private keys too
                if within(host.trace(f"{folder}/{part}").real, folder):
                    self._grant(f"{folder}/{part}", ".NET")
            self.in_part.add(folder)
        elif folder.startswith("/opt/"):
            self._install(prefix if name in ("bin", "sbin") and prefix != "/opt" else folder, "on PATH")
        elif name == "bin" and (npm := host.trace(f"{prefix}/lib/node_modules")).is_dir and not npm.links:
            self._add_npm_prefix(folder, npm.real)

    def _add_manager(self, root: str) -> None:
        """asdf or mise. The shims of mise are links to itself, and those of asdf are scripts."""
        host, shims = self._host, self._host.entries(f"{root}/shims", MAX_ENTRIES)
        is_mise = any(shim.is_symlink() for shim in shims) or root.endswith("mise")
        manager = "mise" if is_mise else "asdf"
        if self.env.get(f"{manager.upper()}_DATA_DIR") == root or within_any(root, self._untrusted):
            return
        self.env[f"{manager.upper()}_DATA_DIR"] = root
        closed = self._credentials_in(root, "installs/*/*", "installs/maven/*/*", "plugins/*")
        for part in ("shims", "installs", "plugins", *(() if is_mise else ASDF_ITSELF)):
            # Elsewhere than in a manager's usual folder, a link could be from a run that had that folder.
            if within(host.trace(f"{root}/{part}").real, root) or MANAGED.match(
                f"{root}/{part}/tool/version"
            ):
                self._grant_around(f"{root}/{part}", closed, manager)
        for shim in shims[:1]:
            # An old asdf names itself in each shim, and need not be on PATH.
            named = re.search(rb'exec "?(/[^"\s]+/bin/asdf)"? exec', read_start(shim.path, HEADER))
            program = os.fsdecode(named[1]) if named else shim.path
            if (target := host.trace(program)).real.rpartition("/")[2] == manager:
                self._add_linked_program(program, target)

    def _folders(self, top: str, pattern: str) -> list[str]:
        """Those beneath `top` that match, where `*` stands for one name."""
        folders = [top]
        for name in pattern.split("/"):
            entries = (entry for folder in folders for entry in self._host.entries(folder, MAX_ENTRIES))
            folders = [
                it.path for it in entries if name in ("*", it.name) and it.is_dir(follow_symlinks=False)
            ]
        return folders

    def _credentials_in(self, top: str, *patterns: str) -> list[str]:
        """The credential files of each installation that matches a pattern."""
        found = []
        for folder in (folder for pattern in patterns for folder in self._folders(top, pattern)):
            found += [path for name in CREDENTIALS if self._host.exists(path := f"{folder}/{name}")]
            found += self._logins_in(folder)
        return found

    def _logins_in(self, prefix: str) -> list[str]:
        paths = (f"{prefix}/{name}" for name in MAY_HOLD_A_LOGIN)
        return [path for path in paths if LOGIN.search(XML_COMMENT.sub(b"", self._host.read(path)))]

    def _grant_around(self, path: str, closed: list[str], why: str) -> None:
        if not any(within(inner, path) for inner in closed):
            self._grant(path, why)
        elif path not in closed:
            for entry in self._host.entries(path, MAX_ENTRIES):
                if entry.is_symlink():
                    self.layout.links[entry.path] = self._host.trace(entry.path).real
                else:
                    self._grant_around(entry.path, closed, why)

    def _add_npm_prefix(self, folder: str, packages: str) -> None:
        """`npm install --global` with a prefix of the user's own, whose other contents could be anything."""
        programs = self._host.entries(folder, MAX_ENTRIES)
        links = [program.path for program in programs if program.is_symlink()]
        if any(within(self._host.trace(link).real, packages) for link in links):
            self._grant(packages, "npm's global packages")
            # npm puts only links there. Anything else is the user's own, as in ~/bin, and may hold a secret.
            if len(links) == len(programs) < MAX_ENTRIES:
                self._grant(folder, "npm's global programs")

    def _kind(self, prefix: str) -> str:
        for kind, signs in SIGNS.items():
            if all(self._host.exists(f"{prefix}/{sign}") for sign in signs):
                return kind
        return "Python" if self._python_library(prefix) else ""

    def _python_library(self, prefix: str) -> str:
        for lib in (f"{prefix}/lib", f"{prefix}/lib64"):
            found = self._host.trace(lib)
            for entry in (
                self._host.entries(lib, 16 * MAX_ENTRIES) if found.is_dir and not found.links else ()
            ):
                if entry.name.startswith(("python", "pypy")):
                    landmark = self._host.trace(f"{entry.path}/os.py")
                    if stat.S_ISREG(landmark.mode) and not landmark.links:
                        return entry.path
        return ""

    def _install(self, prefix: str, why: str, *, is_clone: bool = False) -> None:
        host, found = self._host, self._host.trace(prefix)
        if not found.is_dir or self._redirected(found):
            return
        self.layout.add_links_to(host, found)
        prefix = found.real
        if self._is_there(prefix):
            return
        signs = CREDENTIALS if is_clone else (*CREDENTIALS, ".git")  # a venv made at the top of a project
        if within(self._home, prefix):
            parts: tuple[str, ...] = ("bin",)
        elif _is_shared(prefix, self._home):
            parts = ("bin", "lib", "lib64", "pyvenv.cfg")
        elif any(host.exists(f"{prefix}/{name}") for name in signs):
            parts = PARTS if is_clone else tuple(part for part in PARTS if part != "src" or why == "Go")
        else:
            self._grant_around(prefix, self._logins_in(prefix), why)
            return
        for part in parts:
            if within(host.trace(f"{prefix}/{part}").real, prefix):
                self._grant(f"{prefix}/{part}", why)

    def _grant(self, path: str, why: str) -> None:
        found = self._host.trace(path)
        if not (found.is_dir or stat.S_ISREG(found.mode)) or self._redirected(found):
            return
        if not "".join([found.real, *found.links]).isprintable():  # a plan's paths are UTF-8
            return
        self.layout.add_links_to(self._host, found)
        if not (_is_shared(found.real, self._home) or self._is_there(found.real)):
            self.layout.grant(self._host, "read", found, why)

    def _leaves_a_project(self, found: Trace) -> bool:
        """Whether a symlink leads out of a repository. A run there may have made it."""
        for link in found.links:
            top = parent(link)
            while not (within(self._home, top) or self._host.exists(f"{top}/.git")):
                top = parent(top)
            if not (within(self._home, top) or within(found.real, top) or top == "/etc"):  # etckeeper's
                return True
        return False

    def _is_there(self, path: str) -> bool:
        """Whether the sandbox has the path already."""
        return within_any(path, FOLDERS) or self.layout.visible(path)

    def _redirected(self, found: Trace) -> bool:
        return bool(planted_link(found, self._untrusted))
