"""Asks git what it ignores. Where git cannot say, nothing is ignored, so more is covered, never less."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from fumehood.errors import SetupError
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.record import Scope

TIMEOUT_SECONDS = 20  # a named pipe in the place of a .gitignore holds git up for good


class Ignored(NamedTuple):
    paths: set[str]  # files and folders, with those that only hold ignored files
    folders: set[str]  # that a pattern names, and that hold no tracked file

    def has(self, path: str, is_folder: bool) -> bool:
        return path in (self.folders if is_folder else self.paths)


class Ignores:
    """For one working tree. With no `git_folder`, its .gitignore files count all the same."""

    def __init__(self, blobs: Blobs, scope: Scope, top: str, git_folder: str = "", within: str = "") -> None:
        self.blobs, self.scope, self.top, self.git_folder, self.within = blobs, scope, top, git_folder, within
        self.asked = False
        self._query: GitQuery | None = None

    def ask(self) -> "GitQuery":
        """Starts git, without waiting for it."""
        if not self._query:
            within = self.within[len(self.top) + 1 :]
            arguments = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
            arguments += ["--", f":(literal){within}"] if within else []
            git_folder = self.git_folder or empty_repository(self.blobs)
            self._query, self.asked = GitQuery(self.scope, git_folder, self.top, arguments), True
        return self._query

    @cached_property
    def found(self) -> Ignored:
        output = self.ask().output()
        listed = [f"{self.top}/{name}" for name in os.fsdecode(output or b"").split("\0") if name]
        paths = {path.removesuffix("/") for path in listed}
        # Git also lists a folder for holding only ignored files, but then it lists those too.
        holders = {path.rpartition("/")[0] for path in paths}
        return Ignored(paths, {path[:-1] for path in listed if path.endswith("/")} - holders)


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


def empty_repository(blobs: Blobs) -> str:
    folder = f"{blobs.folder}/empty.git"
    if not os.path.exists(f"{folder}/HEAD"):
        for name in ("objects", "refs"):
            os.makedirs(f"{folder}/{name}", 0o700, exist_ok=True)
        blobs.replace("empty.git/HEAD", b"ref: refs/heads/main\n")
    return folder
