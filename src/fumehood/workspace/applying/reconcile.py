"""Merges a run's changes with the host's later ones, path by path. Only a real clash is a conflict."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from fumehood.workspace.applying import git_merge, journal
from fumehood.workspace.applying.updates import Update, final_mode
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.attributes import ACCESS_ACL, Attributes
from fumehood.workspace.files.tree import MISSING, Entry, closing, is_folder
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.changes import Change, ChangeList
from fumehood.workspace.staging.config_changes import ConfigChanges
from fumehood.workspace.staging.originals import Detail
from fumehood.workspace.staging.stage import Stage

# Their tools check each entry against its source, and make it again. So either side's version will do.
CACHES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"))


class _Clash(Exception):
    pass


class Reconciliation:
    """`hashes` are of the staged files. It reads the host's files, and changes none."""

    def __init__(
        self,
        stage: Stage,
        changes: Sequence[Change],
        hashes: Mapping[str, str],
        listing: ChangeList | None = None,
    ) -> None:
        self.stage, self.top, self.changes, self.hashes = stage, stage.workspace, changes, hashes
        self.listing = listing or stage.listing()
        self.restored = journal.restored(stage.folder)
        merged = git_merge.merge(stage, changes, hashes)
        self.updates, clashes = merged.updates, merged.conflicts
        self.listed = {change.path for change in self.listing.changes}
        self.named = {change.path for change in changes}
        for change in changes:
            if change.path in merged.handled:
                continue
            try:
                if update := self._update(change):
                    self.updates[change.path] = update
                    clashes.update(self._added_by_host(update))
            except _Clash:
                if not self._is_disposable(change.path):
                    clashes.add(change.path)
                elif not change.new and (now := nofollow.entry(self.top, change.path)):
                    self.updates[change.path] = Update(change.path, now, None)
        self.conflicts = sorted(clashes)

    def _is_disposable(self, path: str) -> bool:
        name = gitfolder.holding(path, self.stage.git_files)[1]
        is_cache = self.stage.purpose == "staged" and not CACHES.isdisjoint(path.split("/"))
        return is_cache or bool(gitfolder.SCRATCH.fullmatch(name))

    def _update(self, change: Change) -> Update | None:
        """None if there is nothing left to do."""
        path, old, new = change
        now, detail = nofollow.entry(self.top, path), self.listing.details.get(path, Detail())
        update = Update(path, now, new, detail.after, detail.owner, digest=self.hashes.get(path, ""))
        if not now:
            above = os.path.dirname(path)
            if old and not new and not self._was_moved(change, detail):
                return None
            holder = (
                self.updates[above].new if above in self.updates else nofollow.entry(self.top, above or ".")
            )
            if old or not is_folder(holder):
                raise _Clash
            return update
        theirs = attributes.read_beneath(self.top, path)
        if now.kind == "file" and (keys := ConfigChanges.of(self.stage, change, update.digest)):
            with open(nofollow.open_file(self.top, path), "rb") as file:
                content = keys.merged(file.read(gitfolder.MAX_FILE))
            if content is None:
                raise _Clash
            return Update(path, now, now._replace(size=len(content), identity=()), theirs, None, content)
        if not (old and self._is_as_it_was(path, old, now, detail.digest)):
            if new and self._has_content(path, now, new, update.digest) and self._agrees(update, theirs):
                return None
            raise _Clash
        if new and new.kind == old.kind:
            mode, carried = _merged((old.mode, detail.before), (new.mode, detail.after), (now.mode, theirs))
            return update._replace(new=new._replace(mode=mode), attributes=carried)
        if now.mode != old.mode or (path in self.listing.details and theirs != detail.before):
            raise _Clash
        return update

    def _is_as_it_was(self, path: str, old: Entry, now: Entry, digest: str) -> bool:
        """In kind and content."""
        if old.identity == now.identity or self._has_content(path, now, old, digest):
            return True
        return self.restored.get(path) == journal.status_of(self.top, path)

    def _has_content(self, path: str, now: Entry, wanted: Entry, digest: str) -> bool:
        if (now.kind, now.size, now.target) != (wanted.kind, wanted.size, wanted.target):
            return False
        if now.kind == "file" and digest:
            with suppress(OSError), closing(nofollow.open_file(self.top, path)) as fd:
                return nofollow.content_hash(fd) == digest
        return now.kind in ("dir", "link")

    def _agrees(self, update: Update, theirs: Attributes) -> bool:
        """Both sides made the same thing. The host's mode is kept, but the execute bits must match."""
        assert update.old and update.new
        ours = update.attributes or {}
        same_mode = update.old.kind != "file" or not (update.old.mode ^ final_mode(update)) & 0o100
        return same_mode and all(theirs.get(name) == value for name, value in ours.items())

    def _was_moved(self, change: Change, detail: Detail) -> bool:
        """Whether the run moved a file that the host has removed, so that an apply would bring it back."""
        if not (change.old and change.old.size) or gitfolder.is_inside(change.path):
            return False
        return not self._added_by_run.isdisjoint((os.path.basename(change.path), detail.digest))

    @cached_property
    def _added_by_run(self) -> set[str]:
        """The name and the hash of each file that only the run has added."""
        added = [c.path for c in self.changes if c.new and c.new.kind == "file" and not c.old]
        added = [path for path in added if not nofollow.look(self.top, path)]
        return {key for path in added for key in (os.path.basename(path), self.hashes.get(path)) if key}

    def _added_by_host(self, update: Update) -> list[str]:
        """What the host has put in a folder that is to go."""
        if not is_folder(update.old) or is_folder(update.new):
            return []
        with suppress(*MISSING), nofollow.folder(self.top, update.path) as at:
            paths = [f"{update.path}/{name}" for name in nofollow.names(at)]
            return [path for path in paths if path not in self.named and not self._is_disposable(path)]
        return [update.path]

    def changed_since(self) -> list[str]:
        """The paths that the host has changed again since they were read here."""
        self.named |= self.updates.keys()
        found = []
        for path, update in self.updates.items():
            if nofollow.entry(self.top, path) != update.old:
                found.append(path)
            else:
                found += self._added_by_host(update)
        return sorted(found)


def _merged(
    base: tuple[int, Attributes], run: tuple[int, Attributes], host: tuple[int, Attributes]
) -> tuple[int, Attributes]:
    """Each attribute from the side that changed it. A mode and its ACL mean something only together."""

    def side(values: list[object]) -> tuple[int, Attributes]:
        if values[1] != values[0] and values[2] not in values[:2]:
            raise _Clash
        return host if values[1] == values[0] else run

    sides = (base, run, host)
    mode, with_acl = side([(mode, carried.get(ACCESS_ACL)) for mode, carried in sides])
    found = {}
    for name in sorted({*run[1], *host[1]}):
        source = with_acl if name == ACCESS_ACL else side([carried.get(name) for _, carried in sides])[1]
        if name in source:
            found[name] = source[name]
    return mode, found
