"""A stage's changes for a reader: a patch, a summary, and one hash that covers them all."""

import hashlib
import io
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from fumehood.errors import FumehoodError
from fumehood.workspace.applying import ignored_paths
from fumehood.workspace.applying.reconcile import Reconciliation
from fumehood.workspace.applying.updates import final_mode
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import Entry, ancestors, closing, is_folder
from fumehood.workspace.git import patch
from fumehood.workspace.git.patch import Side
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.config_changes import ConfigChanges
from fumehood.workspace.staging.originals import Detail
from fumehood.workspace.staging.selection import Paths, require_whole_repositories, select
from fumehood.workspace.staging.stage import Stage

MAX_NAMED = 5  # places, in the line on ignored files
MAX_DEPTH = 200  # folders, one within another
MAX_CONTROLS = 1024 * 1024  # of the files that the host runs, shown, in all
GIT_OBJECT = re.compile(  # loose, packed or LFS, or a folder that holds some
    r"((?:.*/)?\.git/(?:modules/.+/)?(?:lfs/)?objects)/"
    r"(?:[0-9a-f]{2}(?:/[0-9a-f]{2})?(?:/[0-9a-f]{38,64})?|pack/pack-[0-9a-f]+\.[a-z]+)"
)


def printable(text: str) -> str:
    """On one line, with control and invisible characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else c.encode("unicode_escape").decode() for c in text)


class Diff:
    def __init__(self, stage: Stage, paths: Paths | None = None) -> None:
        """With `paths`, it covers the changes there, and `rest` has the others."""
        self.stage, self.paths = stage, paths
        self.listing = stage.listing()
        every = self.listing.changes
        self.changes: Sequence[Change] = every if paths is None else select(stage.workspace, every, paths)
        chosen = {change.path for change in self.changes}
        self.rest = [change for change in every if change.path not in chosen]
        require_whole_repositories(self.changes, self.rest, stage.git_files)
        self.folded: set[str] = set()
        self.hashes: dict[str, str] = {}
        digest = hashlib.sha256(b"fumehood diff 1\n")
        for change in self.changes:
            if change.path.count("/") > MAX_DEPTH:
                raise FumehoodError(
                    f"{change.path[:80]}... is more than {MAX_DEPTH} folders deep", "discard these changes"
                )
            if change.new and change.new.kind == "file":
                with closing(stage.open_new(change)) as fd:
                    if os.fstat(fd).st_size != change.new.size:
                        message = f"the staged copy of {change.path} is damaged, perhaps by a crash"
                        raise FumehoodError(message, "discard these changes, and run again")
                    self.hashes[change.path] = nofollow.content_hash(fd)
            row: list[object] = [change.path, described(change.old), described(change.new)]
            row.append(self.hashes.get(change.path))
            row += [[name.hex(), value.hex()] for name, value in sorted(self._detail(change).after.items())]
            digest.update(json.dumps(row).encode() + b"\n")
        self.hash = f"sha256:{digest.hexdigest()}"

    @cached_property
    def conflicts(self) -> list[str]:
        return Reconciliation(self.stage, self.changes, self.hashes, self.listing).conflicts

    def _detail(self, change: Change) -> Detail:
        return self.listing.details.get(change.path, Detail())

    def fold_ignored(self, needs_review: Callable[[Change], bool]) -> None:
        """Takes what git ignores out of the patch, and makes it one line of the summary."""
        ignored = ignored_paths.ignored_changes(self.stage, self.listing.changes)
        shown = {c.path for c in self.changes if c.path not in ignored or needs_review(c)}
        shown |= {above for path in shown for above in ancestors(path)}
        self.folded = {change.path for change in self.changes} - shown

    def patch(self, binary: bool = True) -> Iterator[bytes]:
        """From the host's files as they are now."""
        for change in self.changes:
            if not why_not_in_patch(change) and change.path not in self.folded:
                with ExitStack() as stack:
                    yield from patch.file_patch(change.path, *self._sides(change, stack), binary)

    def rows(self, is_control: Callable[[Change], bool]) -> list[dict[str, Any]]:
        """One for each change. `note` says what the patch cannot."""
        holders = {os.path.dirname(change.path) for change in self.changes}
        changed, rows, room = set(self.conflicts), [], MAX_CONTROLS
        for change in self.changes:
            old, new, control, detail = change.old, change.new, is_control(change), self._detail(change)
            row: dict[str, Any] = {
                "path": change.path,
                "status": "added" if not old else "deleted" if not new else "modified",
                "old": described(old),
                "new": described(new),
                "note": why_not_in_patch(change) or _remark(change, change.path in holders),
                "host_changed": change.path in changed,
                "git_control": control,
                "ignored": change.path in self.folded,
                "attributes": attributes.differences(detail.before, detail.after) if new else [],
            }
            if keys := ConfigChanges.of(self.stage, change, self.hashes.get(change.path, "")):
                row["content"], row["content_cut"] = keys.lines(), False
            elif control and new and new.kind == "file":
                content = self.stage.read_new(change, room)
                room -= len(content)
                row["content"] = content.decode(errors="backslashreplace")
                row["content_cut"] = len(content) < new.size
            rows.append(row)
        return rows

    def summary(self, rows: list[dict[str, Any]]) -> str:
        """Safe for a terminal. What the host runs comes last and in full, where it cannot scroll away."""
        lines = self._folded_line()
        if count := len(self.listing.retimed) * (not self.rest):
            lines.append(f"retimed  {count} file{'s' * (count != 1)} with the same content and a new time")
        listed, objects = _without_objects([row for row in rows if not row["ignored"]])
        lines += objects
        for row in sorted(listed, key=lambda row: row["git_control"]):
            old, new = row["old"], row["new"]
            entry = new or old
            name = row["path"] + {"dir": "/", "link": f" -> {entry['target']}"}.get(entry["kind"], "")
            notes = ["the host runs it"] * row["git_control"] + [row["note"]] * bool(row["note"])
            if old and new and old["kind"] != new["kind"]:
                notes.append(f"was a {old['kind']}")
            elif old and new and old["mode"] != new["mode"]:
                notes.append(f"mode {old['mode']} to {new['mode']}")
            notes += row["attributes"]
            lines.append(f"{row['status']:<9}{name}" + (f"  ({'; '.join(notes)})" if notes else ""))
            if row.get("content"):
                lines += [f"    | {line}" for line in row["content"].removesuffix("\n").split("\n")]
            if row.get("content_cut"):
                lines.append(f"    NOT SHOWN IN FULL: files that the host runs exceed {MAX_CONTROLS} bytes")
        lines += [f"conflict {path} has changed on the host since the run began" for path in self.conflicts]
        counts = ", ".join(
            f"{n} {status}" for status, n in sorted(Counter(r["status"] for r in rows).items())
        )
        lines += [f"{counts or 'no changes'} in {self.stage.workspace}", f"hash {self.hash}"]
        return "\n".join(map(printable, lines))

    def _folded_line(self) -> list[str]:
        if not self.folded:
            return []
        tops = Counter(
            os.path.basename(next((a for a in reversed([*ancestors(path)]) if a in self.folded), path))
            for path in sorted(self.folded)
        )
        names = [name[:60] for name, _ in tops.most_common(MAX_NAMED)] + ["..."] * (len(tops) > MAX_NAMED)
        count = f"{len(self.folded)} path{'s' * (len(self.folded) != 1)}"
        return [f"ignored  {count} that git ignores ({', '.join(names)}); `diff --ignored` shows them"]

    def _sides(self, change: Change, stack: ExitStack) -> tuple[Side | None, Side | None]:
        def side(mode: int, target: str | None, opener: Callable[[], int]) -> Side:
            if target is not None:
                return Side(patch.LINK, len(raw := os.fsencode(target)), io.BytesIO(raw))
            file = stack.enter_context(open(opener(), "rb"))  # noqa: SIM115
            return Side(0o100755 if mode & 0o100 else 0o100644, os.fstat(file.fileno()).st_size, file)

        old = new = None
        there = nofollow.look(self.stage.workspace, change.path)
        # A path that the run never saw may be a hidden file of the host's.
        if change.old and there and stat.S_IFMT(there[0].st_mode) in (stat.S_IFREG, stat.S_IFLNK):
            old = side(
                there[0].st_mode, there[1], lambda: nofollow.open_file(self.stage.workspace, change.path)
            )
        if change.new and change.new.kind in ("file", "link"):
            new = side(change.new.mode, change.new.target, lambda: self.stage.open_new(change))
        return old, new


