"""Names files in a note for the user."""

import os
from collections.abc import Sequence

from fumehood.model import plain
from fumehood.workspace.files.host import within

MAX_NAMED = 8  # files in a note


def first_few(names: Sequence[str], most: int = MAX_NAMED) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def listed(paths: Sequence[str], workspace: str) -> str:
    names = [os.path.relpath(path, workspace) if within(path, workspace) else path for path in paths]
    return plain(first_few(names))
