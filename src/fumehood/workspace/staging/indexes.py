"""Points the status that git's indexes have cached at copies of the files, or git takes all for changed."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress

from fumehood.ipc.inside import ID_FOR_ROOT
from fumehood.workspace.files.tree import closing, entry_of, open_beneath, open_file
from fumehood.workspace.git import gitfolder, gitindex
from fumehood.workspace.staging.git_start import GitFiles

NANOSECONDS, LOW_BITS = 10**9, 0xFFFFFFFF
Identity = tuple[int, ...]
Owner = tuple[int, int]


def indexes_in(top: int, folder: str, names: Iterable[str]) -> dict[str, bytes]:
    """Of these files in a git folder, the indexes and what is needed to read them."""
    found = {}
    for name in names:
        if name == "config" or gitfolder.INDEX.fullmatch(name) or gitfolder.SHARED_INDEX.fullmatch(name):
            with suppress(OSError), open(open_file(top, f"{folder}/{name}"), "rb") as file:
                if os.fstat(file.fileno()).st_size <= gitfolder.MAX_FILE:
                    found[name] = file.read(gitfolder.MAX_FILE)
    return found


def refresh_indexes(
    top: int, folders: GitFiles, copied: Mapping[Identity, Identity], owner: Owner | None = None
) -> dict[str, tuple[Identity, Identity]]:
    """`copied` leads from each file to its copy. Returns each rewritten index, as it was and as it is.

    `owner` is the user and group inside, if they are not the usual ones.
    """
    indexes = [(f, name) for f, files in folders.items() for name in files if gitfolder.INDEX.fullmatch(name)]
    copies = {_cached(old): _cached(new) for old, new in copied.items()} if indexes else {}
    owner = owner or (os.geteuid() or ID_FOR_ROOT, (os.geteuid() and os.getegid()) or ID_FOR_ROOT)
    rewritten = {}
    for folder, name in indexes:
        with suppress(ValueError):  # git inside will say what is wrong with it
            index = gitindex.read(folders[folder].get, name, folders[folder].get("config", b""))
            refreshed = index._replace(items=[_refreshed(item, copies, owner) for item in index.items])
            if changed := _rewrite(top, path := f"{folder}/{name}", gitindex.render(refreshed)):
                rewritten[path] = changed
    return rewritten


def _cached(identity: tuple[int, ...]) -> tuple[int, ...]:
    """The inode, size, mtime and ctime, as far as an index holds them."""
    return (identity[1] & LOW_BITS, identity[2] & LOW_BITS, *identity[3:]) if identity[2:] else ()


def _refreshed(item: gitindex.Item, copies: Mapping[Identity, Identity], owner: Owner) -> gitindex.Item:
    ctime, ctime_ns, mtime, mtime_ns, device, inode, mode, _, _, size = gitindex.STATUS.unpack(item.status)
    copy = copies.get((inode, size, mtime * NANOSECONDS + mtime_ns, ctime * NANOSECONDS + ctime_ns))
    if not copy:
        return item
    fields = (*divmod(copy[3], NANOSECONDS), mtime, mtime_ns, device, copy[0], mode)
    return item._replace(status=gitindex.STATUS.pack(*fields, *owner, size))


def _rewrite(top: int, path: str, content: bytes) -> tuple[Identity, Identity] | None:
    with closing(open_beneath(top, path, os.O_PATH)) as place:
        before = os.fstat(place)
        if not (stat.S_ISREG(before.st_mode) and before.st_mode & stat.S_IWUSR):
            return None
        with open(itself := f"/proc/self/fd/{place}", "wb") as file:
            file.write(content)
        # Git rereads files that are as new as the index ("racy git"), so the index keeps its time.
        os.utime(itself, ns=(before.st_atime_ns, before.st_mtime_ns))
        return entry_of(before).identity, entry_of(os.fstat(place)).identity
