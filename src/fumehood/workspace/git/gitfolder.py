"""The parts of a git folder, by their paths within it."""

import re
from collections.abc import Callable, Container

from fumehood.workspace.files.host import nearest

MAX_FILE = 256 << 20  # bytes of an index, a reflog or packed refs; a larger one is not merged
Read = Callable[[str], bytes | None]  # gives a file of the git folder, if it is there
OF_WORKTREE = r"(worktrees/[^/]+/)?"
INDEX = re.compile(OF_WORKTREE + "index")
SHARED_INDEX = re.compile(OF_WORKTREE + r"sharedindex\.[0-9a-f]+")
HEAD = re.compile(OF_WORKTREE + "HEAD")
REFLOG = re.compile(OF_WORKTREE + "logs(/.*)?", re.DOTALL)
REF = re.compile(r"packed-refs|refs(/.*)?", re.DOTALL)
OBJECT = re.compile(r"objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(pack|idx|rev|mtimes|keep|promisor))")
# Git writes these afresh whenever it needs them, and no history depends on them.
SCRATCH = re.compile(
    OF_WORKTREE + r"(FETCH_HEAD|ORIG_HEAD|AUTO_MERGE|COMMIT_EDITMSG)|gc\.log|info/refs|lfs/(tmp|cache)(/.*)?"
)


def is_history(name: str) -> bool:
    """Whether it is one of the parts that are sound only together."""
    parts = (INDEX, SHARED_INDEX, HEAD, REFLOG, REF)
    return name.partition("/")[0] in ("objects", "reftable", "shallow") or any(
        p.fullmatch(name) for p in parts
    )


def is_merged(name: str) -> bool:
    """Whether a merge needs the file's content as it was when the run began."""
    return name == "config" or any(part.fullmatch(name) for part in (INDEX, SHARED_INDEX, HEAD, REFLOG, REF))


def is_inside(path: str) -> bool:
    return "/.git/" in f"/{path}"


def is_lock(path: str) -> bool:
    """Git holds these only while it runs."""
    return path.endswith((".lock", "/gc.pid")) and is_inside(path)


def locks_for(path: str) -> list[str]:
    """The locks that git takes before it changes this file."""
    if not is_inside(path) or re.search(r"/logs/(HEAD$|refs/)", path):
        return []
    if "/refs/" in path:  # the second keeps `git pack-refs` out
        return [f"{path}.lock", f"{path.partition('/refs/')[0]}/packed-refs.lock"]
    return [f"{path}.lock"] if path.endswith(("/index", "/HEAD", "/packed-refs", "/config")) else []


def holding(path: str, folders: Container[str]) -> tuple[str, str]:
    """The nearest of the git `folders` above the path and the path within it, or two empty strings."""
    folder = nearest(path.rpartition("/")[0], folders) if is_inside(path) else ""
    return (folder, path[len(folder) + 1 :]) if folder else ("", "")
