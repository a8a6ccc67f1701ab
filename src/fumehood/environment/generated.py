"""The layer that lies over an image: mount points, and the files that Fumehood generates.

In an overlay the top layer decides what kind of thing a name is. This layer has a real folder for every step
to every mount, so no link of the image's is ever on the way to one. The image's links still mean what they
say. A file goes where they lead within the image. A link on the way to a mount becomes an alias: a folder
with the image's own target bound onto it.
"""

import stat
from functools import lru_cache
from typing import NamedTuple

from fumehood.environment.lookup import tree_of
from fumehood.errors import SetupError
from fumehood.workspace.files.host import lineage

SHARED = ("/tmp", "/var/tmp")  # anyone may write there, in an image that lacks them too
Folder = tuple[str, int, int]  # path, mode, and mtime or 0


class Wanted(NamedTuple):
    """By their paths inside."""

    mounts: tuple[tuple[str, bool], ...]  # those that lie on the image itself, and whether each is a folder
    writable: tuple[str, ...]  # those of them that hold work of the user's
    folders: tuple[str, ...]
    files: tuple[str, ...]
    links: tuple[tuple[str, str], ...]  # made where the image has nothing
    replacing_links: tuple[tuple[str, str], ...]  # and where it has anything but a folder
    hidden: tuple[str, ...]  # with no link in them


class Generated(NamedTuple):
    """By their paths in the layer."""

    folders: tuple[Folder, ...]  # a parent comes first
    empty: tuple[tuple[str, int], ...]  # files, with their modes
    files: dict[str, str]  # by the path that was asked for
    links: tuple[tuple[str, str], ...]
    aliases: tuple[tuple[str, str], ...]  # the target and the folder that is bound there; outer ones first
    pins: tuple[str, ...]  # the folders above the writable mounts; outer ones first


@lru_cache(maxsize=32)
def generate(layers: tuple[str, ...], wanted: Wanted) -> Generated:
    draft = _Draft(layers, wanted.hidden)
    places = {target: draft.add_mount_point(target, is_dir) for target, is_dir in wanted.mounts}
    for path in wanted.folders:
        draft.add_folder(path)
    files = {path: draft.add_file(path) for path in wanted.files}
    for path, text in wanted.replacing_links:
        draft.add_link(path, text, replaces=True)
    for path, text in wanted.links:
        draft.add_link(path, text, replaces=False)
    draft.add_hidden()
    tops = tuple(f"{target}/" for target, _ in wanted.mounts)
    return Generated(
        tuple(draft.folders.values()),
        tuple(draft.empty.items()),
        {path: real for path, real in files.items() if real},
        tuple(draft.links.items()),
        tuple(sorted(alias for alias in draft.aliases.items() if not f"{alias[0]}/".startswith(tops))),
        tuple(
            sorted(
                {above for target in wanted.writable for above in lineage(places[target].rpartition("/")[0])}
            )
        ),
    )


class _Draft:
    def __init__(self, layers: tuple[str, ...], hidden: tuple[str, ...]) -> None:
        self.tree, self.hidden = tree_of(layers), hidden
        self.folders: dict[str, Folder] = {}
        self.empty: dict[str, int] = {}
        self.links: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self.leaves: set[str] = set()  # all that is no folder

    def add_mount_point(self, target: str, is_dir: bool) -> str:
        real = self.way_to(target, has_aliases=True)
        if is_dir:
            self.make_folder(real)
        elif self.take(real):
            self.empty[real] = 0o644
        else:
            raise _collision(target)
        return real

    def add_folder(self, path: str) -> None:
        if not stat.S_ISDIR(self.tree.mode(path)):
            self.way_to(f"{path}/.")

    def add_file(self, path: str) -> str:
        """Empty if another name for the same place came first."""
        real = self.way_to(path)
        if real in self.folders:
            raise _collision(path)
        return real if self.take(real) else ""

    def add_link(self, path: str, text: str, replaces: bool) -> None:
        folder, _, name = path.rpartition("/")
        if (real := self.tree.resolve(folder)) is None:
            return
        there = self.tree.entry(f"{real}/{name}")
        if not (there.is_dir or (there.mode and not replaces)) and self.take(real := self.way_to(path)):
            self.links[real] = text

    def add_hidden(self) -> None:
        """A file covers a folder too, with all that the layers have in it."""
        for path in sorted(self.hidden):
            if path in self.folders:
                raise SetupError(
                    f"cannot hide {path!r} of the image: the sandbox has files or mounts of its own there",
                    "hide the files in it one by one",
                )
            if not any(path.startswith(leaf + "/") for leaf in self.leaves) and self.take(self.way_to(path)):
                self.empty[path] = 0

    def way_to(self, path: str, has_aliases: bool = False) -> str:
        """Makes the folders above a path. Returns where it lies in the layer."""
        *names, last = path.split("/")[1:]
        inside = real = ""
        for name in names:
            inside, step = f"{inside}/{name}", f"{real}/{name}"
            real = step
            if stat.S_ISLNK(self.tree.entry(step).mode) and (
                step in self.aliases or step not in self.folders
            ):
                led_to = self.tree.resolve(step)
                if led_to is not None and stat.S_IFMT(self.tree.entry(led_to).mode) in (0, stat.S_IFDIR):
                    real = led_to
            self.make_folder(real)
            if has_aliases and real != step:
                self.make_folder(step)
                self.aliases[inside] = self.aliases[step] = real
        return f"{real}/{last}"

    def make_folder(self, path: str) -> None:
        """With its parents. Each keeps the image's mode and time, since the top layer's are what show."""
        here = ""
        for name in path.split("/")[1:]:
            if (here := f"{here}/{name}") in self.leaves:
                raise _collision(here)
            if here not in self.folders:
                found = self.tree.entry(here)
                usual = 0o1777 if here in SHARED else 0o755
                mode = found.mode & 0o1777 | 0o700 if found.is_dir else usual
                self.folders[here] = here, mode, found.mtime_ns if found.is_dir else 0

    def take(self, real: str) -> bool:
        if real in self.folders or real in self.leaves:
            return False
        self.leaves.add(real)
        return True


def _collision(path: str) -> SetupError:
    return SetupError(
        f"the image's links make {path!r} both a file and a folder", "use another image, or move the grant"
    )
