"""Finds the staged changes that git ignores, which `diff` lists in one line.

A path counts only if the host and the run both ignore it and neither tracks it. So nothing that a run
writes, whether a .gitignore or an index, takes a change out of sight.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import ancestors, is_file, is_folder
from fumehood.workspace.git import gitfolder, gitindex, ignored
from fumehood.workspace.git.command import Git
from fumehood.workspace.staging import records
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import Stage

MAX_RULES = 1 << 20  # bytes read of one .gitignore


def ignored_changes(stage: Stage, changes: Sequence[Change]) -> set[str]:
    """Worked out once, so that applying the run's .gitignore does not fold away what is left."""
    if stage.purpose != "staged":
        return set()
    if (known := records.load_if_there(f"{stage.folder}/ignored", list[bytes])) is not None:
        return set(map(os.fsdecode, known))
    # Not a special file, or what changes its kind.
    plain = [c for c in changes if {e.kind for e in (c.old, c.new) if e} in ({"file"}, {"dir"}, {"link"})]
    by_git_name = {c.path + "/" * is_folder(c.new or c.old): c.path for c in plain}
    names = ignored.ignored(Git(stage.untrusted), stage.workspace, by_git_name)
    by_path, found = {change.path: change for change in changes}, set[str]()
    for top, given in ignored.by_repository(stage.workspace, names):
        with suppress(ValueError):  # the run's index cannot be read
            still = _ignored_in_run(stage, top, set(given), by_path) - _tracked_in_run(stage, by_path)
            found.update(by_git_name[given[name]] for name in still if name in given)
    with suppress(OSError):
        records.save(f"{stage.folder}/ignored", sorted(map(os.fsencode, found)))
    return found


def _ignored_in_run(stage: Stage, top: str, names: set[str], changes: Mapping[str, Change]) -> set[str]:
    folders = {"", *(above for name in names for above in ancestors(name.rstrip("/")))}
    rules = {os.path.join(folder, ".gitignore") for folder in folders}
    staged = {name: changes.get(os.path.relpath(f"{top}/{name}", stage.workspace)) for name in rules}
    if not any(staged.values()):
        return names
    with tempfile.TemporaryDirectory(dir=stage.folder) as scratch:
        for name, change in staged.items():
            if change and not is_file(change.new):
                continue
            with (
                suppress(OSError),
                open(stage.open_new(change) if change else nofollow.open_file(top, name), "rb") as source,
            ):
                content = source.read(MAX_RULES) or b""
                os.makedirs(os.path.dirname(f"{scratch}/{name}"), exist_ok=True)
                with open(f"{scratch}/{name}", "wb") as file:
                    file.write(content)
        return ignored.matching(Git(stage.untrusted), top, names, rules_from=scratch)


def _tracked_in_run(stage: Stage, changes: Mapping[str, Change]) -> set[str]:
    """What any index that the run changed lists: `git add -f` brings a file back into view."""

    def read(folder: str, name: str) -> bytes | None:
        if not (change := changes.get(f"{folder}/{name}")):
            return stage.git_files[folder].get(name)
        return stage.read_new(change, gitfolder.MAX_FILE) if is_file(change.new) else None

    found = set[str]()
    for path, change in changes.items():
        folder, name = gitfolder.holding(path, stage.git_files)
        if change.new and gitfolder.INDEX.fullmatch(name):
            index = gitindex.read(partial(read, folder), name, stage.git_files[folder].get("config", b""))
            found.update(os.fsdecode(item.name) for item in index.items)
    return found
