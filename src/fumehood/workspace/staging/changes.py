"""Compares what a workload left in its stage with the host's entries at the start. The stage is hostile."""

import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from fumehood.errors import SetupError
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.attributes import ACCESS_ACL
from fumehood.workspace.files.tree import FOLDER, READING, Entry, Found, closing, entry_of, open_beneath, walk
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.originals import Detail, Original, inode_of

MAX_TIME = (1 << 63) - 1  # nanoseconds, as a stored integer can hold
MAX_SAME_NAME = 1000  # removed files of one name that are compared with each new one
MAX_ATTRIBUTES = 256 << 20  # bytes, of all the changes' extended attributes


class Change(NamedTuple):
    path: str  # from the workspace
    old: Entry | None  # the host's, when the run began
    new: Entry | None  # with no identity, which would only tell how it was stored


class StageStart(NamedTuple):
    """How things stood when the run began. Hidden paths are in neither table."""

    manifest: Mapping[str, Entry]  # each folder before what is in it
    copies: Mapping[str, tuple[int, ...]]
    hidden: set[str]
    originals: Mapping[str, Original]  # of what was copied


class ChangeList(NamedTuple):
    changes: list[Change]  # sorted by path
    details: dict[str, Detail]  # for those that have any
    retimed: dict[str, tuple[int, int]]  # files that have only a new time: the old mtime, and the new


class TrueModes:
    """Opens up what the workload closed to its owner. The true mode is noted first, so no crash loses it."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "a+") as file:
            file.seek(0)
            notes = [line.split() for line in file]
        self.true = {int(note[0]): int(note[1]) for note in notes if note[2:] == ["."]}

    def open_up(self, found: Found) -> Entry:
        entry, inode = found.entry, found.status.st_ino
        needed = {"dir": 0o500, "file": 0o400}.get(entry.kind, 0)
        if entry.mode & needed != needed:
            self.true[inode] = entry.mode
            with open(self.path, "a") as file:
                file.write(f"\n{inode} {entry.mode} .")
            os.chmod(found.name, entry.mode | needed, dir_fd=found.folder)
        return entry._replace(mode=self.true.get(inode, entry.mode))


def find_changes(files: str, workspace: str, start: StageStart, notes: str, *, overlay: bool) -> ChangeList:
    """`files` is the overlay's upper layer, or the copy. `notes` is the file that keeps the true modes."""
    present, modes = set(), TrueModes(notes)
    replaced = set() if overlay else {""}  # nothing of the host's shows at or beneath these
    os.chmod(files, 0o700)
    with closing(os.open(files, FOLDER)) as top:
        comparison = _Comparison(workspace, start)
        for found in walk(top, start.hidden, live=False):
            path = found.path
            if overlay and is_whiteout(found.status):
                replaced.add(path)
                continue
            present.add(path)
            new = modes.open_up(found)
            is_open = overlay and new.kind == "dir" and path.rpartition("/")[0] not in replaced
            if not is_open or _is_opaque(top, path):
                replaced.add(path)
            if new.kind == "dir" or start.copies.get(path) != new.identity:
                comparison.add(found, new)
    for path, old in start.manifest.items():
        if path not in present and path in start.copies:
            replaced.add(path)
        if path in replaced or path.rpartition("/")[0] in replaced:
            replaced.add(path)
            if path not in present:
                comparison.add_removal(path, old)
    return comparison.listing()


