"""Keeps the chosen part of /etc as a copy in the state folder, and notices when the host's has changed.

In `etc/` there, NAME is a copy, NAME.lock is held by each sandbox that uses it, and KEY.index says which copy
is current and what it was made from. All of it is a cache, which is made again if it is missing or damaged.
"""

import _thread
import binascii
import os
import time
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from fumehood.ipc.inside import STATUS_FOLDER
from fumehood.ipc.plan import Mount
from fumehood.planner.layout import Layout
from fumehood.workspace.files import TICK_NS
from fumehood.workspace.files.host import CtimeStamp, boot_id, ctime_stamp

if TYPE_CHECKING:
    from fumehood.planner.etc import EtcSelection

VERSION = 4  # of the index, and of the rules in etc.py
ROOT = ""  # a prefix for each host path; tests point it to a system of their own
PACKAGED = "what packages put there"
# A stale copy is harmless, as it never holds an administrator's edit. So not each launch checks every file.
RECHECK_SECONDS = 1
MAX_KNOWN = 16


class EtcIndex(msgspec.Struct, array_like=True):
    key: bytes
    name: str
    stamps: dict[bytes, CtimeStamp]  # the package databases come first
    databases: int
    originals: tuple[bytes, ...]
    system_links: tuple[str, ...]

    def is_current(self, count: int | None = None) -> bool:
        return all(ctime_stamp(path) == was for path, was in islice(self.stamps.items(), count))


class Etc(NamedTuple):
    folder: str  # empty if no copy could be stored; then the plan itself carries the content
    originals: tuple[bytes, ...]  # for the Landlock level, which can only grant the host's own files
    system_links: tuple[str, ...]  # the programs in /usr/bin that lead elsewhere, which take too long to find
    selection: "EtcSelection | None" = None

    def add_to(self, layout: Layout) -> None:
        if not (chosen := self.selection):
            layout.mounts["/etc"] = Mount("packaged", "/etc", why=PACKAGED)
            layout.mounts[STATUS_FOLDER] = Mount("packaged", STATUS_FOLDER, why="the status file")
            return
        folders = {f"{path}/": b"" for path in sorted(chosen.folders) if not layout.visible(path)}
        layout.files = folders | {path: content for path, (content, _) in chosen.files.items()} | layout.files
        layout.links = chosen.links | layout.links


_known: dict[tuple[str, bytes], tuple[Etc, EtcIndex, float]] = {}  # with when it was last checked in full
_making = _thread.allocate_lock()  # reading the package databases takes megabytes, so one thread does it


def _after_fork() -> None:
    global _making
    _making = _thread.allocate_lock()


os.register_at_fork(after_in_child=_after_fork)


def current(state: str, hidden: tuple[str, ...], is_live: bool) -> Etc:
    """`is_live`: the sandbox will read the host's own files, so each is checked now, and none is copied."""
    key, now = os.fsencode("\0".join([str(VERSION), ROOT, str(is_live), *hidden])), time.monotonic()
    if known := _known.get((state, key)):
        etc, index, checked = known
        is_recent = now - checked < RECHECK_SECONDS and not is_live
        if index.is_current(index.databases if is_recent else None) and _mark_used(etc.folder, is_recent):
            _known[state, key] = etc, index, checked if is_recent else now
            return etc
    with _making:
        etc, index = _load_or_make(os.path.realpath(f"{state}/etc"), key, hidden, is_live)
    if len(_known) >= MAX_KNOWN:
        _known.clear()
    _known[state, key] = etc, index, now
    return etc


def _mark_used(folder: str, is_recent: bool = False) -> bool:
    """False if the copy is gone."""
    try:
        if folder and not is_recent:
            os.utime(f"{folder}.lock")
    except OSError:
        return False
    return not folder or os.path.isdir(folder)


def _load_or_make(store: str, key: bytes, hidden: tuple[str, ...], is_live: bool) -> tuple[Etc, EtcIndex]:
    # A copy serves one boot: a power cut may have lost its content, and hosts may share a home folder.
    key += boot_id().encode()
    index_path = f"{store}/{binascii.crc32(key):08x}.index"
    try:
        with open(index_path, "rb") as file:
            index = msgspec.msgpack.decode(file.read(), type=EtcIndex)
        folder = index.name and f"{store}/{index.name}"
        if (
            index.key == key
            and (is_live or index.name.isalnum())
            and index.is_current()
            and _mark_used(folder)
        ):
            return Etc(folder, index.originals, index.system_links), index
    except (OSError, ValueError, msgspec.MsgspecError):
        pass
    from fumehood.planner import etc_store
    from fumehood.planner.etc import EtcSelection
    from fumehood.planner.packages import DATABASES

    stable_before = time.time_ns() - TICK_NS
    chosen = EtcSelection(ROOT, hidden)
    # File times are coarse. What changed a moment ago gets a stamp that fails, and is looked at again.
    stamps = {
        os.fsencode(p): (0, 0) if it and it[1] > stable_before else it for p, it in chosen.stamps.items()
    }
    originals = tuple(map(os.fsencode, sorted(chosen.originals))) if is_live else ()
    index = EtcIndex(key, "", stamps, len(DATABASES), originals, chosen.system_links)
    try:
        etc_store.prepare(store)
        index.name = "" if is_live else etc_store.add(store, chosen, key)
        etc_store.write_index(index_path, msgspec.msgpack.encode(index))
    except OSError:
        return Etc("", originals, index.system_links, chosen), index
    return Etc(index.name and f"{store}/{index.name}", originals, index.system_links), index
