"""Goes through the caller's PATH, and grants what is installed there."""

import os
import re
import stat

from fumehood.ipc.plan import HOME, OWN
from fumehood.planner.installations import MAX_ENTRIES, Installations, installation_around
from fumehood.planner.programs import interpreter, is_compiled, is_script_with_secret
from fumehood.planner.system import FOLDERS
from fumehood.workspace.files.host import Host, parent, within, within_any

TOOLS = f"{OWN}/tools"  # what is generated for toolchains
# Where installers put programs in the home, and what those need beside that folder.
COLLECTIONS = {
    **dict.fromkeys((".local/bin", ".cargo/bin", "go/bin", ".bun/bin", ".deno/bin", ".yarn/bin"), ()),
    **dict.fromkeys((".local/share/pnpm", ".dotnet/tools", ".cabal/bin", ".juliaup/bin", ".krew/bin"), ()),
    ".local/share/pnpm/bin": ("global", "store", ".tools"),
    ".volta/bin": ("tools", "layout.v3", "layout.v4"),
    ".ghcup/bin": ("ghc", "hls"),
    ".pixi/bin": ("envs",),
    ".config/composer/vendor/bin": (".",),
    ".composer/vendor/bin": (".",),
}
# Beneath a manager's folder: its installations, and its copies of what the user's other projects depend on.
INSTALLED = ("global/*", "envs/*", "tools/image/*/*")
STORED = ("store/*/files", "store/*/index")
MAX_SINGLES = 32  # programs granted one by one from a folder, as each is a mount


def is_system(folder: str) -> bool:
    """Whether the folder belongs to the distribution."""
    return within_any(folder, FOLDERS) and not within(folder, "/usr/local")


def is_windows(folder: str) -> bool:
    """WSL puts dozens of Windows' folders on PATH, which take seconds to look through."""
    return bool(re.match(r"/mnt/[a-z]/", folder)) and "microsoft" in os.uname().release.lower()


