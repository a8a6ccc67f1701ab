"""The workspace as a sandbox would see it in a stage that nothing is writing to."""

import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress

from fumehood.workspace.files.host import MAX_LINKS, within
from fumehood.workspace.files.tree import FOLDER, Entry, closing, entry_of, is_folder
from fumehood.workspace.staging.changes import is_opaque, is_whiteout
from fumehood.workspace.staging.stage import Stage


class StageView:
    """Paths start at the workspace. `listed` are those that the stage knows of, and `unseen` are left out."""

    def __init__(self, stage: Stage, listed: Iterable[str], unseen: Collection[str]) -> None:
        self.workspace, self._unseen = stage.workspace, unseen
        self._layers = [f"{stage.folder}/files"]
        self._layers += [f"{stage.folder}/shield", stage.workspace] * stage.header.overlay
        self._found: dict[str, tuple[Entry | None, list[str]]] = {}
        self.names: dict[str, list[str]] = {}  # in each folder
        for path in listed:
            above, _, name = path.rpartition("/")
            self.names.setdefault(above, []).append(name)

    def entry(self, path: str) -> Entry | None:
        """No symlink is followed: nothing is beneath one."""
        return self._look(path)[0]

    def resolve(self, path: str) -> tuple[str | None, list[str]]:
        """Where the path leads, or None if that is missing or outside, and the symlinks on the way."""
        real, links, todo = "", list[str](), path.split("/")[::-1]
        while todo:
            if (name := todo.pop()) in ("", "."):
                continue
            if name == ".." and real:
                real = real.rpartition("/")[0]
                continue
            step = f"{real}/{name}".lstrip("/")
            found = None if name == ".." else self.entry(step)
            if name == ".." or (found and found.target and found.target.startswith("/")):
                links += [step] * bool(found)
                start = found.target if found and found.target else f"{self.workspace}/.."
                whole = os.path.normpath("/".join([start, *todo[::-1]]))
                if not within(whole, self.workspace) or len(links) > MAX_LINKS:
                    return None, links
                real, todo = "", whole[len(self.workspace) :].split("/")[::-1]
            elif not found or len(links) > MAX_LINKS:
                return None, links
            elif found.target:
                links.append(step)
                todo += found.target.split("/")[::-1]
            else:
                real = step
        return real, links

    def _look(self, path: str) -> tuple[Entry | None, list[str]]:
        """The entry, and for a folder the layers that show in it, as overlayfs would have it."""
        if path in self._found:
            return self._found[path]
        above = path.rpartition("/")[0]
        layers = self._look(above)[1] if above else self._layers[: 1 if path in self._unseen else None]
        first, showing = None, []
        for layer in layers:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.lstat(place := f"{layer}/{path}")
                if is_whiteout(status):
                    break
                found = entry_of(status, os.readlink(place) if stat.S_ISLNK(status.st_mode) else None)
                first = first or found
                if not is_folder(found):
                    break
                showing.append(layer)
                with closing(os.open(place, FOLDER)) as fd:
                    if is_opaque(fd):
                        break
        self._found[path] = first, showing
        return first, showing
