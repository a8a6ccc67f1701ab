"""Decides what a scan leaves out. A run cannot hide its changes from the later scans by ignoring them."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from fumehood.errors import SetupError
from fumehood.ipc.plan import GitAccess
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.ignore import Ignores
from fumehood.workspace.checkpoint.record import Checkpoint, Scope
from fumehood.workspace.checkpoint.snapshot import Node, Snapshot, Tree, is_folder, load_listing
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.host import lineage
from fumehood.workspace.files.tool_folders import CACHES, DEPENDENCIES, MARKS
from fumehood.workspace.files.tree import walk

MAX_ENTRIES = 1_000_000  # bounds the memory and the time of a scan
SMALL_BYTES = 10 << 20  # an ignored file or folder that is larger is left out
SMALL_ENTRIES = 1000  # of such a folder, at any depth; counting this many takes a few milliseconds
OR_WITHOUT = "or run with --no-checkpoint (in a policy, filesystem.checkpoint = false)"


class IgnoreRules(NamedTuple):
    """The ignore rules that hold in a folder."""

    ignores: Ignores
    trusted: bool = True  # no ignore file that bears on the folder has been written since the run began


class Coverage:
    """For the scan before a run. With `access`, git runs in a parser process."""

    def __init__(self, blobs: Blobs, scope: Scope, access: GitAccess | None = None) -> None:
        self.blobs, self.scope, self.access = blobs, scope, access
        self.workspace, self.top = os.fsdecode(scope.workspace), os.fsdecode(scope.top)
        self.git_folders = set(map(os.fsdecode, scope.git_folders))
        self.roots = set(map(os.fsdecode, scope.roots))
        self.trees: list[Ignores] = []
        self.small: set[str] = set()  # ignored folders that are covered, and the folders in them
        self.expected: dict[str, bool] = {}  # whether git ignored each of these at the last scan
        self._guesses: list[tuple[str, bool]] = []  # each path, and whether it is a folder

    def rules_in(
        self, folder: str, at: int, names: list[str], above: IgnoreRules | None
    ) -> IgnoreRules | None:
        """None in a git folder, where nothing is ignored."""
        if folder.endswith("/.git") or folder in self.git_folders:
            return None
        if above is None and folder not in self.roots:
            return None
        if ".git" in names:
            above = self._rules(folder, f"{folder}/.git", folder)
        elif above is None:
            above = self._rules(self.top or folder, self.top and f"{self.top}/.git", folder)
        if ".gitignore" in names and above.trusted and self._is_rewritten(".gitignore", at):
            return above._replace(trusted=False)
        return above

    def leaves_out(self, path: str, status: os.stat_result, rules: IgnoreRules | None) -> bool:
        """Asked of folders, and of large files."""
        if rules is None or path.endswith("/.git") or not self._is_ignored(path, status, rules):
            return False
        if not stat.S_ISDIR(status.st_mode):
            return True
        if path not in self.small:
            self.small |= folders_if_small(path)
        return path not in self.small

    def _is_ignored(self, path: str, status: os.stat_result, rules: IgnoreRules) -> bool:
        if path.rpartition("/")[0] in self.small:  # git names only the outermost
            return True
        if path in self.expected and rules.ignores is self.trees[0]:  # guess, and check with git later
            rules.ignores.ask()
            self._guesses.append((path, stat.S_ISDIR(status.st_mode)))
            return self.expected[path]
        return rules.ignores.found.has(path, stat.S_ISDIR(status.st_mode))

    def confirm(self) -> bool:
        """Whether git agrees with what was `expected`. If not, the walk must be made again."""
        guesses, expected, self._guesses, self.expected = self._guesses, self.expected, [], {}
        if all(self.trees[0].found.has(path, is_dir) == expected[path] for path, is_dir in guesses):
            return True
        self.trees.clear()
        self.small.clear()
        return False

    def has_room(self, folder: str, entries: int) -> bool:
        if entries > MAX_ENTRIES:
            raise SetupError(
                f"cannot take a checkpoint: {self.workspace} has more than {MAX_ENTRIES:,} files",
                f"add large folders to .gitignore, choose a smaller workspace, {OR_WITHOUT}",
            )
        return True

    def note(self, folder: bytes, listing: str | None, names: list[str], rules: IgnoreRules | None) -> None:
        """Told of each folder, with its listing if the cache had it."""

    def ignored(self) -> Iterator[str]:
        return (path for ignores in self.trees if ignores.listing for path in ignores.found.paths)

    def _rules(self, top: str, git_folder: str, within: str) -> IgnoreRules:
        self.trees.append(ignores := Ignores(self.blobs, self.scope, self.access, top, git_folder, within))
        folders = self.git_folders if top == self.top else {git_folder}
        is_rewritten = any(self._is_rewritten(f"{folder}/info/exclude") for folder in folders)
        return IgnoreRules(ignores, not is_rewritten)

    def _is_rewritten(self, path: str, at: int | None = None) -> bool:
        return False


class LaterCoverage(Coverage):
    """For the scans after a run began: what the `earlier` snapshots covered, or left out, stays so."""

    def __init__(
        self, blobs: Blobs, record: Checkpoint, *earlier: Snapshot, access: GitAccess | None = None
    ) -> None:
        super().__init__(blobs, record.scope, access)
        self.started, self.earlier = record.started, earlier
        self.small = {os.fsdecode(path) for snapshot in earlier for path in snapshot.small}

    def leaves_out(self, path: str, status: os.stat_result, rules: IgnoreRules | None) -> bool:
        key = os.fsencode(path)
        for snapshot in self.earlier:
            if key in snapshot.folders:
                return False
            if snapshot.left_out.get(key) == "ignored":
                return True
        if self._displaces(path):
            return False
        node = Node.of(status)
        if (node.inode, node.mtime) in self._left_out_identities:  # moved: this is the only copy
            return True
        return rules is not None and rules.trusted and super().leaves_out(path, status, rules)

    def has_room(self, folder: str, entries: int) -> bool:
        return entries <= 2 * MAX_ENTRIES or os.fsencode(folder) in self.earlier[0].folders

    def note(self, folder: bytes, listing: str | None, names: list[str], rules: IgnoreRules | None) -> None:
        """`diff` needs to know which new files are ignored."""
        earlier = self.earlier[0].folders.get(folder)
        if not rules or rules.ignores.listing or (listing and listing == earlier):
            return
        # A parser process takes time to start, and a run that only edits files needs none.
        if not (self.access and earlier and load_listing(self.blobs, earlier).keys() >= set(names)):
            rules.ignores.found  # noqa: B018

    def _displaces(self, path: str) -> bool:
        """Whether the path is at or beneath the place of a stored file, so that undo must move it away."""
        folders = self.earlier[0].folders
        for place in lineage(path):
            above, _, name = place.rpartition("/")
            if digest := folders.get(os.fsencode(above)):
                old = load_listing(self.blobs, digest).get(name)
                return old is not None and not is_folder(old)
        return False

    @cached_property
    def _left_out_identities(self) -> set[tuple[int, int]]:
        before = self.earlier[0]
        tree = Tree(self.blobs, before, {path.rpartition(b"/")[0] for path in before.left_out})
        nodes = (tree.unlisted.get(path) or tree.nodes[path] for path in tree.left_out)
        return {(node.inode, node.mtime) for node in nodes}

    def _is_rewritten(self, path: str, at: int | None = None) -> bool:
        with suppress(OSError):
            return os.lstat(path, dir_fd=at).st_ctime_ns >= self.started
        return False


def folders_if_small(path: str) -> set[str]:
    """An ignored folder and those within it, if it is small and no tool can fill it again. Otherwise none."""
    folders, skip, size = {path}, set[str](), 0
    above, name = os.path.split(path)
    try:
        with nofollow.folder(above) as at:
            if is_filled_by_tool(at, name):
                return set()
            for count, found in enumerate(walk(at, skip, live=True, start=name), 1):
                size += found.entry.size
                if count > SMALL_ENTRIES or size > SMALL_BYTES:
                    return set()
                if found.entry.kind != "dir":
                    continue
                if is_filled_by_tool(found.folder, found.name):
                    skip.add(found.path)
                else:
                    folders.add(f"{above}/{found.path}")
    except OSError:  # it is being replaced, or lies in a closed folder
        return set()
    return folders


def is_filled_by_tool(at: int, name: str) -> bool:
    """Whether the folder holds dependencies or a cache."""
    if name in CACHES or name in DEPENDENCIES:
        return True
    return any(os.access(f"{name}/{mark}", os.F_OK, dir_fd=at, follow_symlinks=False) for mark in MARKS)
