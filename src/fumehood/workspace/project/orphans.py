"""Before a launch, ends the review of runs whose supervisor was killed."""

import fcntl
import os
from contextlib import suppress

from fumehood.workspace.files.host import list_names

DAMAGED = (
    "{id} was cut short and its record is damaged, so what it left could not be held for review. Check its "
    "workspace for new files that the host runs, such as git hooks: see `fumehood diff {id}`."
)


def finish_orphans(state: str) -> list[str]:
    """Holds back what those runs left for the host to run, before anything takes it for the user's own.

    Returns what to tell the user. Every launch calls this, so it imports nothing until it has work.
    """
    words: list[str] = []
    for name in list_names(f"{state}/running"):
        with suppress(FileNotFoundError, BlockingIOError):
            if not name.startswith("."):
                words += _finish(state, f"{state}/running/{name}")
    return words


def _finish(state: str, folder: str) -> list[str]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)  # fails while its supervisor lives
        from msgspec import DecodeError

        from fumehood.workspace.files.tree import FOLDER, closing, remove_tree
        from fumehood.workspace.project import records
        from fumehood.workspace.project.run import ProjectRun

        words = []
        for id in os.listdir(folder):
            with suppress(FileNotFoundError), closing(os.open(place := f"{folder}/{id}", FOLDER)) as own:
                fcntl.flock(own, fcntl.LOCK_EX)  # another command may be at it, and must be waited for
                try:
                    record = records.load(place)
                except DecodeError:
                    record = None
                    words.append(DAMAGED.format(id=id))
                if record:
                    warnings = ProjectRun(state, place, record).finish({})
                    words += [f"{id} was cut short in {record.workspace}. {warning}" for warning in warnings]
                remove_tree(place)
        with suppress(OSError):
            os.rmdir(folder)
        return words
    finally:
        os.close(fd)