def _without_objects(rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[str]]:
    """The other rows, and lines that count git's objects. Git never rewrites one, so that stays in view."""
    others, counts = [], Counter[tuple[str, str]]()
    for row in rows:
        kind, found = (row["new"] or row["old"])["kind"], GIT_OBJECT.fullmatch(row["path"])
        if not found or row["git_control"] or row["status"] == "modified" or kind not in ("file", "dir"):
            others.append(row)
        elif kind == "file":
            counts[found[1], row["status"]] += 1
    return others, [
        f"{status:<9}{folder}/  ({count:,} file{'s' * (count != 1)})"
        for (folder, status), count in sorted(counts.items())
    ]


def why_not_in_patch(change: Change) -> str:
    """Why the patch has nothing on this path, if it has not."""
    entries = [entry for entry in (change.old, change.new) if entry]
    if change.new and change.new.kind == "other":
        return "a special file, which cannot be applied"
    if not patch.git_accepts(change.path, any(entry.kind == "link" for entry in entries)):
        return "not in the patch"
    if any(entry.size > patch.MAX_FILE for entry in entries):
        return "too large for the patch"
    return ""


def _remark(change: Change, holds_changes: bool) -> str:
    old, new = change.old, change.new
    if new and new.kind != "link" and stat.S_IMODE(new.mode) != final_mode(change):
        return "set-ID and sticky bits will be dropped"
    if is_folder(old) != is_folder(new) and not holds_changes:
        return "empty folder, not in the patch"
    if new and new.kind != "link" and not old and stat.S_IMODE(new.mode) not in (0o644, 0o755):
        return f"mode {stat.S_IMODE(new.mode):04o}"
    return ""


def described(entry: Entry | None) -> dict[str, Any] | None:
    if entry is None:
        return None
    size = entry.size if entry.kind == "file" else None
    return {
        "kind": entry.kind,
        "mode": f"{stat.S_IMODE(entry.mode):04o}",
        "size": size,
        "target": entry.target,
    }
