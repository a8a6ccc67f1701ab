"""After a restore, tells git that the files which were written anew are those that it knew.

It parses a workload's indexes, so it runs in the caller and not in the supervisor.
"""

import os
from contextlib import ExitStack, suppress

from fumehood.environment.snapshots.listing import CONTAINED, Listing, Tree
from fumehood.environment.snapshots.packs import STAGE, Packs
from fumehood.environment.snapshots.records import Record
from fumehood.environment.snapshots.stages import beneath
from fumehood.ipc.plan import Plan
from fumehood.kernel.mount import open_exactly
from fumehood.workspace.files.tree import FOLDER, closing, entry_of, open_beneath
from fumehood.workspace.git import gitfolder
from fumehood.workspace.staging.indexes import Identity, indexes_in, refresh_indexes


def refresh(state: str, record: Record, plan: Plan, root: int, *, at_start: bool) -> None:
    with ExitStack() as stack:
        index = Packs(state, stack).index(record.packs[-1])
    trees = index.trees | {"/": index.worktrees}
    if STAGE in trees and not at_start:  # a new stage has been seen to
        trees[plan.workspace] = beneath(trees[STAGE], "files")
    for place, listing in trees.items():
        tops = (path.removesuffix("/index") for path in listing if path.endswith("/index"))
        if place != STAGE and (folders := [top for top in tops if place == "/" or f"{top}/HEAD" in listing]):
            with Tree.at(place, root) as tree:
                copies = _copies(tree.top, listing)
                for folder in folders if copies else ():
                    with suppress(OSError):
                        _refresh_one(tree.top, folder, copies, (plan.uid, plan.gid))


def _copies(top: int, listing: Listing) -> dict[Identity, Identity]:
    """From each file as it was saved to the file as it is, unless a command has changed it already."""
    found = {}
    for path, item in listing.items():
        if not item.is_folder and not gitfolder.is_inside(path):
            with suppress(OSError), closing(open_exactly(path, os.O_NOFOLLOW, top, CONTAINED)) as fd:
                now = entry_of(os.fstat(fd)).identity
                if now != item.identity and now[2:4] == item.identity[2:4]:
                    found[item.identity] = now
    return found


def _refresh_one(top: int, folder: str, copies: dict[Identity, Identity], owner: tuple[int, int]) -> None:
    """Under git's own lock, since another client's command may have started."""
    with closing(open_beneath(top, folder, FOLDER)) as at:
        os.close(os.open("index.lock", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=at))
        try:
            refresh_indexes(top, {folder: indexes_in(top, folder, os.listdir(at))}, copies, owner)
        finally:
            os.unlink("index.lock", dir_fd=at)
