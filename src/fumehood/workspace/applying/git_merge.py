"""Merges what a run and the host have each done in one git folder: objects, refs, reflogs and the index."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from fumehood.workspace.applying import git_objects
from fumehood.workspace.applying.updates import Update
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import Entry, ancestors, is_file, is_folder, walk
from fumehood.workspace.git import gitfolder, gitindex, gitrefs
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.git_start import outside_worktree
from fumehood.workspace.staging.stage import Stage


class Merged(NamedTuple):
    updates: dict[str, Update]
    conflicts: set[str]
    handled: set[str]  # the changes that these stand for; the others are compared file by file


def merge(stage: Stage, changes: Sequence[Change], hashes: Mapping[str, str]) -> Merged:
    groups: dict[str, dict[str, Change]] = {}
    for change in changes:
        folder, name = gitfolder.holding(change.path, stage.git_files)
        if folder:
            groups.setdefault(folder, {})[name] = change
    whole = Merged({}, set(), set())
    for folder, group in groups.items():
        is_gone_in_run = "HEAD" in group and not group["HEAD"].new
        if is_gone_in_run or not nofollow.look(stage.workspace, f"{folder}/HEAD"):
            continue  # one side has moved or removed the whole repository
        repository = _Repository(stage, folder, group, hashes)
        with suppress(ValueError):  # malformed git files are compared file by file
            repository.merge()
            whole.updates.update(repository.updates)
            whole.conflicts.update(f"{folder}/{name}" for name in repository.conflicts)
            whole.handled.update(f"{folder}/{name}" for name in repository.handled)
    return whole


class _Repository:
    """Names are paths within the git folder."""

    def __init__(
        self, stage: Stage, folder: str, changes: dict[str, Change], hashes: Mapping[str, str]
    ) -> None:
        self.stage, self.folder, self.changes, self.hashes = stage, folder, changes, hashes
        self.base = stage.git_files[folder]
        self.host = self._list_host_files()
        self.updates: dict[str, Update] = {}
        self.conflicts: set[str] = set()
        self.handled: set[str] = set()
        self.needed: set[bytes] = set()  # objects that the run's refs, reflogs and index name
        self.lost_objects = False

    def _list_host_files(self) -> dict[str, Entry]:
        """Before any content is read, so that a later write by the host shows as another identity."""
        with nofollow.folder(self.stage.workspace, self.folder) as at, nofollow.reopened(at) as top:
            found = walk(top, {"modules", "lfs"}, live=True)
            return {one.path: one.entry for one in found if not one.name.endswith(".lock")}

    def on_host(self, name: str) -> bytes | None:
        if not self._is_mergeable(self.host.get(name)):
            return None
        path = f"{self.folder}/{name}"
        with suppress(FileNotFoundError), open(nofollow.open_file(self.stage.workspace, path), "rb") as file:
            return file.read(gitfolder.MAX_FILE)
        return None

    def in_run(self, name: str) -> bytes | None:
        if not (change := self.changes.get(name)):
            return self.base.get(name)
        if not self._is_mergeable(change.new):
            return None
        return self.stage.read_new(change, gitfolder.MAX_FILE, self.hashes[change.path])

    def _is_mergeable(self, entry: Entry | None) -> bool:
        if entry and (entry.kind in ("link", "other") or entry.size > gitfolder.MAX_FILE):
            raise ValueError("it is no file of git's")
        return is_file(entry)

    def merge(self) -> None:
        for name, change in self.changes.items():
            if gitfolder.INDEX.fullmatch(name) and change.new and (name in self.host or name in self.base):
                self._merge_index(name)
        if self._host_is_idle():
            return
        moved = self._merge_refs()
        self._merge_reflogs(moved)
        self._merge_objects()

    def _host_is_idle(self) -> bool:
        """Whether the host left the history alone. If so, the run's git folder is taken as it is."""
        lead = f"{self.folder}/"
        began = {
            path[len(lead) :]: entry for path, entry in self.stage.manifest.items() if path.startswith(lead)
        }
        self.lost_objects = any(gitfolder.OBJECT.fullmatch(name) and name not in self.host for name in began)
        for name in began.keys() | self.host.keys():
            if began.get(name) != self.host.get(name) and gitfolder.is_history(name):
                if not gitfolder.INDEX.fullmatch(name):
                    return False
                if gitindex.changed(self._index(self.base.get, name), self._index(self.on_host, name)):
                    return False
        return not self._other_worktrees

    @cached_property
    def _other_worktrees(self) -> list[str]:
        named = [name for name in self.host if re.fullmatch("worktrees/[^/]+", name)]
        return [name for name in named if outside_worktree(self.stage.workspace, self.folder, name)]

    def _index(self, read: gitfolder.Read, name: str) -> gitindex.Index:
        return gitindex.read(read, name, self.base.get("config", b""))

    def _merge_index(self, name: str) -> None:
        """Needed even if the host left the index alone: the run's index has the copies' stat data."""
        base, run, host = (self._index(read, name) for read in (self.base.get, self.in_run, self.on_host))
        self.handled.add(name)
        self.handled.update(filter(gitfolder.SHARED_INDEX.fullmatch, self.changes))  # the result is not split
        for items in (changed := gitindex.changed(base, run)).values():
            self.needed.update(item.oid.hex().encode() for item in items if item.is_stored)
        merged = gitindex.merge(base, run, host)
        if merged is None or (changed and name.removesuffix("index") + "HEAD" not in self.host):
            self.conflicts.add(name)
        elif changed:
            # Git rereads files that are as new as the index ("racy git"), so the index keeps its time.
            self._put(
                name, gitindex.render(merged), self.host[name].identity[3] if name in self.host else None
            )

    def _refs(self, read: gitfolder.Read, names: set[str]) -> gitrefs.RefTable:
        """The loose ones first: git packs a ref before it removes the file."""
        ordered = sorted(filter(gitfolder.REF.fullmatch, names), reverse=True)
        return gitrefs.parse({n: content for n in ordered if (content := read(n)) is not None})

    def _merge_refs(self) -> dict[str, bool]:
        """Returns the refs that the run changed, and for each whether that change is taken."""
        self.handled.update(filter(gitfolder.REF.fullmatch, self.changes))
        base, host = self._refs(self.base.get, set(self.base)), self._refs(self.on_host, {*self.host})
        changed = gitrefs.changed(base, self._refs(self.in_run, {*self.base, *self.changes}))
        taken: dict[str, bytes | None] = {}
        for name, value in changed.items():
            if host.get(name) == base.get(name) and name not in self._checked_out:
                taken[name] = value
            elif host.get(name) != value and not name.startswith(("refs/remotes/", "refs/prefetch/")):
                self.conflicts.add(name)  # but where both fetched, the host's value is kept
        result = {name for name, value in (host | taken).items() if value is not None}
        folders = {above for name in result for above in ancestors(name)}
        deleted = {name for name, value in taken.items() if value is None}
        for name in sorted(taken, key=lambda name: name not in deleted):
            if (value := taken[name]) is None:
                self._remove(name)
            elif name in folders or not result.isdisjoint(ancestors(name)):
                self.conflicts.add(name)
            else:
                self._put(name, value + b"\n")
                self.needed.add(value)
        packed = self.on_host("packed-refs") or b""
        if deleted and (left := gitrefs.without(packed, deleted)) != packed:
            self._put("packed-refs", left)
        for name in filter(gitfolder.HEAD.fullmatch, self.changes):
            self._check_head(name, result, base)
        return {name: name in taken for name in changed}

    @cached_property
    def _checked_out(self) -> set[str]:
        """Branches that the run may not move: another worktree's, and any that the host has switched to."""
        found = set()
        for name in filter(gitfolder.HEAD.fullmatch, self.host):
            head = self.on_host(name) or b""
            if name.removesuffix("/HEAD") in self._other_worktrees or head not in (
                self.base.get(name),
                self.in_run(name),
            ):
                found.add(os.fsdecode(head.strip().removeprefix(b"ref: ")))
        return found

    def _check_head(self, name: str, result: set[str], base: gitrefs.RefTable) -> None:
        head = (self.in_run(name) or b"").strip()
        self.needed.add(head)
        branch = os.fsdecode(head.removeprefix(b"ref: "))
        if head.startswith(b"ref: ") and (branch in self._checked_out or branch in base.keys() - result):
            self.conflicts.add(name)

    def _merge_reflogs(self, moved: dict[str, bool]) -> None:
        reflogs = filter(gitfolder.REFLOG.fullmatch, self.changes)
        for name in sorted(reflogs, key=lambda name: is_file(self.changes[name].new)):  # removals first
            head = name.partition("logs")[0] + "HEAD"
            if head not in self.host or (head in self.changes and not self.changes[head].new):
                continue  # it comes or goes with its worktree
            self.handled.add(name)
            base, run, host = self.base.get(name), self.in_run(name), self.on_host(name)
            if run == base or not moved.get(name.removeprefix("logs/"), True):
                continue
            lines, named = gitrefs.merge_reflog(base or b"", run or b"", host or b"")
            self.needed.update(named)
            if run is None and (not lines or name.removeprefix("logs/") in moved):
                self._remove(name)
            elif lines != (host or b""):
                self._put(name, lines)

    def _merge_objects(self) -> None:
        """Nothing is removed, as the host may need it now. Summaries of the run's objects are left out."""
        for name, change in self.changes.items():
            if name.partition("/")[0] == "objects" and not name.endswith("alternates"):
                self.handled.add(name)
                if gitfolder.OBJECT.fullmatch(name) and change.new and change.new.kind == "file":
                    self._put_object(name, change.new, self.hashes[change.path])
            elif name == "worktrees" and not change.new:
                self.handled.add(name)
        needed = {oid for oid in self.needed if re.fullmatch(gitrefs.OID, oid)}
        if needed and self.lost_objects and not self.conflicts and not self._is_complete(needed):
            for name, entry, digest in git_objects.spare_objects(self.stage, self.folder, self.host):
                self._put_object(name, entry, digest)
            if not self._is_complete(needed):
                self.conflicts.add("objects")

    def _is_complete(self, needed: set[bytes]) -> bool:
        added = [path for path, update in self.updates.items() if update.digest]
        return git_objects.is_complete(self.stage, self.folder, added, needed)

    def _put_object(self, name: str, entry: Entry, digest: str) -> None:
        if name not in self.host:
            self._make_room(name)
            self._update(name, entry, digest=digest)

    def _put(self, name: str, content: bytes, time: int | None = None) -> None:
        self._make_room(name)
        there = self.host.get(name)
        if there and there.kind == "file":
            carried = attributes.read_beneath(self.stage.workspace, f"{self.folder}/{name}")
            self._update(name, there._replace(size=len(content)), carried, content=content, time=time)
        else:
            mode = self.host["HEAD"].mode & 0o666
            self._update(name, Entry("file", mode, len(content), None, ()), content=content, time=time)

    def _remove(self, name: str) -> None:
        if name in self.host and not is_folder(self.host[name]):
            self._update(name, None)

    def _make_room(self, name: str) -> None:
        """Git removes folders that fall empty, and leaves others behind where a ref's file now belongs."""
        for above in ancestors(name):
            if not is_folder(self.host.get(above)):
                if above in self.host and f"{self.folder}/{above}" not in self.updates:
                    self.conflicts.add(name)
                self._update(above, self.host["objects"]._replace(identity=()))
        for inner in self.host if is_folder(self.host.get(name)) else ():
            if inner.startswith(f"{name}/") and f"{self.folder}/{inner}" not in self.updates:
                self._update(inner, None) if is_folder(self.host[inner]) else self.conflicts.add(name)

    def _update(
        self,
        name: str,
        new: Entry | None,
        carried: attributes.Attributes | None = None,
        *,
        content: bytes | None = None,
        time: int | None = None,
        digest: str = "",
    ) -> None:
        path = f"{self.folder}/{name}"
        self.updates[path] = Update(path, self.host.get(name), new, carried, None, content, time, digest)
