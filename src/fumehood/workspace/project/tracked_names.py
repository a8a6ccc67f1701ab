"""The tracked files of the repository around a workspace, which are all that a sandbox sees of it."""

import os
from contextlib import suppress

from fumehood.ipc.plan import Repository
from fumehood.workspace.files import versions
from fumehood.workspace.files.versions import Stamp
from fumehood.workspace.git.command import Git
from fumehood.workspace.git.tracked import is_as_tracked, tracked
from fumehood.workspace.project import ledger


class TrackedNames:
    """The files that may show. A run can put any name in the index, for itself or a later run to see."""

    def __init__(self, state: str, git: Git, repository: Repository, workspace: str) -> None:
        self._state, self._git, self._repository, self._inside = state, git, repository, workspace + "/"
        self._index: Stamp | None = None
        self.paths: set[str] | None = None

    def is_current(self) -> bool:
        return versions.stamp(f"{self._repository.git_dir}/index") == self._index

    def update(self) -> bool:
        top, git_dir = self._repository.top, self._repository.git_dir
        if (index := versions.stamp(f"{git_dir}/index")) == self._index:
            return False
        paths = {path for path in tracked(self._git, git_dir, top) if not path.startswith(self._inside)}
        doubtful = self._planted(paths) if self.paths is None else paths - self.paths
        for path, entry in tracked(self._git, git_dir, top, sorted(doubtful)).items() if doubtful else ():
            if path in doubtful and os.path.lexists(path) and not os.path.isdir(path):
                if is_as_tracked(path, entry):
                    with suppress(FileNotFoundError):
                        os.unlink(ledger.entry(self._state, "planted", path))
                else:
                    ledger.add(self._state, "planted", path)
                    paths.discard(path)
        paths |= self.paths or set()  # git may be about to put back what it has just dropped
        self._index, is_changed, self.paths = index, paths != self.paths, paths
        return is_changed

    def _planted(self, paths: set[str]) -> set[str]:
        try:
            marks = {entry.path for entry in os.scandir(ledger.folder(self._state, "planted"))}
        except FileNotFoundError:
            return set()
        return (
            {path for path in paths if ledger.entry(self._state, "planted", path) in marks}
            if marks
            else set()
        )
