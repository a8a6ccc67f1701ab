"""When a sandbox has ended: finds what it left in the workspace for the host to run."""

import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress

from fumehood.ipc.plan import CONFIGS, IN_INFO, Project
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import Host, parent, within_any
from fumehood.workspace.files.versions import Stamp, Version
from fumehood.workspace.git import discovery
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import Parser, ParserError, ask
from fumehood.workspace.project import search
from fumehood.workspace.project.copies import HeldChange
from fumehood.workspace.sensitive import host_run

MAX_FILES = 1_000_000  # in one folder that the host runs


def is_stock_hook(path: str, version: Version | None) -> bool:
    """One that git-lfs installs by itself."""
    if version and parent(path).endswith("/hooks") and b"git-lfs" in version.content:
        with suppress(ParserError):
            return ask(calls.IsLfsHook(version.content))
    return False


@contextmanager
def opened_up(roots: tuple[str, ...], state: str) -> Iterator[list[str]]:
    """Makes searchable, for a while, the folders that a run made unreadable. Gives those that stay so."""
    modes: dict[str, int] = {}
    try:
        while True:
            closed = [folder for root in roots for folder in search.matches(Host(), root, state).closed]
            if not (fresh := [folder for folder in closed if folder not in modes]):
                break
            for folder in fresh:
                modes[folder] = stat.S_IMODE(os.lstat(folder).st_mode)
                with suppress(OSError):
                    os.chmod(folder, modes[folder] | 0o500)
        yield closed
    finally:
        for folder, mode in reversed(modes.items()):
            with suppress(OSError):
                os.chmod(folder, mode)


class Sweep:
    """`is_live` says where the run could write the host's files. `untouched` has stamps to pass over."""

    def __init__(
        self,
        project: Project,
        state: str,
        is_live: Callable[[str], bool],
        allows: Callable[[str, Version | None], bool],
        untouched: Container[Stamp],
    ) -> None:
        self._project, self._allows, self._untouched = project, allows, untouched
        self._is_on_host = is_live
        self._found = search.by_name(Host(), project.roots, state)
        self._host = Host()
        searched = [folder for folder in self._found.git_dirs if within_any(folder, project.roots)]
        self._git_dirs = dict.fromkeys([*project.git_dirs, *searched])
        self._old_git_dirs, self._old_links = set(project.git_dirs), set(project.links)

    def _is_live(self, path: str) -> bool:
        return self._is_on_host(path) and not within_any(path, self._project.unguarded)

    def fill_copied_configs(self, private: str) -> None:
        """A repository that was copied inside has a symlink to a private config. This puts the file there."""
        for folder in self._git_dirs.keys() - self._old_git_dirs:
            with suppress(OSError):
                above, name = os.path.split(os.readlink(path := f"{folder}/config"))
                if above == CONFIGS and self._is_live(path):
                    versions.replace(path, versions.read(f"{private}/{name}"))
                elif (above, name) == ("info", IN_INFO) and self._is_live(path):
                    versions.replace(path, versions.read(f"{folder}/info/{name}"))
                    versions.replace(f"{folder}/info/{name}", None)

    def new_repositories(self) -> list[str]:
        fresh = self._git_dirs.keys() - self._old_git_dirs
        return [
            folder for folder in fresh if all(os.path.isfile(f"{folder}/{n}") for n in ("HEAD", "config"))
        ]

    def findings(self) -> Iterator[HeldChange]:
        todo = [*self._found.paths, *self._project.named, *(f"{top}/.git" for top in self._found.tops)]
        for folder in self._git_dirs:
            todo += [
                f"{folder}/{name}" for name in (*host_run.IN_A_GIT_FOLDER, *host_run.CONFIGS, host_run.TODO)
            ]
        seen = set()
        for path in todo:
            found = self._host.trace(path)
            new_links = [link for link in found.links if link not in self._old_links and self._is_live(link)]
            # What an unreviewed link leads to is an ordinary file, once the link has gone.
            place = next((link for link in new_links if not self._allows(link, versions.read(link))), None)
            if place is None and found.mode and self._is_live(found.real):
                if path.endswith("/.git") and found.is_dir:
                    continue
                place = found.real
            if place is None or place in seen:
                continue
            seen.add(place)
            if place == found.real and found.is_dir:
                todo += versions.stamps_beneath(place, MAX_FILES) if place not in self._project.roots else ()
            elif versions.stamp(place) not in self._untouched and (held := self._judge(path, place)):
                yield held

    def _judge(self, path: str, place: str) -> HeldChange | None:
        folder, name = os.path.split(path)
        try:
            if stat.S_ISREG(mode := os.lstat(place).st_mode) and not mode & 0o400:
                os.chmod(place, stat.S_IMODE(mode) | 0o400)
            version = versions.read(place)
        except OSError:  # another user's file, or one that the host has just removed
            return HeldChange(place, place) if os.path.lexists(place) else None
        if version is None or (name.endswith(".sample") and folder.endswith("/hooks")):
            return None
        if stat.S_ISLNK(version.mode):
            return HeldChange(place, place)
        try:
            return self._judge_content(path, place, version)
        except ParserError:
            return HeldChange(place, place)

    def _judge_content(self, path: str, place: str, version: Version) -> HeldChange | None:
        folder, name = os.path.split(path)
        picks = None
        if name == ".git":
            is_harmless = discovery.git_folder(self._host, folder).real in self._git_dirs and version.is_whole
        elif name == "commondir":
            is_harmless = version.content == b"../..\n" and parent(parent(folder)) in self._git_dirs
        elif path.endswith(host_run.TODO):
            picks = ask(calls.WithoutCommands(version.content)) if version.is_whole else None
            is_harmless = picks == version.content
        else:
            is_harmless = is_stock_hook(place, version)
        if is_harmless or self._allows(place, version):
            return None
        if picks is not None:
            return HeldChange(place, place, version._replace(content=picks))
        if name in host_run.CONFIGS and folder in self._git_dirs:
            return self._judge_config(folder, name, place, version)
        return HeldChange(place, place)

    def _judge_config(self, folder: str, name: str, place: str, version: Version) -> HeldChange | None:
        """The host keeps the settings that need no review."""
        is_new = name == "config" or folder not in self._old_git_dirs
        with Parser() as parser:
            judged = parser.ask(calls.JudgeNewConfig(version.content * version.is_whole, is_new))
            named = parser.ask(
                calls.CoreWorktree([self._host.read(f"{folder}/{n}") for n in host_run.CONFIGS])
            )
        top = discovery.worktree_of(self._host, folder, None if named is None else os.fsdecode(named))
        # A submodule's git folder and its working tree point to each other.
        is_a_pair = top in self._found.tops and discovery.git_folder(self._host, top).real == folder
        left = Version(version.mode, judged.with_worktree if is_a_pair else judged.harmless)
        # Only what git itself would write can be shown as a list of keys.
        base = left.content if judged.is_plain and version.is_whole else None
        return None if left == version else HeldChange(place, place, left, base)
