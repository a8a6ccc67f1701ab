"""Takes a run back in git folders, by what their files mean. Objects are added, and never removed."""

import os
import re

from fumehood.workspace.checkpoint.git_queries import same_index
from fumehood.workspace.checkpoint.git_refs import VALUE, Refs, is_ref, text_of, with_content, write_refs
from fumehood.workspace.checkpoint.git_worktrees import THEIRS, Worktrees
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.reversal import Reversal
from fumehood.workspace.checkpoint.snapshot import Tree, is_file, is_folder, same
from fumehood.workspace.files.host import lineage, nearest

# These are paths from a git folder, or from a linked worktree's own.
OBJECTS = re.compile(
    r"(lfs/)?objects/(?!info/|pack/multi-pack-index|(.*/)?tmp_).*|sharedindex\.\w+", re.DOTALL
)
# Git rewrites these as it goes, and none of them is anyone's work.
HOUSEKEEPING = re.compile(
    r"(ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|COMMIT_EDITMSG|gc\.log|gc\.pid|info/refs|.*\.lock)"
    r"|(logs(?!/refs/stash$)|objects(?=/)|rr-cache|lfs)(/.*)?",
    re.DOTALL,
)
SECTION = re.compile(r"^(?=[ \t]*\[)", re.MULTILINE)
BRANCH_SECTION = re.compile(r'\s*\[branch "(.*)"\]')


def repositories(*trees: Tree) -> set[str]:
    """The git folders, with those of submodules, and without those of linked worktrees."""
    return {
        folder
        for tree in trees
        for folder, names in tree.names.items()
        if folder.endswith("/.git") or ("HEAD" in names and "objects" in names and "refs" in names)
    }


def repository_of(path: str, folders: set[str]) -> str | None:
    """The innermost of the `folders` that holds the path."""
    return nearest(path.rpartition("/")[0], folders) or None


def local_name(path: str, folder: str) -> str:
    return re.sub(r"^worktrees/[^/]+/", "", path[len(folder) + 1 :])


def reverse_git(reversal: Reversal, scope: Scope) -> None:
    """Decides each pending path that is in a git folder."""
    folders = repositories(reversal.before, reversal.after)
    inside: dict[str, set[str]] = {}
    for path in reversal.changed:
        if folder := repository_of(path, folders):
            inside.setdefault(folder, set()).add(path)
    shared = {os.fsdecode(path) for path in scope.git_folders[-1:]} & folders
    found: dict[str, Worktrees] = {}
    for folder in sorted(
        {*shared, *inside, *(f for inner in inside for f in lineage(inner) if f in folders)}
    ):
        outer = found.get(repository_of(folder, folders) or "")
        is_foreign = outer is not None and outer.owner(folder) in outer.others
        worktrees = found[folder] = Worktrees(reversal, scope, folder, is_foreign)
        worktrees.spare_their_files(os.fsdecode(scope.workspace))
        if paths := inside.get(folder):
            repository = _Repository(reversal, scope, worktrees)
            if folder not in reversal.before.names and reversal.is_selected(folder) and not is_foreign:
                repository.remove(folders)
            else:
                repository.reverse(paths & reversal.pending)
            reversal.pending -= paths


