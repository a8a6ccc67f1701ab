"""Tells other worktrees' work from the run's. They share one git folder, and may commit at any time."""

import os
import re
import zlib
from contextlib import suppress
from functools import cached_property

from fumehood.workspace.checkpoint.git_refs import MAX_REF, VALUE, text_of, value_of
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.files.host import within

THEIRS = "it may be another worktree's work"
# What the main worktree keeps to itself, in the folder that all share: see gitrepository-layout(5).
MAINS_OWN = re.compile(
    r"([A-Z_]+|index|next-index-.*|config\.worktree|logs/HEAD|info/sparse-checkout)(\.lock)?"
    r"|(rebase-merge|rebase-apply|sequencer|modules|refs/(bisect|worktree|rewritten))(/.*)?",
    re.DOTALL,
)
SWITCH = re.compile(r"\tcheckout: moving from (\S+) to (\S+)$", re.MULTILINE)
COMMIT = re.compile(r"^\w+ (\w+) [^\t\n]*\t(?!checkout|reset|\n)", re.MULTILINE)
TAG = re.compile(rb"tag \d+\0object ([0-9a-f]+)\n")
PEELED = re.compile(r"^(\w+) \S+\n\^(\w+)$", re.MULTILINE)
STASH = re.compile(r"\t(?:WIP on|On) (\S+):")


class Worktrees:
    """The worktrees of the repository in `folder`. Each is known by its own git folder."""

    def __init__(self, reversal: Reversal, scope: Scope, folder: str, is_foreign: bool) -> None:
        """`is_foreign`: the repository is a submodule of another worktree."""
        self.reversal, self.folder = reversal, folder
        self.trees = reversal.before, reversal.after, reversal.now
        self.ours = [os.fsdecode(path) for path in scope.git_folders]
        names = {name for tree in self.trees for name in tree.names.get(f"{folder}/worktrees", ())}
        self.others = {own for name in names if self._is_other(own := f"{folder}/worktrees/{name}")}
        is_linked = folder in self.ours[1:]
        if is_foreign or (is_linked and f"{folder}/index" in reversal.before.nodes):  # a bare one has none
            self.others.add(folder)
        self.own = self.ours[0] if is_linked else folder
        self.branches, self.commits = set[str](), set[str]()
        for other in self.others:
            self.branches.update(self.branch(other, index) for index in range(3))
            log = self._logged(f"{other}/logs/HEAD")
            self.branches.update(f"refs/heads/{name}" for pair in SWITCH.findall(log) for name in pair)
            self.commits.update(COMMIT.findall(log))
        if self.own not in self.others:
            self.commits.difference_update(COMMIT.findall(self._logged(f"{self.own}/logs/HEAD")))
            self.branches -= {self.branch(self.own, 0), self.branch(self.own, 1)} - self.in_use()

    def in_use(self) -> set[str]:
        """The branches that only other worktrees have checked out now."""
        return {self.branch(other, 2) for other in self.others} - {self.branch(self.own, 2)}

    def branch(self, worktree: str, tree: int) -> str:
        """What it has checked out before the run (0), after it (1) or now (2)."""
        return value_of(self.trees[tree], f"{worktree}/HEAD").removeprefix("ref: ")

    def owner(self, path: str) -> str | None:
        """The worktree that has this path of the git folder to itself."""
        name = path[len(self.folder) + 1 :]
        if name.startswith("worktrees/"):
            return "/".join([self.folder, *name.split("/")[:2]])
        return self.folder if MAINS_OWN.fullmatch(name) else None

    def is_theirs(self, ref: str, value: str | None) -> bool:
        """Whether the ref is another worktree's: its branch, push or stash, or a name for a commit of its."""
        if ref == "refs/stash":
            stashed_on = STASH.findall(self._logged(f"{self.folder}/logs/refs/stash"))
            return any(f"refs/heads/{name}" in self.branches for name in stashed_on)
        if ref in (self.branch(self.own, 0), self.branch(self.own, 1)):
            return ref in self.branches
        return (
            re.sub(r"^refs/remotes/[^/]+/", "refs/heads/", ref) in self.branches
            or self._peeled(value) in self.commits
        )

    def is_wrecked(self, worktree: str) -> bool:
        """Whether the worktree still exists, but has lost a git file that ordinary work never removes."""
        tree = self.tree_of(worktree)
        if worktree != self.folder and not (tree in self.reversal.before.names or os.path.isdir(tree)):
            return False  # `git worktree remove`
        return any(self.is_lost(f"{worktree}/{name}") for name in ("HEAD", "index", "commondir", "gitdir"))

    def is_lost(self, path: str) -> bool:
        """Whether a git file is gone, or holds what git would never write there."""
        before, _, now = self.trees
        if path not in before.nodes or path not in now.nodes:
            return path in before.nodes
        if path.endswith("/index"):
            return now.read(path, 4) != b"DIRC"
        if path.endswith(("/commondir", "/gitdir")):
            place = os.path.join(os.path.dirname(path), text_of(now, path, MAX_REF).strip() or "\0")
            return before.read(path) != now.read(path) and not os.path.exists(place)
        return path.endswith("/HEAD") and "/logs/" not in path and not VALUE.fullmatch(value_of(now, path))

    def tree_of(self, worktree: str) -> str:
        """Where a linked worktree's files are, or ""."""
        pointer = next(filter(None, (text_of(t, f"{worktree}/gitdir", MAX_REF) for t in self.trees)), "")
        return os.path.dirname(os.path.normpath(os.path.join(worktree, pointer.strip()))) if pointer else ""

    def _is_other(self, worktree: str) -> bool:
        before, after, _ = self.trees
        tree = self.tree_of(worktree)
        if worktree in self.ours:
            return False
        if worktree in before.names:  # of a repository in the workspace, one that is in it too is the run's
            return self.folder in self.ours or tree not in before.names
        if worktree in after.names and tree in after.names:
            return False
        return bool(tree) and os.path.isfile(f"{tree}/.git")

    def _peeled(self, value: str | None) -> str | None:
        """What an annotated tag names, if it is loose or a packed ref; anything else stands for itself."""
        after = self.trees[1]
        if not value or not self.commits:
            return value
        with suppress(zlib.error):
            loose = after.read(f"{self.folder}/objects/{value[:2]}/{value[2:]}", MAX_REF)
            if tag := TAG.match(zlib.decompressobj().decompress(loose, 128)):
                return tag[1].decode()
        return self._packed_tags.get(value, value)

    @cached_property
    def _packed_tags(self) -> dict[str, str]:
        return dict(PEELED.findall(text_of(self.trees[1], f"{self.folder}/packed-refs")))

    def _logged(self, path: str) -> str:
        """The lines that a reflog gained during the run."""
        earlier = set(text_of(self.trees[0], path).split("\n"))
        return "".join(
            f"{line}\n" for line in text_of(self.trees[1], path).split("\n") if line not in earlier
        )

    def spare_their_files(self, workspace: str) -> None:
        """Keeps the changes in other worktrees inside the workspace, unless one has lost its `.git`."""
        reversal = self.reversal
        for tree in map(self.tree_of, self.others):
            if tree != workspace and within(tree, workspace) and f"{tree}/.git" in reversal.now.nodes:
                theirs = {p for p in reversal.pending if within(p, tree) and not reversal.is_named(p, tree)}
                reversal.pending -= theirs
                if theirs:
                    reversal.kept[tree] = THEIRS
