"""Reads a stack of layers as the overlay of them would look, with no mount.

A layer is untrusted. No symlink is followed on the host: each is resolved inside the image, as text.
"""

import os
import stat
from collections.abc import Sequence

MAX_LINKS = 40  # as in the kernel
MAX_STEPS = 1024  # the names in one path, with those in its links


class MergedLayers:
    def __init__(self, folders: Sequence[str]) -> None:
        """`folders` are the layers, the lowest first."""
        self._found: dict[str, tuple[int, list[str]]] = {"": (stat.S_IFDIR, list(reversed(folders)))}

    def resolve(self, path: str) -> str | None:
        """The path with no symlink on the way. It need not exist. None if its links never end."""
        todo, real, links = path.split("/")[::-1], "", 0
        for _ in range(MAX_STEPS):
            if not todo:
                return real or "/"
            if (name := todo.pop()) in ("", "."):
                continue
            if name == "..":
                real = real.rpartition("/")[0]
                continue
            mode, places = self._entry(f"{real}/{name}")
            if not stat.S_ISLNK(mode):
                real += f"/{name}"
                continue
            if (links := links + 1) > MAX_LINKS:
                break
            target = os.readlink(places[0])
            todo += target.split("/")[::-1]
            real = "" if target.startswith("/") else real
        return None

    def mode(self, path: str) -> int:
        """Of what the path leads to; 0 if that is nothing."""
        return self._followed(path)[0]

    def is_dir(self, path: str) -> bool:
        return stat.S_ISDIR(self.mode(path))

    def read(self, path: str, most: int) -> bytes:
        """The start of an ordinary file. Empty for anything else."""
        mode, places = self._followed(path)
        if not stat.S_ISREG(mode):
            return b""
        try:
            with open(os.open(places[0], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                return file.read(most)
        except OSError:
            return b""

    def names(self, path: str) -> list[str]:
        """Those in a folder. Some may have been removed by a later layer."""
        mode, places = self._followed(path)
        readable = (place for place in places if stat.S_ISDIR(mode) and os.access(place, os.R_OK))
        return sorted({name for place in readable for name in os.listdir(place)})

    def _followed(self, path: str) -> tuple[int, list[str]]:
        real = self.resolve(path)
        return (0, []) if real is None else self._entry(real.rstrip("/"))

    def _entry(self, path: str) -> tuple[int, list[str]]:
        """The mode, and the places on the host that make it up, the uppermost first. Its folder is known."""
        if path not in self._found:
            folder, _, name = path.rpartition("/")
            mode, places = self._found[folder]
            self._found[path] = _merge([f"{place}/{name}" for place in places if stat.S_ISDIR(mode)])
        return self._found[path]


def _merge(candidates: list[str]) -> tuple[int, list[str]]:
    mode, places = 0, list[str]()
    for place in candidates:
        try:
            found = os.lstat(place).st_mode
        except (OSError, ValueError):
            continue
        if stat.S_ISCHR(found) or (places and not stat.S_ISDIR(found)):  # the first is a whiteout
            break
        mode = mode or found
        places.append(place)
        if not stat.S_ISDIR(found) or _is_opaque(place):
            break
    return mode, places


def _is_opaque(folder: str) -> bool:
    try:
        return os.getxattr(folder, "user.overlay.opaque", follow_symlinks=False) == b"y"
    except OSError:
        return False
