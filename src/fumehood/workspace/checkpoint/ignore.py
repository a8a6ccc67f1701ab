"""Asks git what it ignores. Where git cannot say, nothing is ignored, so more is covered, never less."""

import os
from functools import cached_property
from typing import NamedTuple

from fumehood.ipc.plan import GitAccess
from fumehood.workspace.checkpoint.blobs import Blobs
from fumehood.workspace.checkpoint.git_queries import PendingLines, list_files
from fumehood.workspace.checkpoint.record import Scope


class Ignored(NamedTuple):
    paths: set[str]  # files and folders, with those that only hold ignored files
    folders: set[str]  # that a pattern names, and that hold no tracked file

    def has(self, path: str, is_folder: bool) -> bool:
        return path in (self.folders if is_folder else self.paths)


class Ignores:
    """For one working tree. With no `git_folder`, its .gitignore files count all the same."""

    def __init__(
        self, blobs: Blobs, scope: Scope, access: GitAccess | None, top: str, git_folder: str, within: str
    ) -> None:
        self.blobs, self.scope, self.access = blobs, scope, access
        self.top, self.git_folder, self.within = top, git_folder, within
        self.listing: PendingLines | None = None  # once git has been asked

    def ask(self) -> PendingLines:
        """Starts git, without waiting for it."""
        if not self.listing:
            within = self.within[len(self.top) + 1 :]
            options = ["--others", "--ignored", "--exclude-standard", "--directory"]
            options += ["--", f":(literal){within}"] if within else []
            own = "" if self.git_folder else empty_repository(self.blobs)
            self.listing = list_files(
                self.scope, self.access, self.git_folder or own, self.top, options, own=own
            )
        return self.listing

    @cached_property
    def found(self) -> Ignored:
        names = self.ask()(self.within or self.top) or ()
        listed = [f"{self.top}/{os.fsdecode(name)}" for name in names if name]
        paths = {path.removesuffix("/") for path in listed}
        # Git also lists a folder for holding only ignored files, but then it lists those too.
        holders = {path.rpartition("/")[0] for path in paths}
        return Ignored(paths, {path[:-1] for path in listed if path.endswith("/")} - holders)


def empty_repository(blobs: Blobs) -> str:
    folder = f"{blobs.folder}/empty.git"
    if not os.path.exists(f"{folder}/HEAD"):
        for name in ("objects", "refs"):
            os.makedirs(f"{folder}/{name}", 0o700, exist_ok=True)
        blobs.replace("empty.git/HEAD", b"ref: refs/heads/main\n")
    return folder
