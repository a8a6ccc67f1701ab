"""Asks git what a repository's index has."""

import os
import re
from collections.abc import Sequence

from fumehood.workspace.git.command import Git
from fumehood.workspace.git.tracked import Tracked

MAX_NAMED = 500  # paths on one command line; for more, the whole index is listed
ENTRY = rb"(\d+) (\w+) \d\t([^\0]*)\0(?:  ctime: (\d+):(\d+)\n[^\0]*?size: (\d+)\tflags: \w+\n)?"


def tracked(git: Git, git_dir: str, top: str, paths: Sequence[str] | None = None) -> dict[str, Tracked]:
    """By absolute path. Sizes come only with `paths`, which may be folders."""
    named = [f":(literal){path[len(top) + 1 :]}" for path in paths or ()]
    options = [] if paths is None else ["--debug", "--", *(named if len(named) <= MAX_NAMED else ())]
    listed = git.run(git_dir, top, "ls-files", "-z", "--stage", *options)
    return {
        f"{top}/{os.fsdecode(path)}": Tracked(
            int(mode, 8), blob.decode(), int(size or 0), int(seconds or 0) * 10**9 + int(rest or 0)
        )
        for mode, blob, path, seconds, rest, size in re.findall(ENTRY, listed)
    }


def may_track(git_dir: str, top: str, paths: Sequence[str]) -> bool:
    """False if the index plainly has none of the paths, which spares starting git."""
    try:
        with open(os.open(f"{git_dir}/index", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            index = file.read(os.fstat(file.fileno()).st_size)
        is_split = any(name.startswith("sharedindex.") for name in os.listdir(git_dir))
    except OSError:
        return True
    if is_split or index[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3") or len(paths) > 32:  # 4 shortens names
        return True
    return any(os.fsencode(path[len(top) + 1 :]) + end in index for path in paths for end in (b"\0", b"/"))
