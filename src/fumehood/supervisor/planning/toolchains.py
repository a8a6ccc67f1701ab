"""Finds the installations behind the caller's PATH, and grants them read-only."""

import os
import stat

from fumehood.supervisor.planning.host import Host, Trace, parent, within, within_any
from fumehood.supervisor.planning.layout import Layout
from fumehood.supervisor.planning.system import FOLDERS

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
VERSION_MANAGERS = ("pyenv", "rbenv", "nodenv")


class Toolchains:
    """What a PATH needs inside. `untrusted` are the places that an earlier run could have written."""

    def __init__(self, host: Host, home: str, untrusted: tuple[str, ...]) -> None:
        self._host, self._home, self._untrusted = host, home, untrusted
        self.layout = Layout()
        self.env: dict[str, str] = {}
        self.path: list[tuple[str, str]] = []  # each folder of PATH as written, and where it leads

    def add_path_entry(self, entry: str, rustup_home: str, uv_pythons: str) -> None:
        host, found = self._host, self._host.trace(entry)
        if not found.is_dir:
            return
        self.path.append((entry, found.real))
        if self._redirected(found):
            return
        self.layout.spell(host, found)
        folder = found.real
        self._recognise(folder)
        if within_any(folder, self._untrusted):
            return
        if host.exists(f"{folder}/rustup") and host.exists(f"{rustup_home}/toolchains"):
            self._grant(folder, "rustup's programs")
            self._install(rustup_home, "rustup")
            self.env["RUSTUP_HOME"] = rustup_home
        if host.exists(f"{folder}/uv"):
            self._grant(f"{folder}/uv", "uv")
            if host.exists(uv_pythons):
                self._install(uv_pythons, "uv's Pythons")
                self.env["UV_PYTHON_INSTALL_DIR"] = uv_pythons
        if folder in (f"{self._home}/.local/bin", f"{self._home}/.cargo/bin", "/usr/local/bin"):
            self._grant(folder, "installed programs")
            for program in host.entries(folder, MAX_ENTRIES):
                if program.is_symlink() and (target := host.trace(program.path)).mode & 0o111:
                    self._add_linked_program(program.path, target)

    def add_interpreter(self, venv: str) -> None:
        """A venv can say anything, so what it points to earns a grant only by being a Python."""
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
                self.layout.spell(self._host, found)
                if self._is_shared(parent(folder)):
                    self._grant(found.real, "Python")
                    self._grant(library, "Python")
                else:
                    self._install(parent(folder), "Python")

    def _add_linked_program(self, link: str, target: Trace) -> None:
        if stat.S_ISREG(target.mode) and not self._redirected(target):
            # npm links to lib/node_modules/npm/bin, and the installation is the folder above all that.
            prefix, is_package, _ = target.real.partition("/lib/node_modules/")
            self._recognise(f"{prefix}/bin" if is_package else parent(target.real))
            self._grant(link, "an installed program")

    def _recognise(self, folder: str) -> None:
        host, prefix, name = self._host, parent(folder), folder.rpartition("/")[2]
        if name == "shims" and host.exists(f"{prefix}/versions"):
            for manager in VERSION_MANAGERS:
                if manager in prefix.rpartition("/")[2] or host.exists(f"{prefix}/libexec/{manager}"):
                    self._install(prefix, manager, is_clone=True)
                    self.env[f"{manager.upper()}_ROOT"] = prefix
        elif name == "bin" and prefix != "/usr" and host.exists(f"{prefix}/pyvenv.cfg"):
            self._install(prefix, "a Python venv")
            self.add_interpreter(prefix)
        elif within_any(folder, (*FOLDERS, *self._untrusted)) or self.layout.visible(folder):
            pass
        elif name in ("bin", "condabin") and (kind := self._kind(prefix)):
            self._install(prefix, kind)
        elif folder.startswith("/opt/"):
            self._install(prefix if name in ("bin", "sbin") and prefix != "/opt" else folder, "on PATH")
        elif name == "bin" and (npm := host.trace(f"{prefix}/lib/node_modules")).is_dir and not npm.links:
            self._add_npm_prefix(folder, npm.real)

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

    def _is_shared(self, folder: str) -> bool:
        """Whether a folder holds much besides one installation."""
        in_home = folder.removeprefix(self._home + "/")
        return folder.count("/") == 1 or within(self._home, folder) or in_home in SHARED_IN_HOME

    def _install(self, prefix: str, why: str, *, is_clone: bool = False) -> None:
        host, found = self._host, self._host.trace(prefix)
        if not found.is_dir or self._redirected(found):
            return
        self.layout.spell(host, found)
        prefix = found.real
        if within_any(prefix, FOLDERS) or self.layout.visible(prefix):
            return
        signs = CREDENTIALS if is_clone else (*CREDENTIALS, ".git")  # a venv made at the top of a project
        if self._is_shared(prefix) and within(self._home, prefix):
            parts: tuple[str, ...] = ("bin",)
        elif self._is_shared(prefix):
            parts = ("bin", "lib", "lib64", "pyvenv.cfg")
        elif any(host.exists(f"{prefix}/{name}") for name in signs):
            parts = PARTS if is_clone else tuple(part for part in PARTS if part != "src" or why == "Go")
        else:
            self._grant(prefix, why)
            return
        for part in parts:
            if within(host.trace(f"{prefix}/{part}").real, prefix):
                self._grant(f"{prefix}/{part}", why)

    def _grant(self, path: str, why: str) -> None:
        found = self._host.trace(path)
        if not (found.is_dir or stat.S_ISREG(found.mode)) or self._redirected(found):
            return
        self.layout.spell(self._host, found)
        if not (
            self._is_shared(found.real) or within_any(found.real, FOLDERS) or self.layout.visible(found.real)
        ):
            self.layout.grant(self._host, "read", found, why)

    def _redirected(self, found: Trace) -> bool:
        return any(
            within(link, place) and not within(found.real, place)
            for link in found.links
            for place in self._untrusted
        )


def on_path(
    host: Host, path: str, home: str, untrusted: tuple[str, ...], rustup_home: str, uv_pythons: str
) -> Toolchains:
    found = Toolchains(host, home, untrusted)
    for entry in dict.fromkeys([*path.split(":")[:MAX_ENTRIES], "/usr/local/bin", "/usr/bin", "/bin"]):
        if entry.startswith("/"):
            found.add_path_entry(entry, rustup_home, uv_pythons)
    return _outermost(found)


def behind_venv(host: Host, venv: str, home: str, untrusted: tuple[str, ...]) -> Toolchains:
    found = Toolchains(host, home, untrusted)
    found.add_interpreter(venv)
    return _outermost(found)


def _outermost(found: Toolchains) -> Toolchains:
    """Put folders before what is in them, so that `Layout.offer` leaves the inner ones out."""
    found.layout.mounts = dict(sorted(found.layout.mounts.items()))
    return found
