"""What an apply does to one path, once the run's change has been merged with the host's own."""

import stat
from typing import NamedTuple

from fumehood.workspace.files.attributes import Attributes
from fumehood.workspace.files.tree import Entry, is_folder
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.originals import Owner


class Update(NamedTuple):
    path: str
    old: Entry | None  # the host's, now
    new: Entry | None
    attributes: Attributes | None = None  # None for whatever a new entry inherits
    owner: Owner | None = None
    content: bytes | None = None  # merged from both sides; None for the staged file
    time: int | None = None  # None for the time of the apply
    digest: str = ""  # of the staged file


def final_mode(change: Change | Update) -> int:
    """No set-ID bit, except the one by which an existing folder already passes on its group."""
    kept = change.old.mode & stat.S_ISGID if change.old and is_folder(change.old) else 0
    return change.new.mode & (0o1777 | kept if is_folder(change.new) else 0o777) if change.new else 0
