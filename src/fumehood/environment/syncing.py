"""Gets layers onto the disk: with one flush for all their files, and for a snapshot's, in the background."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from fumehood.errors import SetupError
from fumehood.workspace.files import durable
from fumehood.workspace.files.tree import FOLDER, closing

FEW = 16  # folders; for more, one flush of the whole disk is quicker
DELAY = 2.0  # seconds, in which a burst of snapshots shares one flush

_timers: dict[str, threading.Timer] = {}  # by state folder, until the flush begins
_owed: dict[str, Callable[[str], None]] = {}


def flush_disk(folder: str) -> None:
    with closing(os.open(folder, FOLDER)) as fd:
        durable.flush_disk(fd)


def flush_folders(*folders: str) -> None:
    if len(folders) > FEW:
        return flush_disk(os.path.dirname(folders[0]))
    for folder in folders:
        with suppress(FileNotFoundError):  # another collector has removed it
            durable.flush_folder(folder)


def call_soon(flush: Callable[[str], None], state: str) -> None:
    """In a thread, and again when Python exits."""
    _owed[state] = flush
    timer = threading.Timer(DELAY, _flush, [state])
    timer.daemon = True
    if _timers.setdefault(state, timer) is timer:
        try:
            timer.start()
        except RuntimeError:  # there is no room for a thread, or Python is exiting
            _flush(state)


def _flush(state: str) -> None:
    _timers.pop(state, None)
    with suppress(SetupError):  # the layers stay marked, so the next flush of any process takes them
        _owed[state](state)


@atexit.register
def _flush_all() -> None:
    for state in list(_owed):
        _flush(state)


os.register_at_fork(after_in_child=_timers.clear)
