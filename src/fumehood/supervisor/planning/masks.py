"""`hide` and `protect`: mounts over what is there, with the way to each one pinned."""

import os
import stat
from collections.abc import Iterator
from os import DirEntry

from fumehood.errors import PolicyError
from fumehood.supervisor.plan import Mount, MountKind
from fumehood.supervisor.planning.grants import missing
from fumehood.supervisor.planning.host import Host, Trace, parent, within, within_any
from fumehood.supervisor.planning.layout import FROM_HOST, Layout

MAX_MASKS = 1000  # each is a mount, and slows the start
MAX_SEARCHED = 500_000  # folder entries, over all patterns and hard links of one plan
MAX_SEARCHED_FOR_PIPES = 20_000  # in each grant
FEWER = "name whole folders, as in 'data/**', or start the pattern further down"


class Masks:
    """Collects what to hide and protect; `apply` changes the layout."""

    def __init__(self, host: Host, layout: Layout, workspace: str, *, staged: bool = False) -> None:
        self._staged = staged
        self._host, self._layout, self._workspace = host, layout, workspace
        self._wanted: dict[str, Mount] = {}
        self._links: set[str] = set()
        self._searched = 0

    def add_entry(self, kind: MountKind, start: str, pattern: str) -> None:
        """One of the policy's entries. Only `pattern` can hold wildcards."""
        paths = self._expand(start, pattern)
        matched = False
        for path in paths:
            found = self._host.trace(path)
            dangles = not found.mode and self._is_link(path)
            if not (found.mode or dangles):
                continue
            if within_any(found.real, ("/proc", "/dev")) and not found.real.startswith("/dev/shm/"):
                if not found.links:
                    raise PolicyError(f"cannot {kind} {path!r}: the sandbox has its own", "remove the entry")
                found = Trace(found.real, found.links, 0)
            elif dangles and kind == "protect" and not self._waits(found.real):
                self._forbid_creation(path, found.real)
            matched = True
            self.add(kind, found, f"filesystem.{kind}")
        if kind == "protect" and not matched and not self._waits(os.path.realpath(f"{start}/{pattern}")):
            raise missing(self._host, "filesystem.protect", f"{start}/{pattern}")

    def _waits(self, path: str) -> bool:
        """Whether a change to the path waits for `apply`, which can refuse what no mount can."""
        return self._staged and within(path, self._workspace)

    def add(self, kind: MountKind, found: Trace, why: str) -> None:
        self._links.update(found.links)
        if found.mode and (kind == "hide" or found.real not in self._wanted):
            self._wanted[found.real] = Mount(kind, found.real, "", found.is_dir, why)
            _check_count(len(self._wanted))

    def holds(self, path: str) -> bool:
        """Whether what has been added so far keeps a path from being changed."""
        return path in self._links or within_any(path, self._wanted)

    def apply(self) -> None:
        layout, done = self._layout, dict[str, str]()
        self._cover_hard_links()
        self._cover_pipes()
        for path, mask in sorted(self._wanted.items()):
            above = _kinds_above(path, done)
            if "hide" in above or mask.kind in above:
                continue
            done[path] = mask.kind
            if mask.kind == "hide":
                self._withdraw(path)
            else:
                for mount in [
                    m for m in layout.mounts.values() if m.kind == "write" and within(m.target, path)
                ]:
                    layout.mounts[mount.target] = Mount(
                        "read", mount.target, mount.source, mount.is_dir, mask.why
                    )
            if layout.visible(path) if mask.kind == "hide" else layout.writable(path):
                layout.masks[path] = mask
        # A mount point cannot be renamed or removed. The folders above it could, and take the mask along.
        held = [*layout.masks, *(m.target for m in layout.mounts.values() if m.kind == "read")]
        held += [self._workspace] if self._staged else []
        for link in self._links:
            if self._pin(link, done, is_dir=False):
                held.append(link)
        for path in held:
            while (path := parent(path)) != "/":
                self._pin(path, done, is_dir=True)
        _check_count(len(layout.masks))

    def _pin(self, path: str, done: dict[str, str], *, is_dir: bool) -> bool:
        layout = self._layout
        if not layout.writable(path) or path in layout.mounts or _kinds_above(path, done):
            return False
        layout.masks.setdefault(path, Mount("pin", path, "", is_dir, "on the way to a mask"))
        return True

    def _withdraw(self, path: str) -> None:
        """Hiding wins over every grant at or beneath the path."""
        layout = self._layout
        if within(self._workspace, path) and layout.visible(self._workspace):
            raise PolicyError(f"hiding {path!r} would hide the whole workspace", "use --mode ephemeral")
        for mount in [m for m in layout.mounts.values() if m.kind in FROM_HOST and within(m.target, path)]:
            del layout.mounts[mount.target]
        for table in (layout.masks, layout.files):
            for inner in [inner for inner in table if within(inner, path)]:
                del table[inner]

    def _is_link(self, path: str) -> bool:
        folder = self._host.trace(parent(path))
        return folder.is_dir and self._host.lstat(f"{folder.real}/{path.rpartition('/')[2]}") is not None

    def _forbid_creation(self, link: str, nearest: str) -> None:
        """A mount needs something to lie on, so a missing target is kept missing by its folder."""
        layout = self._layout
        if not layout.writable(nearest):
            return
        why = "holds the missing target of a protected symlink"
        if nearest in layout.mounts and layout.mounts[nearest].is_dir:
            layout.mounts[nearest] = Mount("read", nearest, nearest, True, why)
            entries = [entry for entry in self._list(nearest) if not entry.is_symlink()]
            _check_count(len(entries))
            for entry in entries:
                mount = Mount("write", entry.path, entry.path, entry.is_dir(), "stays writable")
                layout.mounts.setdefault(entry.path, mount)
            effect = f"nothing can be added to, renamed in or removed from {nearest!r} itself"
        else:
            self.add("protect", self._host.trace(nearest), why)
            effect = f"all of {nearest!r} is read-only"
        layout.notes.append(
            f"The protected symlink {link!r} points to nothing, so {effect}. Create its target to lift this."
        )

    def _cover_hard_links(self) -> None:
        """Give a file's other names the same mask, wherever they would get around it."""
        layout, shared = self._layout, dict[tuple[int, int], Mount]()
        for path, mask in sorted(self._wanted.items(), key=lambda item: item[1].kind == "hide"):
            status = None if mask.is_dir else self._host.lstat(path)
            if status and status.st_nlink > 1:
                shared[status.st_dev, status.st_ino] = mask
        if not shared:
            return
        kinds = ("read", "write") if any(mask.kind == "hide" for mask in shared.values()) else ("write",)
        inodes = {inode for _, inode in shared}
        for mount in [mount for mount in layout.mounts.values() if mount.kind in kinds]:
            names = (e.path for e in self._walk(mount.target) if e.inode() in inodes)
            for path in names if mount.is_dir else [mount.target]:
                status = self._host.lstat(path)
                if status and (twin := shared.get((status.st_dev, status.st_ino))):
                    self.add(twin.kind, Trace(path, (), status.st_mode), "a hard link to a masked file")

    def _cover_pipes(self) -> None:
        """Hides the named pipes in a read grant that lies in a scratch folder, such as /tmp.

        A read-only mount does not stop a write to a pipe, and Landlock's rule for the scratch folder reaches
        all that is mounted in it.
        """
        layout = self._layout
        for mount in list(layout.mounts.values()):
            if mount.kind != "read" or mount.why not in ("filesystem.read", "the workspace"):
                continue
            below = layout.under(parent(mount.target))
            if not (mount.is_dir and below and below.kind == "scratch"):
                continue
            folders, left = [mount.target], MAX_SEARCHED_FOR_PIPES
            while folders and left > 0:
                for entry in self._host.entries(folders.pop(), left):
                    left -= 1
                    if entry.is_dir(follow_symlinks=False):
                        self._host.lstat(entry.path)  # so that a change of its mode is noticed
                        folders += [entry.path] if os.access(entry.path, os.X_OK) else []
                    elif not (entry.is_symlink() or entry.is_file()):
                        found = self._host.trace(entry.path)
                        if stat.S_ISFIFO(found.mode) and layout.under(entry.path) is mount:
                            self.add("hide", found, "a host's named pipe")
            if left <= 0:
                layout.notes.append(
                    f"{mount.target!r} is too large to search for named pipes, which a read grant beneath "
                    f"{below.target} leaves writable. Move it elsewhere if it has any."
                )

    def _expand(self, start: str, pattern: str) -> list[str]:
        parts = [part for part in pattern.split("/") if part not in ("", ".")]
        while parts and parts[-1] == "**":  # one mask on the folder covers it all, later files too
            parts.pop()
        paths = [start]
        for part in parts:
            if not any(char in part for char in "*?["):
                paths = [f"{path}/{part}" for path in paths]
                continue
            from fnmatch import fnmatchcase

            if "**" in part and part != "**":
                raise PolicyError(
                    f"in the pattern {pattern!r}, '**' is not a whole part of the path",
                    remedy="write it between slashes, as in '**/*.pem'",
                )
            folders = [found for path in paths if (found := self._host.trace(path or "/")).is_dir]
            self._links.update(link for found in folders for link in found.links if part == "**")
            paths = [found.real for found in folders] if part == "**" else []
            for found in folders:
                if part == "**":
                    paths += [e.path for e in self._walk(found.real) if e.is_dir(follow_symlinks=False)]
                    continue
                # A name such as [id].tsx also matches itself.
                names = [
                    e.path for e in self._list(found.real) if e.name == part or fnmatchcase(e.name, part)
                ]
                self._links.update(found.links if names else ())
                paths += names
            paths = list(dict.fromkeys(paths))
        return [path or "/" for path in paths]

    def _walk(self, top: str) -> Iterator[DirEntry[str]]:
        folders = [top]
        while folders:
            for entry in self._list(folders.pop()):
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)

    def _list(self, folder: str) -> list[DirEntry[str]]:
        entries = self._host.entries(folder, MAX_SEARCHED + 1)
        self._searched += len(entries)
        if self._searched > MAX_SEARCHED:
            raise PolicyError(
                f"finding what to hide and protect takes more than {MAX_SEARCHED:,} files (at {folder!r})",
                remedy=f"{FEWER}; replace a named file that has hard links with a copy",
            )
        return entries


def _kinds_above(path: str, done: dict[str, str]) -> list[str]:
    kinds = []
    while path := path.rpartition("/")[0]:
        if path in done:
            kinds.append(done[path])
    return kinds


def _check_count(count: int) -> None:
    if count > MAX_MASKS:
        raise PolicyError(f"hide and protect need more than {MAX_MASKS} mounts", remedy=FEWER)
