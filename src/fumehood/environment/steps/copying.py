"""Writes the layer of a step that copies files. It needs no sandbox, so it works with no shell in the image.

An image's links are followed as a sandbox would follow them, and never on the host: every path that is
written is one whose folders this code has made itself, in a draft that nothing else can reach.
"""

import errno
import os
import posixpath
import stat
from contextlib import suppress

from fumehood.environment import layers
from fumehood.environment.steps import archives, modes
from fumehood.environment.steps.digests import digest_of, file_hash
from fumehood.environment.steps.kinds import Copy
from fumehood.environment.steps.patterns import tidied
from fumehood.environment.steps.selection import Item, Match, Selector
from fumehood.environment.steps.trees import Found, Stack, Tree, found_at, resolved
from fumehood.workspace.files.tree import closing

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


class LayerWriter:
    """Fills the folder `top`, which is to lie over `below`."""

    def __init__(self, state: str, top: str, below: Stack) -> None:
        self.state, self.top, self.below = state, top, below
        self.made = {""}

    def look(self, path: str) -> Found | None:
        is_ours = posixpath.dirname(path) in self.made
        return (found_at(f"{self.top}/{path}") if is_ours else None) or self.below.look(path)

    def restart(self, link: str, target: str) -> str:
        return self.below.restart(link, target)

    def copy(self, step: Copy, tree: Tree, matches: list[Match], *, is_mount: bool = False) -> str:
        """Gives the digest of the very bytes that were copied."""
        target, hashes = resolved(self, step.target), dict[str, str]()
        found = self.look(target)
        is_folder = step.target.endswith("/") or len(matches) > 1 or step.keeps_parents
        if is_folder := is_folder or bool(found and found.is_folder and not is_mount):
            self.folder(target)
        for match in matches:
            top = match.items[0]
            if step.keeps_parents:
                place = resolved(self, posixpath.join(target, beneath_pivot(step, match.name)))
            elif is_folder and not top.found.is_folder:
                place = posixpath.join(target, posixpath.basename(match.name))
            else:
                place = target
            if step.unpacks and not top.found.is_folder:
                hashes[top.path] = self.add(tree, top, target, place, step.mode)
            else:
                hashes |= self.place(tree, match.items, place, step.mode)
        for name, text in step.texts:
            place = self.vacated(posixpath.join(target, name) if is_folder else target)
            with open(os.open(place, NEW_FILE, 0o600), "wb") as file:
                file.write(text.encode())
            os.chmod(place, permissions(stat.S_IFREG | 0o644, step.mode))
        return digest_of(matches, lambda item: hashes[item.path])

    def place(self, tree: Tree, items: list[Item], target: str, mode: str) -> dict[str, str]:
        """A folder's content merges with what is there. Gives each file's hash."""
        hashes, folders = {}, dict[str, str]()
        for item in items:
            above, name = posixpath.split(item.name)
            path, status = posixpath.join(folders[above], name) if name else target, item.found.status
            if item.found.is_folder:
                path = resolved(self, path) if (found := self.look(path)) and found.link else path
                is_new = self.look(path) is None
                folders[item.name] = self.folder(path)
                if is_new or (name and mode):
                    os.chmod(f"{self.top}/{path}", permissions(status.st_mode, mode))
            elif item.found.link is not None:
                os.symlink(item.found.link, self.vacated(path))
            else:
                with closing(os.open(self.vacated(path), NEW_FILE, 0o600)) as fd:
                    hashes[item.path] = file_hash(tree, item, copy_to=fd)
                    os.chmod(fd, permissions(status.st_mode, mode))
                    os.utime(fd, ns=(status.st_mtime_ns, status.st_mtime_ns))
        return hashes

    def add(self, tree: Tree, item: Item, folder: str, otherwise: str, mode: str) -> str:
        """Unpacks a tar archive into `folder`. Any other file is copied."""
        with layers.new(self.state) as scratch:
            with closing(os.open(copy := f"{scratch.folder}/source", NEW_FILE, 0o600)) as fd:
                digest = file_hash(tree, item, copy_to=fd)
            if not archives.unpacked(copy, scratch):
                return self.place(tree, [item], otherwise, mode)[item.path]
            content = Stack([scratch.path])
            self.place(content, Selector(content).select("")[0].items, folder, mode)
        return digest

    def folder(self, path: str) -> str:
        """Makes a folder whose path has no link in it. One that is there below keeps its mode."""
        names = path.split("/") if path not in self.made else []
        for depth in range(len(names)):
            if (here := "/".join(names[: depth + 1])) in self.made:
                continue
            if (found := self.look(here)) and not found.is_folder:
                raise OSError(errno.ENOTDIR, "a file is where a folder must go", f"/{here}")
            os.mkdir(f"{self.top}/{here}")
            os.chmod(f"{self.top}/{here}", found.status.st_mode & 0o1777 | 0o700 if found else 0o755)
            self.made.add(here)
        return path

    def vacated(self, path: str) -> str:
        """The place on the host for a new file or link."""
        above, name = posixpath.split(path)
        path = posixpath.join(self.folder(above if above in self.made else resolved(self, above)), name)
        if (found := self.look(path)) and found.is_folder:
            raise OSError(errno.EISDIR, "a folder is where a file must go", f"/{path}")
        with suppress(FileNotFoundError):
            os.unlink(f"{self.top}/{path}")
        return f"{self.top}/{path}"


def permissions(mode: int, change: str) -> int:
    """As in an unpacked image, the owner may always read and write: root inside has no right to override."""
    bits = modes.changed(mode, change) & 0o1777
    return bits | (0o700 if stat.S_ISDIR(mode) or bits & 0o111 else 0o600)


def beneath_pivot(step: Copy, name: str) -> str:
    """With `--parents`, the folders before a source's `/./` are not kept."""
    for source in step.sources:
        start, pivot, _ = source.partition("/./")
        if pivot and name.startswith(tidied(start) + "/"):
            return name.removeprefix(tidied(start) + "/")
    return name