class Toolchains(Installations):
    """What a PATH needs inside."""

    def __init__(self, host: Host, home: str, untrusted: tuple[str, ...]) -> None:
        super().__init__(host, home, untrusted)
        self.path: list[tuple[str, str]] = []  # each entry as written, and where it leads, if anywhere
        self.collections: set[str] = set()  # folders of programs from many sources
        self.system_links: tuple[str, ...] = ()
        self.planted: set[str] = set()  # folders that only a link from an earlier run may have put on PATH

    def add_path_entry(self, entry: str, rustup_home: str, uv_pythons: str) -> None:
        host, found = self._host, self._host.trace(entry)
        self.path.append((entry, found.real if found.is_dir else ""))
        if not found.is_dir:
            return
        folder = found.real
        if not self._redirected(found):
            self.layout.add_links_to(host, found)
        if self._redirected(found) or self._leaves_a_project(found):
            self.planted.add(folder)
            return
        self._recognise(folder)
        if host.exists(f"{folder}/uv"):  # its cache is never on the workspace's mount, and it would warn
            self.env["UV_LINK_MODE"] = "copy"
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
        spellings = os.path.normpath(entry), folder
        known = next((name for name in COLLECTIONS for path in spellings if path.endswith(f"/{name}")), "")
        is_known = known and host.trace(f"{self._home}/{known}").real == folder
        if is_known or folder in ("/usr/local/bin", "/usr/local/sbin"):
            self._add_collection(folder, COLLECTIONS.get(known, ()))
        elif not (self._is_there(folder) or is_windows(folder)):
            self._add_compiled_programs(folder)

    def add_system_links(self, links: tuple[str, ...]) -> None:
        """Programs in /usr/bin that lead elsewhere, such as a JDK in /opt that is the default Java."""
        self.system_links = links
        for link in links:
            target = self._host.trace(link)
            if parent(target.real).endswith("/bin") and self._kind(parent(parent(target.real))):
                self._add_linked_program(link, target)

    def _add_collection(self, folder: str, beside: tuple[str, ...]) -> None:
        top = folder if folder.endswith("/pnpm") else parent(folder)
        closed = self._credentials_in(top, *INSTALLED) if beside or top == folder else []
        if top.endswith("/pnpm"):
            closed += [path for pattern in STORED for path in self._folders(top, pattern)]
        if not within_any(folder, FOLDERS):
            files = [it.path for it in self._host.entries(folder, MAX_ENTRIES) if not it.is_symlink()]
            closed += [path for path in files if is_script_with_secret(self._host, path)]
        self._grant_around(folder, closed, "installed programs")
        if any(within(path, folder) for path in closed):
            self.in_part.add(folder)
        for name in beside:
            self._grant_around(f"{top}/{name}", closed, "what installed programs need")
        if folder.endswith("/.volta/bin"):
            self.env["VOLTA_HOME"] = parent(folder)
        if folder == self._host.trace(f"{self._home}/.local/bin").real:
            self._add_user_packages()
        self._add_needs(folder)

    def _add_user_packages(self) -> None:
        """Packages from `pip install --user`. A .pth file in the sandbox's home points Python to them."""
        for entry in self._host.entries(self._host.trace(f"{self._home}/.local/lib").real, MAX_ENTRIES):
            packages = f"{self._home}/.local/lib/{entry.name}/site-packages"
            if re.fullmatch(r"python3\.\d+t?", entry.name) and self._host.trace(packages).is_dir:
                self._grant(packages, "Python's user packages")
                pointer = f"{TOOLS}/{entry.name}.pth"
                self.layout.files[pointer] = f"import site; site.addsitedir({packages!a})\n".encode()
                self.layout.home_links[f"{HOME}/.local/lib/{entry.name}/site-packages/outside.pth"] = pointer

    def _add_needs(self, folder: str) -> None:
        """What a folder's programs are links to, or are run by."""
        self.collections.add(folder)
        leads = set()
        for program in self._host.entries(folder, MAX_ENTRIES):
            if not program.is_symlink():
                leads.add(interpreter(program.path))
            elif (target := self._host.trace(program.path)).mode & 0o111:
                self._add_linked_program(program.path, target)
        for lead in sorted(leads - {""}):
            found = self._host.trace(parent(lead))
            if found.is_dir and not (self._redirected(found) or self._leaves_a_project(found)):
                self.layout.add_links_to(self._host, found)
                self._recognise(found.real)

    def _add_compiled_programs(self, folder: str) -> None:
        """For an unrecognised folder. Its scripts are left out: they may hold the user's passwords."""
        entries = self._host.entries(folder, MAX_ENTRIES)
        if len(entries) == MAX_ENTRIES:
            return
        # A program that needs libraries beside it is withheld: alone, it would fail and not say why.
        compiled = [
            entry.path
            for entry in entries
            if is_compiled(entry.path)
            and not installation_around(self._host, parent(self._host.trace(entry.path).real), self._home)
        ]
        if entries and len(compiled) == len(entries) and parent(folder) not in ("/", parent(self._home)):
            self._grant(folder, "compiled programs on PATH")
        singles = 0
        for entry in sorted(entries, key=lambda entry: entry.name):
            target = self._host.trace(entry.path) if entry.is_symlink() or entry.path in compiled else None
            if not (target and stat.S_ISREG(target.mode) and target.mode & 0o111) or self._redirected(target):
                continue
            may_grant = not self._leaves_a_project(target)
            if target.links and may_grant:
                self._recognise(parent(target.real))
            is_there = self._is_there(target.real)
            if is_there or (may_grant and entry.path in compiled and (singles := singles + 1) <= MAX_SINGLES):
                self._grant(entry.path, "a compiled program on PATH")
                self.in_part.add(folder)


def on_path(
    host: Host,
    path: str,
    home: str,
    untrusted: tuple[str, ...],
    rustup_home: str,
    uv_pythons: str,
    system_links: tuple[str, ...],
) -> Toolchains:
    found = Toolchains(host, home, untrusted)
    entries = path.split(":")[:MAX_ENTRIES] if path else []
    end = max((index + 1 for index, entry in enumerate(entries) if entry.startswith("/")), default=0)
    for entry in dict.fromkeys([*entries[:end], "/usr/local/bin", "/usr/bin", "/bin", *entries[end:]]):
        if entry.startswith("/"):
            found.add_path_entry(entry, rustup_home, uv_pythons)
        else:
            found.path.append((entry or ".", ""))
    found.add_system_links(system_links)
    # A manager finds the system's version by taking its shims off PATH, so both must spell them alike.
    spelled = {parent(real): parent(entry) for entry, real in found.path if entry.endswith("/shims")}
    for name, root in found.env.items():
        if root in spelled and host.trace(spelled[root]).real == root:
            found.env[name] = spelled[root]
    return found


def behind_venv(host: Host, venv: str, home: str, untrusted: tuple[str, ...]) -> Toolchains:
    found = Toolchains(host, home, untrusted)
    found.add_interpreter(venv)
    return found
