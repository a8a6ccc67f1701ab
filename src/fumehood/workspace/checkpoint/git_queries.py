"""What a checkpoint asks git, in a repository that a workload may have broken."""

import os
from collections.abc import Sequence
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.snapshot import Tree, same

TIMEOUT_SECONDS = 20  # a named pipe in the place of a .gitignore holds git up for good


class GitQuery:
    """One of git's read-only commands, which starts at once. Call `output` exactly once."""

    def __init__(
        self, scope: Scope, git_folder: str, top: str, arguments: Sequence[str], index: str | None = None
    ) -> None:
        import subprocess

        from fumehood.workspace.plumbing import Git

        git = Git([os.fsdecode(path) for path in (scope.workspace, *scope.roots, *scope.uncovered)])
        self._process = None
        with suppress(OSError, SetupError):
            self._process = subprocess.Popen(
                git.command(git_folder, top, *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=git.env | ({"GIT_INDEX_FILE": index} if index else {}),
            )

    def output(self) -> bytes | None:
        """None if git is not installed, or fails."""
        import subprocess

        if not self._process:
            return None
        with self._process as process, suppress(subprocess.TimeoutExpired):
            try:
                output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
                return None if process.returncode else output
            finally:
                process.kill()
        return None


def same_index(scope: Scope, path: str, one: Tree, other: Tree) -> bool:
    """Whether the same content is staged. `git status` rewrites the index just to note the files' times."""
    old, new = one.nodes.get(path), other.nodes.get(path)
    if same(old, new) or not (old and new and old.digest and new.digest and old.mode == new.mode):
        return same(old, new)
    folder, arguments = os.path.dirname(path), ["ls-files", "-z", "--stage", "-v"]
    queries = [GitQuery(scope, folder, "/", arguments, one.blobs.path(node.digest)) for node in (old, new)]
    first, second = [query.output() for query in queries]
    return first is not None and first == second
