"""Which versions of a file that the host runs need no review: those that it had in place, or approved."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from os import fsencode

from fumehood.ipc.plan import GitAccess, Project
from fumehood.workspace.files.host import Host, parent
from fumehood.workspace.files.versions import Version, digest
from fumehood.workspace.git.branches import Branches, read_branches, uses_reftable, written_since
from fumehood.workspace.git.discovery import repository_at, repository_top
from fumehood.workspace.git.tracked import object_id
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import Parser, ParserError
from fumehood.workspace.project import ledger

UNREADABLE = (ParserError, OSError, OverflowError)


class VersionTrust:
    """`branches` are each repository's as the run found them. `catch_up` notes other runs' commits.

    Its parser process starts on first need, and lasts until `close`.
    """

    def __init__(
        self,
        state: str,
        access: GitAccess,
        project: Project,
        branches: Mapping[str, Branches],
        catch_up: Callable[[], object] = lambda: None,
    ) -> None:
        self._state, self._parser, self._project = state, Parser(access), project
        self.branches, self._catch_up = dict(branches), catch_up
        self._trusted: dict[str, list[str]] = {}

    def close(self) -> None:
        self._parser.close()

    def note_branches(self, common_dirs: Iterable[str]) -> None:
        """Before a run. No version is trusted of a repository whose branches cannot be read."""
        for folder in common_dirs:
            self.branches[folder] = Branches()
            with suppress(*UNREADABLE):
                self.branches[folder] = self._read_branches(folder)

    def tips(self, branches: Branches) -> list[str]:
        if not (branches.packed or branches.loose):
            return branches.tips
        return self._parser.ask(calls.RefValues(branches.packed, branches.loose))

    def allows(self, path: str, version: Version | None) -> bool:
        """For None, whether the file may go: it is one that a branch lacks, and git has dropped it."""
        if version and ledger.has(self._state, "approved", path, digest(version)):
            return True
        top = repository_top(parent(path)) or "/"
        repository = repository_at(Host(), top)  # which may be a worktree that the run has added
        if repository is None or "/.git/" in path[len(top) :] + "/":
            return False
        folder, name = repository.common_dir, path[len(repository.top) + 1 :]
        try:
            if not (tips := self._trusted_tips(folder)):
                return False
            if version:
                blob = version.git_mode, object_id("blob", version.content, len(tips[0]))
                return self._has(folder, name, blob)
            listing = calls.TrackedFiles(fsencode(repository.git_dir), fsencode(top), [fsencode(path)])
            is_optional = self._parser.ask(calls.IsOnSomeBranches(fsencode(folder), tips, fsencode(name)))
            return is_optional and not self._parser.ask(listing)
        except ParserError:
            return False

    def note_commits(self, common_dirs: Iterable[str], since: int) -> None:
        """What a run has committed since that time must not pass for the user's own in a later run."""
        tops = {found.common_dir: found.top for found in self._project.repositories}
        named = list(map(fsencode, self._project.named))
        for folder in common_dirs:
            before = self.branches.get(folder, Branches())
            try:
                now, moved = self._read_branches(folder), Branches(loose=written_since(folder, since))
                if now == before and not moved.loose:
                    continue
                old = self.tips(before)
                new = sorted({*self.tips(now), *self.tips(moved)}.difference(old))
            except UNREADABLE:  # then any commit there may be the run's
                if os.path.lexists(folder):
                    ledger.add(self._state, "unreviewed", folder)
                continue
            call = calls.CommittedControls(fsencode(folder), new, old, fsencode(tops.get(folder, "")), named)
            try:
                for name, mode, blob in self._parser.ask(call) if new else ():
                    if not self._has(folder, os.fsdecode(name), (mode, blob)):
                        ledger.add(self._state, "unreviewed", os.fsdecode(name), blob)
            except UNREADABLE:
                for tip in new:  # too many commits, or unreadable ones that may be readable later
                    ledger.add(self._state, "unreviewed", tip)

    def _read_branches(self, folder: str) -> Branches:
        if uses_reftable(folder):
            return Branches(tips=self._parser.ask(calls.ReftableTips(fsencode(folder))))
        return read_branches(folder)

    def _has(self, folder: str, name: str, blob: tuple[int, str]) -> bool:
        """Whether the branches had this version when the run began, and no run put it there."""
        if not (tips := self._trusted_tips(folder)) or ledger.has(self._state, "unreviewed", name, blob[1]):
            return False
        return self._parser.ask(calls.HasVersion(fsencode(folder), tips, fsencode(name), blob))

    def _trusted_tips(self, folder: str) -> list[str]:
        """The branches' tips at the start. Empty if any commit behind them could not be searched."""
        if folder not in self._trusted:
            self._catch_up()
            tips = self.tips(self.branches.get(folder, Branches()))
            commits = self._parser.ask(calls.Ancestors(fsencode(folder), tips)) if tips else []
            is_doubtful = any(ledger.has(self._state, "unreviewed", name) for name in (folder, *commits))
            self._trusted[folder] = [] if is_doubtful else tips
        return self._trusted[folder]
