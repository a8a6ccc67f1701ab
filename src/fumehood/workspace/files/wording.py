"""Names files in a note for the user."""

import os
from collections.abc import Sequence

from fumehood.model import plain
from fumehood.workspace.files.host import within

MAX_NAMED = 8  # files in a note


def listed(paths: Sequence[str], workspace: str) -> str:
    names = [os.path.relpath(path, workspace) if within(path, workspace) else path for path in paths]
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return plain(", ".join(names[:MAX_NAMED])) + more
