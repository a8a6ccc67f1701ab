"""Whether git tracks a file whose change waits for review."""

import os

from fumehood.errors import FumehoodError
from fumehood.workspace.files.host import Host, parent, read_start
from fumehood.workspace.git import discovery
from fumehood.workspace.staging.stage import Stage

MAX_INDEX = 16 << 20  # bytes that are searched
PLAIN_INDEXES = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")  # later versions abbreviate their paths


def holds_tracked_file(state: str, id: str) -> bool:
    """True if in doubt. It only chooses the words of a note, so the index is searched and not parsed."""
    try:
        stage = Stage.open(state, id, lock=False)
        paths = [os.path.join(stage.workspace, change.path) for change in stage.changes()]
    except (FumehoodError, OSError):
        return True
    names: dict[str, list[bytes]] = {}
    for path in paths:
        if "/.git/" not in f"{path}/" and (top := discovery.repository_top(parent(path))):
            names.setdefault(top, []).append(os.fsencode(os.path.relpath(path, top)) + b"\0")
    for top, wanted in names.items():
        index = read_start(f"{discovery.git_folder(Host(), top).real}/index", MAX_INDEX)
        is_unread = len(index) == MAX_INDEX or not index.startswith(PLAIN_INDEXES)
        if index and (is_unread or any(name in index for name in wanted)):
            return True
    return False
