"""The two kinds of step, as data. Every variable in them has been replaced."""

import msgspec


class Copy(msgspec.Struct, frozen=True):
    """With nothing to copy, it makes the folder `target`."""

    title: str
    target: str  # absolute; a final slash makes it a folder
    sources: tuple[str, ...] = ()  # paths or patterns
    texts: tuple[tuple[str, str], ...] = ()  # files, by name and content
    origin: int | str | None = None  # an earlier stage, an image, or None for the context
    mode: str = ""  # as for chmod
    excludes: tuple[str, ...] = ()
    keeps_parents: bool = False
    needs_matches: bool = False  # a pattern that matches nothing is an error
    unpacks: bool = False  # a source that is a tar archive gives its content


class Run(msgspec.Struct, frozen=True):
    title: str
    argv: tuple[str, ...]
    env: dict[str, str]
    workdir: str
    user: str
    mounts: tuple[Copy, ...] = ()  # there for this step only
    is_offline: bool = False
