"""Lists changes in words. Ignored files, git's objects and its housekeeping each take one line."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from fumehood.workspace.checkpoint import git
from fumehood.workspace.checkpoint.git_refs import is_ref
from fumehood.workspace.checkpoint.report import Row, shared_heading
from fumehood.workspace.files.wording import first_few

AS_DONE = {"added": "added", "deleted": "deleted", "modified": "modified"}
AS_UNDO = {"added": "restore", "deleted": "remove", "modified": "revert"}
NOT_CHECKED = "not checked, and cannot be restored"
WHY_LEFT_OUT = {
    "too deep": "nested too deeply",
    "changing": "written to while it was read",
    "outside": "writable, but outside the workspace",
}


def lines_by_author(rows: Sequence[Row], refs: Sequence[Row], verbs: Mapping[str, str]) -> Iterator[str]:
    """What another run may have changed comes last, under a heading."""
    own, shared = (
        [[row for row in group if bool(row["shared_with"]) == is_shared] for group in (rows, refs)]
        for is_shared in (False, True)
    )
    yield from change_lines(own[0], own[1], verbs)
    if lines := list(change_lines(shared[0], shared[1], verbs)):
        yield shared_heading(shared[0] + shared[1])
        yield from (f"  {line}" for line in lines)


def change_lines(rows: Sequence[Row], refs: Sequence[Row], verbs: Mapping[str, str]) -> Iterator[str]:
    ignored, bulk = [], Counter[tuple[str, str]]()
    for row in rows:
        if row.get("ignored"):
            ignored.append(row["path"])
        elif not row["git"]:
            yield _line(row, verbs)
    for row in rows:
        if row["git"] and not row.get("ignored"):
            name, entry = git.local_name(row["path"], row["git"]), row["new"] or row["old"]
            if git.OBJECTS.fullmatch(name) and entry["kind"] != "dir":
                bulk[row["git"], verbs[row["status"]]] += 1
            elif not _is_routine(name, row):
                yield _line(row, verbs)
    for row in refs:
        values = " -> ".join(_short(row[side]) for side in ("old", "new") if row[side] is not None)
        yield f"{verbs[row['status']]:<9}{row['path']}  ({'; '.join(filter(None, (values, row['note'])))})"
    for (folder, verb), count in sorted(bulk.items()):
        yield f"{verb:<9}{folder}/objects/  ({count:,} file{'s' * (count != 1)})"
    if ignored:
        held = set(ignored)
        outermost = [path for path in ignored if os.path.dirname(path) not in held]
        verb = verbs[next(row["status"] for row in rows if row.get("ignored"))]
        yield f"{verb:<9}{len(ignored):,} that git ignores: {first_few(outermost)}"


def totals(rows: Sequence[Row], verbs: Mapping[str, str], left_out: Sequence[Row]) -> str:
    shared = {row["git"] or row["path"] for row in rows if row["shared_with"] and verbs is AS_DONE}
    rows = [row for row in rows if (row["git"] or row["path"]) not in shared]
    counts = Counter(verbs[row["status"]] for row in rows if not row["git"])
    words = [f"{count:,} {'to ' * (verbs is AS_UNDO)}{verb}" for verb, count in sorted(counts.items())]
    words += ["changes in git's own files"] * any(row["git"] for row in rows)
    words += [f"{len(shared):,} that another run may have changed"] * bool(shared)
    if count := len(lost_rows(left_out)):
        words.append(f"{count:,} that cannot be brought back")
    words = words or ["no changes to what the checkpoint covers" if left_out else "no changes"]
    if count := len(unchecked_rows(left_out)):
        words.append(f"{count:,} not checked")
    return ", ".join(words)


def unchecked_rows(left_out: Sequence[Row]) -> list[Row]:
    """Folders and outside paths, in which the run may have changed anything."""
    unknown = (row for row in left_out if row["status"] is None)
    return [row for row in unknown if row["path"].endswith("/") or row["reason"] == "outside"]


def names_of(rows: Sequence[Row]) -> str:
    """Caches come last."""
    paths = (row["path"] for row in rows)
    return first_few(sorted(paths, key=lambda path: (path.endswith("__pycache__/"), path.count("/"))))


def lost_rows(left_out: Sequence[Row]) -> list[Row]:
    return [row for row in left_out if row["status"] in ("deleted", "modified")]


def left_out_lines(rows: Sequence[Row]) -> Iterator[str]:
    """What is known to be lost comes last, and in full."""
    lost, unchecked = lost_rows(rows), unchecked_rows(rows)
    named = {row["path"] for row in lost + unchecked}
    others = [row for row in rows if row["path"] not in named]
    for words, group in (("left out of the checkpoint", others), (NOT_CHECKED, unchecked)):
        for reason in dict.fromkeys(row["reason"] for row in group):
            names = names_of([row for row in group if row["reason"] == reason])
            yield f"{words} ({WHY_LEFT_OUT.get(reason, reason)}): {names}"
    for row in lost:
        why = WHY_LEFT_OUT.get(row["reason"], row["reason"])
        yield f"cannot be brought back: {row['path']} was {row['status']}, and is left out ({why})"


def _is_routine(name: str, row: Row) -> bool:
    """Refs are listed by their values instead."""
    is_folder = all(entry is None or entry["kind"] == "dir" for entry in (row["old"], row["new"]))
    if is_folder or name.endswith("/alternates"):
        return is_folder and row["status"] != "modified"
    is_sample = name.startswith("hooks/") and name.endswith(".sample")
    return is_sample or is_ref(name) or name == "packed-refs" or bool(git.HOUSEKEEPING.fullmatch(name))


def _short(value: str) -> str:
    return value[:100] if value.startswith("ref: ") else value[:12]


def _line(row: Row, verbs: Mapping[str, str]) -> str:
    old, new = row["old"], row["new"]
    entry, notes = new or old, [row["note"]] if row.get("note") else []
    if old and new and (old["kind"], old["mode"]) != (new["kind"], new["mode"]):
        part = "mode" if old["kind"] == new["kind"] else "kind"
        notes.append(f"{part} {old[part]} to {new[part]}")
    ending = "/" if entry["kind"] == "dir" else f" -> {entry['target']}" if entry["kind"] == "link" else ""
    return f"{verbs[row['status']]:<9}{row['path']}{ending}" + (f"  ({'; '.join(notes)})" if notes else "")
