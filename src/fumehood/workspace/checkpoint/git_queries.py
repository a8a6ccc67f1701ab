"""What a checkpoint asks git, in a repository that a workload may have broken."""

import itertools
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.workspace.checkpoint import pipes
from fumehood.workspace.checkpoint.record import Scope
from fumehood.workspace.checkpoint.snapshot import Tree, same

TIMEOUT_SECONDS = 20  # a named pipe that a config file includes holds git up for good
SLOW_SECONDS = 0.25
SEARCH_STEP = 500  # entries, between two looks at whether git has ended


class GitQuery:
    """One of git's read-only commands, which starts at once. Call `output` exactly once."""

    def __init__(
        self, scope: Scope, git_folder: str, top: str, arguments: Sequence[str], index: str | None = None
    ) -> None:
        import subprocess

        from fumehood.workspace.git.command import Git

        git = Git([os.fsdecode(path) for path in (scope.workspace, *scope.roots, *scope.uncovered)])
        self._process = None
        if pipes.would_stall_git(git_folder, top):
            return
        with suppress(OSError, SetupError):
            self._process = subprocess.Popen(
                git.command(git_folder, top, *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=git.env | ({"GIT_INDEX_FILE": index} if index else {}),
            )

    def output(self, searching: str | None = None) -> bytes | None:
        """None if git is not installed, or fails. `searching` is the tree that git looks through.

        Finding a named pipe deep in it takes a walk, so that is made only while git is slow.
        """
        import subprocess

        if not self._process:
            return None
        deadline, wait, found = time.monotonic() + TIMEOUT_SECONDS, SLOW_SECONDS, list[str]()
        search = pipes.search(searching) if searching else iter(())
        with self._process as process:
            try:
                while time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        output = process.communicate(timeout=wait)[0]
                        return None if process.returncode else output
                    entries = list(itertools.islice(search, SEARCH_STEP))
                    found += filter(None, entries)
                    for pipe in found:
                        pipes.release(searching or "", pipe)
                    wait = 0.001 if entries else 0.02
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