class _Comparison:
    """Collects the entries that differ, and follows each ACL and owner to the file that should have it."""

    def __init__(self, workspace: str, start: StageStart) -> None:
        self.workspace, self.start = workspace, start
        self.changes: dict[str, Change] = {}
        self.details: dict[str, Detail] = {}
        self.retimed: dict[str, tuple[int, int]] = {}
        self.room = MAX_ATTRIBUTES
        self.with_acl_or_owner = {p: one for p, one in start.originals.items() if one.inode}
        self.by_inode = {one.inode: path for path, one in self.with_acl_or_owner.items()}
        self.by_status = {
            same[1:4]: path for path, same in start.copies.items() if self.with_acl_or_owner and same[2:]
        }
        self.moved: set[str] = set()  # where each copy was that has been found elsewhere
        self.new_files: dict[str, str] = {}  # new files, with their hashes

    def add(self, found: Found, new: Entry) -> None:
        path, old = found.path, self.start.manifest.get(found.path)
        original = self._original(path, old)
        detail, digest = Detail(original.digest, original.attributes), ""
        if new.kind in ("file", "dir"):
            with closing(os.open(found.name, READING, dir_fd=found.folder)) as fd:
                after = attributes.read(fd)
                source = self.by_inode.get(inode_of(fd)) if self.with_acl_or_owner else None
                source = source or self.by_status.get(new.identity[1:4])
                if new.kind == "file" and (
                    _alike(old, new) or (self.with_acl_or_owner and not (old or source))
                ):
                    digest = nofollow.content_hash(fd)
            if source and source != path:
                self.moved.add(source)
                detail = replace(detail, owner=self.start.originals.get(source, Original()).owner)
            elif not source and old and old.kind == new.kind:
                after = attributes.inherit(original.attributes, after)
            elif not source and digest:
                self.new_files[path] = digest
            detail = replace(detail, after=after)
        if old and _alike(old, new) and detail.after == detail.before:
            if new.kind != "file":
                return
            if digest == original.digest:
                if old.identity[3] != new.identity[3] and not gitfolder.is_inside(path):
                    time = max(-MAX_TIME, min(found.status.st_mtime_ns, MAX_TIME))
                    self.retimed[path] = old.identity[3], time
                return
        self.room -= sum(len(name) + len(value) for name, value in detail.after.items())
        if self.room < 0:
            raise SetupError("the staged files have too many extended attributes", "discard the run")
        self.changes[path], self.details[path] = Change(path, old, new._replace(identity=())), detail

    def add_removal(self, path: str, old: Entry) -> None:
        self.changes[path] = Change(path, old, None)
        if original := self.start.originals.get(path):
            self.details[path] = Detail(original.digest, original.attributes)

    def listing(self) -> ChangeList:
        self._restrict_new_files()
        details = {path: detail for path, detail in self.details.items() if detail != Detail()}
        return ChangeList([self.changes[path] for path in sorted(self.changes)], details, self.retimed)

    def _original(self, path: str, old: Entry | None) -> Original:
        known = self.start.originals.get(path)
        if old and old.kind in ("file", "dir") and not (known and (known.digest or old.kind == "dir")):
            now = read_original(self.workspace, path, old)
            return replace(known, digest=now.digest) if known else now
        return known or Original()

    def _restrict_new_files(self) -> None:
        """A file that was copied, or moved and rewritten, has lost its ACL but has the mask in its mode."""
        removed: dict[tuple[str, int], list[str]] = {}
        acls: dict[tuple[str, int], set[bytes]] = {}  # by the hash, or "" for any, and the mode
        for path, original in self.start.originals.items() if self.new_files else ():
            mode, change = self.start.manifest[path].mode, self.changes.get(path)
            is_gone = bool(change and not change.new) and path not in self.moved
            if original.digest and is_gone:
                removed.setdefault((os.path.basename(path), mode), []).append(path)
            if original.digest and (acl := original.attributes.get(ACCESS_ACL)):
                acls.setdefault(("" if is_gone else original.digest, mode), set()).add(acl)
        for path, digest in self.new_files.items():
            new, detail = self.changes[path].new, self.details[path]
            assert new
            if source := _most_alike(path, removed.get((os.path.basename(path), new.mode), [])):
                earlier = self.start.originals[source]
                after = attributes.inherit(earlier.attributes, detail.after)
                self.details[path] = replace(detail, after=after, owner=earlier.owner)
            elif ACCESS_ACL not in detail.after:
                for acl in acls.get(("", new.mode), set()) | acls.get((digest, new.mode), set()):
                    new = new._replace(mode=attributes.mode_without(acl, new.mode))
                self.changes[path] = self.changes[path]._replace(new=new)


def _most_alike(path: str, others: list[str]) -> str | None:
    """The one of `others` that shares the longest ending with `path`, or None for a tie."""
    names = path.split("/")
    for depth in range(2, len(names) + 1):
        if 1 < len(others) <= MAX_SAME_NAME:
            others = [other for other in others if other.split("/")[-depth:] == names[-depth:]]
    return others[0] if len(others) == 1 else None


def read_original(workspace: str, path: str, old: Entry, *, hashed: bool = True) -> Original:
    """From the host's entry. Its content counts only if it is still the one that the run began with."""
    digest = ""
    if old.kind == "file" and hashed:
        with suppress(OSError), closing(nofollow.open_file(workspace, path)) as fd:
            if entry_of(os.fstat(fd)).identity == old.identity:
                found = nofollow.content_hash(fd)
                digest = found if entry_of(os.fstat(fd)).identity == old.identity else ""
    with suppress(PermissionError):
        return Original(digest, attributes.read_beneath(workspace, path))
    return Original(digest)


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_opaque(folder: int) -> bool:
    """Whether the folder was removed and made again."""
    try:
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return False


def _is_opaque(top: int, path: str) -> bool:
    with closing(open_beneath(top, path, FOLDER)) as fd:
        return is_opaque(fd)


def _alike(old: Entry | None, new: Entry) -> bool:
    if not old or stat.S_IFMT(old.identity[0]) != stat.S_IFMT(new.identity[0]):
        return False
    return (old.mode, old.size, old.target) == (new.mode, new.size, new.target)
