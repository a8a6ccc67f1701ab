"""Named pipes in the place of files that git reads. Git would wait at one for good."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import open_beneath, walk
from fumehood.workspace.git.discovery import pointed_to

READ_BY_GIT = ("HEAD", "commondir", "config", "config.worktree", "index", "info/exclude", "packed-refs")
READ_IN_TREE = (".gitignore", "HEAD", "commondir")  # the last two, to tell if a folder is a repository


def would_stall_git(git_folder: str, top: str) -> bool:
    own = pointed_to(git_folder) or git_folder
    folders = {own, pointed_to(f"{own}/commondir") or own}
    paths = [f"{top}/.gitignore", *(f"{folder}/{name}" for folder in folders for name in READ_BY_GIT)]
    return any(os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)) for path in paths)


def search(folder: str) -> Iterator[str | None]:
    """Each pipe that git would open there, and None for every other entry, so that the caller can pause."""
    with suppress(OSError, SetupError), nofollow.folder(folder) as top:
        for found in walk(top, {".git"}, live=True):
            is_pipe = found.name in READ_IN_TREE and stat.S_ISFIFO(found.status.st_mode)
            yield found.path if is_pipe else None


def release(folder: str, pipe: str) -> None:
    """Git, if it is waiting there, finds an empty file and goes on. Nothing is written."""
    with suppress(OSError), nofollow.folder(folder) as top:
        os.close(open_beneath(top, pipe, os.O_WRONLY))
