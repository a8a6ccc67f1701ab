"""The tracked files of the repository around a workspace, which are all that a sandbox sees of it."""

import os
import time
from contextlib import suppress
from hashlib import sha256

from fumehood.ipc.plan import GitAccess, Repository
from fumehood.workspace.files import versions
from fumehood.workspace.files.host import list_names
from fumehood.workspace.files.versions import Stamp, Version, is_racy
from fumehood.workspace.git.tracked import Tracked, is_as_tracked
from fumehood.workspace.parser import calls
from fumehood.workspace.parser.client import ask
from fumehood.workspace.project import ledger

VERSION = 1


class TrackedNames:
    """The files that may show. A run can put any name in the index, for itself or a later run to see."""

    def __init__(self, state: str, access: GitAccess, repository: Repository, workspace: str) -> None:
        self._state, self._access, self._repository, self._inside = state, access, repository, workspace + "/"
        self._index: Stamp | None = None
        self.paths: set[str] | None = None

    def is_current(self) -> bool:
        return versions.stamp(f"{self._repository.git_dir}/index") == self._index

    def update(self) -> bool:
        if (index := versions.stamp(f"{self._repository.git_dir}/index")) == self._index:
            return False
        paths = {path for path in self._all_paths(index) if not path.startswith(self._inside)}
        doubtful = self._planted(paths) if self.paths is None else paths - self.paths
        for path, entry in self._entries(sorted(doubtful)).items() if doubtful else ():
            if path in doubtful and os.path.lexists(path) and not os.path.isdir(path):
                if is_as_tracked(path, entry):
                    ledger.remove(self._state, "planted", path)
                else:
                    ledger.add(self._state, "planted", path)
                    paths.discard(path)
        paths |= self.paths or set()  # git may be about to put back what it has just dropped
        self._index, is_changed, self.paths = index, paths != self.paths, paths
        return is_changed

    def _entries(self, paths: list[str] | None) -> dict[str, Tracked]:
        git_dir, top = self._repository.git_dir, self._repository.top
        chosen = None if paths is None else list(map(os.fsencode, paths))
        listed = ask(calls.TrackedFiles(os.fsencode(git_dir), os.fsencode(top), chosen), self._access)
        return {f"{top}/{os.fsdecode(name)}": Tracked(*entry) for name, entry in listed.items()}

    def _all_paths(self, index: Stamp) -> list[str]:
        """The last listing is kept with the index's stamp, so that most launches need not run git."""
        name = sha256(ascii(self._repository).encode()).hexdigest()[:32]
        cache, key = f"{self._state}/surveys/tracked-{VERSION}-{name}", ascii(index)
        with suppress(OSError):
            stored = versions.read(cache)
            fields = os.fsdecode(stored.content).split("\0") if stored else []
            if fields[:1] == fields[-1:] == [key]:  # at both ends, since a crash can cut the file short
                return fields[1:-1]
        is_stable = index and not is_racy(index[-1], time.time_ns())
        paths = list(self._entries(None))
        with suppress(OSError):  # only speed is lost
            if is_stable:
                versions.replace(cache, Version(0o100600, os.fsencode("\0".join([key, *paths, key]))))
        return paths

    def _planted(self, paths: set[str]) -> set[str]:
        marks = set(list_names(ledger.folder(self._state, "planted")))
        return {
            p for p in paths if marks and os.path.basename(ledger.entry(self._state, "planted", p)) in marks
        }