class _Repository:
    def __init__(self, reversal: Reversal, scope: Scope, worktrees: Worktrees) -> None:
        self.reversal, self.scope, self.worktrees, self.folder = reversal, scope, worktrees, worktrees.folder
        self.old, self.new, self.now = (Refs(tree, self.folder) for tree in worktrees.trees)

    def remove(self, folders: set[str]) -> None:
        """Removes a repository that the run made, unless someone has worked in it since."""
        reversal, folder = self.reversal, self.folder
        if self.worktrees.others:
            reversal.kept[folder] = "other worktrees use it"
            return
        if folder not in reversal.now.names:
            return
        paths = {*reversal.after.beneath(folder), *reversal.now.beneath(folder)}
        reversal.conflicts.update(f"{folder}/{name}" for name in self.new.differences(self.now))
        for path in paths - folders:
            if repository_of(path, folders) != folder:
                continue
            name, nodes = local_name(path, folder), (reversal.after.nodes.get(path), reversal.current(path))
            if not (
                same(*nodes)
                or all(node is None or is_folder(node) for node in nodes)
                or HOUSEKEEPING.fullmatch(name)
                or is_ref(name)
                or name == "packed-refs"
                or (name == "index" and self._same_index(path, reversal.after, reversal.now))
            ):
                reversal.conflicts.add(path)
            reversal.put(path, None)

    def reverse(self, paths: set[str]) -> None:
        reversal, decided = self.reversal, len(self.reversal.targets)
        self._reverse_refs()
        for path in paths:
            owner = self.worktrees.owner(path)
            beneath = path if owner == self.folder else owner
            if owner in self.worktrees.others and not reversal.is_named(path, beneath or path):
                self._repair(path, owner)
            else:
                self._reverse_path(path)
        self._keep_head_valid()
        if len(reversal.targets) > decided:
            self._restore_objects()

    def _reverse_refs(self) -> None:
        reversal, wanted = self.reversal, dict(self.now.values)
        for name in self.old.differences(self.new):
            path = f"{self.folder}/{name}"
            old, new, now = (refs.values.get(name) for refs in (self.old, self.new, self.now))
            if now == old or not reversal.is_selected(path):
                continue
            if self._is_theirs(name):
                reversal.kept[path] = THEIRS
            elif now != new:
                reversal.conflicts.add(path)
            else:
                reversal.refs[path] = now, old
                wanted.pop(name) if old is None else wanted.update({name: old})
        write_refs(reversal, self.folder, self.old, self.now, wanted)

    def _is_theirs(self, ref: str) -> bool:
        """Whether another worktree owns the ref. A lost ref is always restored: that overwrites nothing."""
        path = f"{self.folder}/{ref}"
        return (
            bool(self.worktrees.others and VALUE.fullmatch(self.now.values.get(ref, "")))
            and not self.reversal.is_named(path, f"{self.folder}/refs")
            and (
                self.worktrees.owner(path) in self.worktrees.others
                or self.worktrees.is_theirs(ref, self.new.values.get(ref))
            )
        )

    def _reverse_path(self, path: str) -> None:
        reversal, name = self.reversal, path[len(self.folder) + 1 :]
        local, old, new = (
            local_name(path, self.folder),
            *(t.nodes.get(path) for t in self.worktrees.trees[:2]),
        )
        if is_ref(name) or name == "packed-refs":
            if reversal.targets.get(path) is None and (is_folder(old) or (not old and is_folder(new))):
                reversal.take_back(path, if_untouched=True)
        elif OBJECTS.fullmatch(local):
            if old or not is_file(new):
                reversal.take_back(path, if_untouched=True)
        elif local.endswith(".lock"):  # one that the run left behind; never one that some git holds now
            if not old and new and (now := reversal.current(path)) and now.identity == new.identity:
                reversal.put(path, None)
        elif name.startswith("logs/refs/") and reversal.current(path) and self._is_theirs(name[5:]):
            return
        elif name.startswith("reftable/") and self.worktrees.others:
            self._repair(path, self.folder, is_wrecked=self.worktrees.is_lost(f"{self.folder}/reftable"))
        elif local == "index":
            self._reverse_index(path)
        elif name == "config" and self.worktrees.others and is_file(old) and is_file(new):
            self._reverse_config(path)
        else:
            reversal.take_back(path, if_untouched=bool(HOUSEKEEPING.fullmatch(local)))

    def _reverse_index(self, path: str) -> None:
        reversal = self.reversal
        before, after, now = self.worktrees.trees
        if self._same_index(path, before, after) or self._same_index(path, before, now):
            return
        if self._same_index(path, after, now):
            reversal.put(path, before.nodes.get(path))
        else:
            reversal.conflicts.add(path)

    def _reverse_config(self, path: str) -> None:
        """Keeps the sections of other worktrees' branches, which `git push -u` writes."""

        def is_theirs(section: str) -> bool:
            found = BRANCH_SECTION.match(section)
            return found is not None and f"refs/heads/{found[1]}" in self.worktrees.branches

        reversal = self.reversal
        sections = [SECTION.split(text_of(tree, path)) for tree in self.worktrees.trees]
        old, new, now = ("".join(s for s in found if not is_theirs(s)) for found in sections)
        old_theirs, _, theirs = ("".join(filter(is_theirs, found)) for found in sections)
        if theirs == old_theirs or not theirs:
            reversal.take_back(path)
        elif old != new and now == new:
            reversal.put(path, with_content(reversal, reversal.before.nodes[path], old + theirs, like=path))
        elif old not in (new, now):
            reversal.conflicts.add(path)

    def _repair(self, path: str, worktree: str, is_wrecked: bool | None = None) -> None:
        """In another worktree's files: brings back modes, and what it cannot do without."""
        reversal, worktrees = self.reversal, self.worktrees
        old, new = reversal.before.nodes.get(path), reversal.after.nodes.get(path)
        only_mode = old and new and (old.digest, old.target) == (new.digest, new.target)
        if only_mode or (worktrees.is_lost(path) and (is_wrecked or worktrees.is_wrecked(worktree))):
            reversal.take_back(path, if_untouched=True)
        elif worktree != self.folder:
            reversal.kept[worktree] = THEIRS
        elif not HOUSEKEEPING.fullmatch(path[len(worktree) + 1 :]):
            reversal.kept[path] = THEIRS

    def _keep_head_valid(self) -> None:
        """The host may since have checked out a branch that the run made, or, elsewhere, the one it left."""
        head, worktrees = f"{self.worktrees.own}/HEAD", self.worktrees
        branch = worktrees.branch(worktrees.own, 2)
        goes = self.reversal.refs.get(f"{self.folder}/{branch}", (None, ""))[1] is None
        if goes and head not in self.reversal.targets and branch != worktrees.branch(worktrees.own, 0):
            self.reversal.conflicts.add(head)
        earlier = worktrees.branch(worktrees.own, 0)
        if head in self.reversal.targets and earlier.startswith("refs/") and earlier in worktrees.in_use():
            self.reversal.conflicts.add(head)

    def _restore_objects(self) -> None:
        """`git gc` may since have pruned what the earlier refs and index need."""
        reversal = self.reversal
        for path in reversal.before.beneath(self.folder):
            node = reversal.before.nodes.get(path)
            is_missing = node and node.digest and not reversal.current(path)
            if (
                is_missing
                and OBJECTS.fullmatch(local_name(path, self.folder))
                and not path.endswith(".bitmap")
            ):
                reversal.put(path, node)

    def _same_index(self, path: str, one: Tree, other: Tree) -> bool:
        return same_index(self.scope, path, one, other)
