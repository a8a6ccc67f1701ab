"""Checks that the host's `git gc` has not pruned an object that a run's commits or index need."""

import os
import tempfile
from collections.abc import Collection, Container, Iterator

from fumehood.errors import SetupError
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.tree import FOLDER, Entry, closing, walk
from fumehood.workspace.git import gitfolder
from fumehood.workspace.git.command import Git
from fumehood.workspace.staging.stage import Stage

# As git checks a push: all that the new tips reach, and the repository's own refs do not.
CONNECTED = ("rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin", "--not", "--all")


def is_complete(stage: Stage, folder: str, added: Collection[str], needed: Collection[bytes]) -> bool:
    """Whether the host's objects and the `added` staged files hold all that `needed` reaches."""
    git, git_dir = Git(stage.untrusted), f"{stage.workspace}/{folder}"
    # Not the stage's own folder of objects, where the workload may have left links and alternates.
    with tempfile.TemporaryDirectory(dir=stage.folder) as scratch:
        for path in added:
            target = scratch + path.removeprefix(folder)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.link(f"{stage.folder}/files/{path}", target, follow_symlinks=False)
        os.makedirs(f"{scratch}/objects/info")
        os.symlink(f"{git_dir}/objects", f"{scratch}/host")
        with open(f"{scratch}/objects/info/alternates", "w") as file:
            file.write("../host\n")
        tips = b"".join(oid + b"\n" for oid in needed)
        try:
            git.run(git_dir, None, *CONNECTED, input=tips, objects=f"{scratch}/objects")
        except SetupError:
            return False
    return True


def spare_objects(stage: Stage, folder: str, present: Container[str]) -> Iterator[tuple[str, Entry, str]]:
    """The stage's copies of object files that the host had and has lost, each with its hash."""
    with closing(os.open(f"{stage.folder}/files", FOLDER)) as top:
        for found in walk(top, set(), live=True, start=f"{folder}/objects"):
            name = found.path.removeprefix(f"{folder}/")
            is_lost = found.path in stage.manifest and name not in present
            if is_lost and found.entry.kind == "file" and gitfolder.OBJECT.fullmatch(name):
                with closing(os.open(found.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=found.folder)) as fd:
                    yield name, found.entry, nofollow.content_hash(fd)
