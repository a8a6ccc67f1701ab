"""One change that waits for review."""

from typing import NamedTuple

from fumehood.workspace.files.versions import Version


class Held(NamedTuple):
    path: str
    new: str | Version | None  # the file that has the new version, or the version; None for a removal
    left: Version | None = None  # if `new` is the path itself: what the host has there meanwhile
    base: bytes | None = None  # of a git config file: what `new` is a change of keys to
    is_contested: bool = False  # the host changed the file too, so `apply` must not replace it
