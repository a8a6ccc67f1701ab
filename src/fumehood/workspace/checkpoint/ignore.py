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


class Ignores:
    """For one working tree. With no `git_folder`, its .gitignore files count all the same."""

    def __init__(self, blobs: Blobs, scope: Scope, top: str, git_folder: str = "", within: str = "") -> None:
        self.blobs, self.scope, self.top, self.git_folder, self.within = blobs, scope, top, git_folder, within
        self.asked = False

    @cached_property
    def found(self) -> Ignored:
        self.asked = True
        only = ["--", f":(literal){self.within[len(self.top) + 1 :]}"] if self.within > self.top else []
        arguments = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory", *only]
        output = ask_git(self.scope, self.git_folder or empty_repository(self.blobs), self.top, arguments)
        listed = [f"{self.top}/{name}" for name in os.fsdecode(output or b"").split("\0") if name]
        paths = {path.removesuffix("/") for path in listed}
        # Git also lists a folder for holding only ignored files, but then it lists those too.
        holders = {path.rpartition("/")[0] for path in paths}
        return Ignored(paths, {path[:-1] for path in listed if path.endswith("/")} - holders)


def ask_git(
    scope: Scope, git_folder: str, top: str, arguments: Sequence[str], index: str | None = None
) -> bytes | None:
    """None if git is not installed, or fails."""
    import subprocess

    from fumehood.workspace.plumbing import Git

    git = Git([os.fsdecode(path) for path in (scope.workspace, *scope.roots, *scope.uncovered)])
    with suppress(OSError, SetupError, subprocess.SubprocessError):
        return subprocess.run(
            git.command(git_folder, top, *arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=git.env | ({"GIT_INDEX_FILE": index} if index else {}),
            timeout=TIMEOUT_SECONDS,
            check=True,
        ).stdout
    return None


def empty_repository(blobs: Blobs) -> str:
    folder = f"{blobs.folder}/empty.git"
    if not os.path.exists(f"{folder}/HEAD"):
        for name in ("objects", "refs"):
            os.makedirs(f"{folder}/{name}", 0o700, exist_ok=True)
        blobs.replace("empty.git/HEAD", b"ref: refs/heads/main\n")
    return folder
