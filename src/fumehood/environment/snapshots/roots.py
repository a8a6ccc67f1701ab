"""The root of a sandbox with an image: what has changed in its upper folder, and how two stacks differ."""

import os
import stat
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from fumehood.environment.snapshots.listing import Item, Listing, Tree, data_ranges, is_saved
from fumehood.environment.snapshots.packs import CHUNK
from fumehood.environment.snapshots.rewriting import Contents, is_same
from fumehood.kernel.procfs import read_mount_table
from fumehood.workspace.files.tree import ancestors, closing

CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
SECOND = 10**9
IsMapped = Callable[[str, int], bool]  # by path and inode: whether a process may write it through a mapping


class Mark(NamedTuple):
    """An entry of the upper folder, as it was last saved."""

    version: tuple[int, ...] | None  # None if it could change and keep its ctime
    is_opaque: bool


Marks = dict[str, Mark]


def changes_since(upper: Tree, folder: str, before: Marks, is_mapped: IsMapped) -> tuple[Listing, Marks]:
    """The layer that brings the last snapshot up to date, and the marks for the next time."""
    now = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    found: dict[str, os.stat_result] = {}
    marks, changed, replaced = Marks(), set[str](), set[str]()
    is_in_memory = _is_tmpfs(os.fstat(upper.top).st_dev)
    for path, _, _, status, entry in upper.walk():
        found[path], earlier = status, before.get(path)
        checksum = _checksum(upper, path, status) if is_in_memory and entry.kind == "file" else 0
        version = status.st_mode, status.st_ino, status.st_ctime_ns, checksum
        is_replaced = path.rpartition("/")[0] in replaced
        is_changed = is_replaced or not earlier or earlier.version != version
        is_opaque = bool(earlier and earlier.is_opaque)
        if is_changed:
            changed.add(path)
        if is_changed and entry.kind == "dir":
            was_opaque, is_opaque = is_opaque, upper.describe(path, upper.item(status)).is_opaque
            if is_replaced or (is_opaque and not was_opaque):
                replaced.add(path)
        settled = status.st_ctime_ns + (0 if status.st_ctime_ns % SECOND else 2 * SECOND)  # a coarse disk
        is_sure = settled < now and not is_mapped(path, status.st_ino)
        marks[path] = Mark(version if is_sure else None, is_opaque and entry.kind == "dir")

    inodes = {found[path].st_ino for path in changed}  # the names of one file go into one layer
    changed.update(path for path, status in found.items() if status.st_ino in inodes)
    layer = {}
    for path in before.keys() - found.keys():
        above = path.rpartition("/")[0]
        if not above or (above in found and stat.S_ISDIR(found[above].st_mode) and above not in replaced):
            layer[path] = Item(stat.S_IFCHR)
    for path in changed.union(*map(ancestors, (*changed, *layer))):
        item = layer[path] = upper.item(found[path])
        if not item.is_file:  # whose attributes are read with its content
            upper.describe(path, item)
        item.source, item.is_opaque = folder, path in replaced
    return layer, marks


@cache
def _is_tmpfs(device: int) -> bool:
    """There a write through a shared mapping may change no time."""
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(fields[2] == number and fields[-3] == "tmpfs" for fields in read_mount_table(os.getpid()))


def _checksum(tree: Tree, path: str, status: os.stat_result) -> int:
    total = 0
    with closing(tree.open(path)) as fd:
        for start, length in data_ranges(fd, status):
            for done in range(0, length, CHUNK):
                total = zlib.crc32(os.pread(fd, min(CHUNK, length - done), start + done), total)
    return total


def worktrees(upper: Tree, paths: Collection[str]) -> Listing:
    """Git knows a file by its inode, which the copy in a layer does not have. See `git_status`."""
    indexes = {path for path in paths if path.endswith("/index") and "/.git/" in f"/{path}"}
    tops = tuple({f"/{path}".partition("/.git/")[0] + "/" for path in indexes})
    found = Listing()
    for path in paths if tops else ():
        if path in indexes or (f"/{path}".startswith(tops) and "/.git/" not in f"/{path}"):
            item = upper.item(upper.status(path))
            if not (item.is_folder or item.is_whiteout):
                found[path] = item
    return found


def linked_name(layer: Listing, earlier: bytes) -> bytes:
    """An example of a hard link, which an overlay splits on a write. `earlier` is from the layers below."""
    names = Counter(item.inode for item in layer.values() if item.is_file)
    linked = (path for path, item in layer.items() if item.is_file and names[item.inode] > 1)
    return os.fsencode(min(linked, default="")) or earlier


def differences(
    contents: Contents, old: Sequence[str], new: Sequence[str], generated: Mapping[str, tuple[int, bytes]]
) -> tuple[Listing, Listing]:
    """What two stacks of folders show, wherever that may differ. Each has its lowest layer first.

    A folder that the same layers make up on both sides is not looked into, so the image's size is no cost.
    """
    listings, seen = (Listing(), Listing()), set[str]()
    pending = [("", list(reversed(old)), list(reversed(new)))]
    while pending:
        above, *stacks = pending.pop()
        held = {folder: _Folder(contents.tree(folder), above) for folder in {*stacks[0], *stacks[1]}}
        differing = {*stacks[0]} ^ {*stacks[1]} or ({*stacks[0]} if stacks[0] != stacks[1] else ())
        for name in set[str]().union(*(held[folder].names for folder in differing)):
            path, beneath = f"{above}/{name}" if above else name, []
            seen.add(path)
            for listing, stack in zip(listings, stacks, strict=True):
                item, showing = _look_up(path, name, stack, held)
                beneath.append(showing)
                if item:
                    listing[path] = item
            if beneath[0] != beneath[1]:
                pending.append((path, beneath[0], beneath[1]))
    _lay_over(contents, *listings, seen, generated)
    return listings


def _lay_over(
    contents: Contents,
    have: Listing,
    want: Listing,
    seen: set[str],
    generated: Mapping[str, tuple[int, bytes]],
) -> None:
    """What Fumehood generates lies over every stack, as it would in a new sandbox."""
    remade = set[str]()
    for path, (mode, content) in sorted(generated.items()):
        if path not in seen and path.rpartition("/")[0] not in remade:
            continue
        if stat.S_ISDIR(mode):
            if not (path in have and have[path].is_folder):
                remade.add(path)
            if not (path in want and want[path].is_folder):
                want[path] = Item(mode)
        elif path not in have or not is_same(have[path], want.get(path)):
            contents.generated[path] = content
            want[path] = Item(mode, target=content if stat.S_ISLNK(mode) else b"")


class _Folder:
    """One layer's folder at one path."""

    def __init__(self, tree: Tree, path: str) -> None:
        self.tree, self.items = tree, dict[str, Item | None]()
        with closing(tree.open_folder(path)) as fd:
            self.names = set(os.listdir(fd))

    def item(self, path: str) -> Item | None:
        if path not in self.items:
            item = self.tree.item(status := self.tree.status(path))
            if not item.is_file:
                self.tree.describe(path, item)
            self.items[path] = item if is_saved(status) else None
        return self.items[path]


def _look_up(
    path: str, name: str, stack: list[str], held: dict[str, _Folder]
) -> tuple[Item | None, list[str]]:
    """The entry, and for a folder the layers that show in it, as overlayfs would have it."""
    first, showing = None, []
    for layer in stack:
        if name not in (folder := held[layer]).names:
            continue
        if not (item := folder.item(path)) or item.is_whiteout:
            break
        item.source, first = layer, first or item
        if item.is_folder:
            showing.append(layer)
        if item.is_opaque or not item.is_folder:
            break
    return first, showing
