"""The steps that add the workspace, grants, git, toolchains and home to one plan."""

import os
import stat
import sys

import msgspec

import fumehood
from fumehood.errors import PolicyError
from fumehood.ipc.plan import EPHEMERAL_WORKSPACE, HOME, Mount, MountKind
from fumehood.planner import git, grants, toolchains
from fumehood.planner.layout import Layout, check_text
from fumehood.planner.masks import Masks
from fumehood.workspace.files.host import Host, Trace, parent, within, within_any
from fumehood.workspace.git import discovery

# What Fumehood's own processes load, outside any sandbox, and some of it only late in a run.
INSTALLATION = tuple(
    dict.fromkeys(
        (sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(msgspec.__file__)), *fumehood.__path__)
    )
)


class PlanDraft:
    """One plan while it is being put together."""

    def __init__(
        self, host: Host, cwd: str, env: dict[str, str], workspace: str | None, state: str, mode: str
    ) -> None:
        self.host, self.cwd, self.env, self.layout = host, cwd, env, Layout()
        self.home = grants.caller_home(env)
        real_home = found.real if (found := self.host.trace(self.home)).mode else self.home
        self.homes = (real_home, grants.account_home(os.geteuid()))
        found = self.host.trace(self._absolute(state))
        self.state = Trace(found.real if found.mode else os.path.realpath(state), found.links, stat.S_IFDIR)
        self.staged = mode == "staged"
        self.kind: MountKind = "write" if mode == "workspace-write" or self.staged else "read"
        self.given = workspace
        self.workspace: Trace | None = None
        self.untrusted: tuple[str, ...] = ()  # where an earlier run could have left anything
        self.named: dict[str, Trace] = {}  # the policy's grants, by their spelling
        self.opened: set[str] = set()  # write entries with no symlink on the way
        self.hints: list[str] = []
        self.top = ""  # of the repository that the workspace is in
        self.tops: list[str] = []  # folders that may be the top of a repository
        self.inside = EPHEMERAL_WORKSPACE
        if mode != "ephemeral":
            self.workspace = grants.resolve_workspace(self.host, self.start(), self.state.real, self.homes)
            self.inside = self.workspace.real

    def start(self) -> str:
        return self._absolute(self.given if self.given is not None else ".")

    def is_staged(self, path: str) -> bool:
        return self.staged and within(path, self.inside)

    def split(self, entry: str) -> tuple[str, str]:
        return grants.split_entry(entry, "" if entry.startswith(("/", "~/")) else self.start(), self.home)

    def add_grants(self, read: tuple[str, ...], write: tuple[str, ...]) -> None:
        host, layout = self.host, self.layout
        wanted: list[tuple[MountKind, str, str, Trace]] = []
        if self.workspace:
            wanted.append((self.kind, "the workspace", self.start(), self.workspace))
        elif not layout.has_image:
            layout.mounts[self.inside] = Mount("scratch", self.inside, why="an empty workspace")
        lists: dict[MountKind, tuple[str, ...]] = {"read": read, "write": write}
        for kind, entries in lists.items():
            for entry in entries:
                path, what = "/".join(self.split(entry)), f"filesystem.{kind}"
                self.named[path] = found = grants.resolve(host, what, path, self.state.real)
                if found.real == self.inside and not self.workspace:
                    raise PolicyError(
                        f"{what} {path!r} is where the empty workspace goes", "grant a part of it"
                    )
                if kind == "write" and not any(within(link, self.inside) for link in found.links):
                    self.opened.add(found.real)
                if kind == "write" and self.is_staged(found.real):
                    layout.notes.append(
                        f"{found.real!r} is in the workspace, so writes to it are staged too."
                    )
                wanted.append((kind, what, path, found))
        places = {found.real for kind, _, _, found in wanted if kind == "write"}
        if self.given is not None or not all(entry.startswith(("/", "~")) for entry in (*read, *write)):
            found = host.trace(self.start())
            if found.mode and not within(self.homes[0], found.real):  # the home is never a workspace
                places.add(found.real)
        self.untrusted = tuple(sorted(places))
        # Outer grants come first, and at one path write comes before read.
        for kind, what, path, found in sorted(wanted, key=lambda item: (item[3].real, item[0] == "read")):
            grants.check_not_redirected(what, path, found, self.untrusted)
            below = layout.under(found.real)
            # A staged workspace is a mount of its own, even inside a write grant. So is a socket, which
            # only a grant by name opens.
            apart = (self.staged and found.real == self.inside) or stat.S_ISSOCK(found.mode)
            if below and ((below.kind == kind and not apart) or below.target == found.real):
                layout.add_links_to(host, found)
            else:
                layout.grant(host, kind, found, what)
            if kind == "write" and found.is_dir:
                self.tops.append(found.real)

    def add_git(self) -> list[str]:
        """Grant the workspace's git folder. Returns the git folders of the workspace and the write grants."""
        host, layout = self.host, self.layout
        kind: MountKind = "read" if self.staged else self.kind  # of a git folder outside the workspace
        if self.workspace and (top := git.add_repository(host, layout, self.inside, self.homes, kind)):
            self.top = top
            self.tops.append(top)
            if self.staged and not all(map(layout.writable, discovery.folders_of(host, top))):
                layout.notes.append(
                    "The git folder is outside the staged workspace and read-only: commit after `apply`."
                )
        self.tops = list(dict.fromkeys(self.tops))
        folders = [folder for top in self.tops for folder in discovery.folders_of(host, top)]
        folders += [top for top in self.tops if top.endswith(".git") and host.exists(f"{top}/HEAD")]
        return [folder for folder in dict.fromkeys(folders) if layout.visible(folder)]

    def add_toolchains(self, system_links: tuple[str, ...]) -> toolchains.Toolchains:
        env, home = self.env, self.homes[0]
        rustup = self._absolute(env.get("RUSTUP_HOME") or f"{home}/.rustup")
        data = env.get("XDG_DATA_HOME") or f"{home}/.local/share"
        pythons = self._absolute(env.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python")
        tools = self.host.cached(
            toolchains.on_path, env.get("PATH", ""), home, self.untrusted, rustup, pythons, system_links
        )
        self.layout.add_missing(tools.layout)
        if self.workspace and self.host.lstat(venv := f"{self.inside}/.venv"):
            self.layout.add_missing(
                self.host.cached(toolchains.behind_venv, venv, home, self.untrusted).layout
            )
        return tools

    def add_default_masks(self, masks: Masks, sources: tuple[str, ...], events: str | None) -> None:
        host = self.host
        masks.add("hide", self.state, "Fumehood's state")
        for source in sources:
            masks.add("protect", host.trace(self._absolute(source)), "the policy in use")
        if events:
            found = host.trace(self._absolute(events))
            grants.check_not_redirected("the events file", events, found, self.untrusted)
            if found.mode and self.layout.writable(found.real):
                masks.add("protect", found, "the events file")
        for path in INSTALLATION:
            found = host.trace(path)
            if (
                found.mode
                and self.layout.writable(found.real)
                and not within_any(found.real, self.opened & set(map(os.path.realpath, INSTALLATION)))
            ):
                masks.add("protect", found, "Fumehood's own code")
                self.hints.append(
                    f"{found.real} is read-only, because Fumehood itself runs from it; "
                    f"install Fumehood elsewhere, or add --write {found.real}"
                )

    def add_var_tmp(self) -> None:
        layout = self.layout
        if not (layout.has_image or layout.visible("/var/tmp")):
            layout.mounts["/var/tmp"] = Mount("scratch", "/var/tmp", why="temporary files")

    def add_home(self, name: str | None, inside: str = HOME) -> None:
        layout = self.layout
        if name is not None:
            source = f"{self.state.real}/homes/{name}"
            if parent(os.path.normpath(source)) != f"{self.state.real}/homes" or "/" in name:
                raise PolicyError(f"{name!r} cannot name a home", remedy="use letters, digits and dashes")
            check_text(source)
            layout.mounts[HOME] = Mount("write", HOME, source, True, f"the home named {name}")
            return
        for path, found in self.named.items():
            path = os.path.normpath(path)
            for home in (self.home, self.homes[0]):
                if path.startswith(home + "/") and home != inside and layout.visible(found.real):
                    layout.links[inside.rstrip("/") + path[len(home) :]] = found.real

    def _absolute(self, path: str) -> str:
        """Unlike os.path.abspath, this leaves `..` for the host to resolve."""
        if not path or "\0" in path:
            raise PolicyError(f"{path!r} is not a path", remedy="name a file or folder")
        if path.startswith("/"):
            return path
        if not self.cwd:
            raise PolicyError("the current folder no longer exists", remedy="change to one that does")
        return self.cwd if path == "." else f"{self.cwd}/{path}"
