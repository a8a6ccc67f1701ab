"""Which versions of a file that the host runs need no review: those that it had in place, or approved."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from fumehood.errors import FumehoodError
from fumehood.ipc.plan import Project
from fumehood.workspace.files.host import Host, parent, within_any
from fumehood.workspace.files.versions import Version, digest
from fumehood.workspace.git import history
from fumehood.workspace.git.command import Git
from fumehood.workspace.git.discovery import repository_at
from fumehood.workspace.git.history import Blob, History
from fumehood.workspace.git.tracked import object_id, tracked
from fumehood.workspace.project import ledger
from fumehood.workspace.sensitive import host_run


class Trust:
    """`tips` has each repository's branches as the run found them. `catch_up` notes other runs' commits."""

    def __init__(
        self,
        state: str,
        git: Git,
        project: Project,
        tips: Mapping[str, list[str]],
        catch_up: Callable[[], object],
    ) -> None:
        self._state, self._git, self._project = state, git, project
        self._tips, self._catch_up = tips, catch_up
        self._histories: dict[str, History | None] = {}

    def allows(self, path: str, version: Version | None) -> bool:
        """For None, whether the file may go: it is one that a branch lacks, and git has dropped it."""
        if version and ledger.has(self._state, "approved", path, digest(version)):
            return True
        top = parent(path)
        while top != "/" and not os.path.lexists(f"{top}/.git"):
            top = parent(top)
        repository = repository_at(Host(), top)  # which may be a worktree that the run has added
        if repository is None or "/.git/" in path[len(top) :] + "/":
            return False
        try:
            if not (past := self._history(repository.common_dir)):
                return False
            name = path[len(repository.top) + 1 :]
            if version:
                return self._has(
                    past, name, (version.git_mode, object_id("blob", version.content, len(past.tips[0])))
                )
            found = past.versions(name, past.tips)
            return (
                None in found
                and len(found) > 1
                and not tracked(self._git, repository.git_dir, repository.top, [path])
            )
        except FumehoodError:
            return False

    def note_commits(self, common_dirs: Iterable[str], since: int) -> None:
        """What a run has committed since that time must not pass for the user's own in a later run."""
        tops = {found.common_dir: found.top for found in self._project.repositories}
        for folder in common_dirs:
            old = self._tips.get(folder, [])
            try:
                changed = {*history.branch_tips(self._git, folder), *history.moved_since(folder, since)}
            except (FumehoodError, OSError, OverflowError):  # then any commit there may be the run's
                if os.path.lexists(folder):
                    ledger.add(self._state, "unreviewed", folder)
                continue
            changed.difference_update(old)
            try:
                counts = partial(self._is_run_by_host, tops.get(folder, ""))
                for name, blob in (
                    history.committed(self._git, folder, changed, old, counts) if changed else ()
                ):
                    past = self._history(folder)
                    if not (past and self._has(past, name, blob)):
                        ledger.add(self._state, "unreviewed", name, blob[1])
            except (FumehoodError, OSError, OverflowError):
                for tip in changed:  # too many commits, or unreadable ones that may be readable later
                    ledger.add(self._state, "unreviewed", tip)

    def _is_run_by_host(self, top: str, name: str) -> bool:
        named = self._project.named
        return bool(host_run.reason(f"/{name}") or (named and within_any(f"{top}/{name}", named)))

    def _has(self, past: History, name: str, blob: Blob) -> bool:
        if ledger.has(self._state, "unreviewed", name, blob[1]):
            return False
        return blob in past.versions(name, past.tips) or blob in past.versions(name, past.commits)

    def _history(self, folder: str) -> History | None:
        if folder not in self._histories:
            self._catch_up()
            past = History(self._git, folder, self._tips[folder]) if self._tips.get(folder) else None
            is_doubtful = past and any(
                ledger.has(self._state, "unreviewed", name) for name in (folder, *past.commits)
            )
            self._histories[folder] = None if is_doubtful else past
        return self._histories[folder]
