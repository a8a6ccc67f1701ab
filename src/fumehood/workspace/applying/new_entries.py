"""Makes one new entry on the host, under a spare name, with its content, owner, attributes and time."""

import os
import stat
import time
from contextlib import suppress

from fumehood.errors import ConflictError
from fumehood.workspace.applying.updates import Update, final_mode
from fumehood.workspace.files import attributes, nofollow
from fumehood.workspace.files.tree import FOLDER, closing
from fumehood.workspace.staging.changes import Change
from fumehood.workspace.staging.stage import Stage


def make(stage: Stage, update: Update, at: int, name: str, *, sync: bool) -> None:
    """A new folder has mode 0700 until the journal sets its final mode."""
    assert update.new
    if update.new.kind == "dir":
        os.mkdir(name, 0o700, dir_fd=at)
        with closing(os.open(name, FOLDER, dir_fd=at)) as fd:
            _give_owner(fd, update.owner)
            if update.attributes is not None:
                attributes.write(fd, update.attributes, os.fstat(fd).st_mode & stat.S_ISGID | 0o700)
    elif update.new.kind == "link":
        os.symlink(update.new.target or "", name, dir_fd=at)
        set_time(update, at, name)
    else:
        with closing(os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at)) as fd:
            _fill(stage, update, fd)
            _give_access(stage, update, fd)
            set_time(update, at, name)
            if sync:
                os.fsync(fd)
    if sync:
        with nofollow.reopened(at) as fd:
            os.fsync(fd)


def set_time(update: Update, at: int, name: str) -> None:
    if update.time is not None:
        os.utime(name, ns=(time.time_ns(), update.time), dir_fd=at, follow_symlinks=False)


def _fill(stage: Stage, update: Update, fd: int) -> None:
    if update.content is not None:
        with open(fd, "wb", closefd=False) as file:
            file.write(update.content)
        return
    with closing(stage.open_new(Change(update.path, None, update.new))) as source:
        if nofollow.content_hash(source, copy_to=fd) != update.digest:
            raise ConflictError(
                f"nothing was applied: the staged {update.path} changed after it was decided",
                "read `fumehood diff` again, and apply again",
            )


def _give_access(stage: Stage, update: Update, fd: int) -> None:
    mode, owner = final_mode(update), update.owner
    if update.old and update.old.kind == "file" and not owner:
        with nofollow.holder(stage.workspace, update.path) as (at, name):
            there = os.lstat(name, dir_fd=at)
            owner = there.st_uid, there.st_gid
            attributes.copy_labels(at, name, fd)
    if not _give_owner(fd, owner):
        mode &= ~0o70 | mode << 3  # the group is another now, and gets no more than everyone
    if update.attributes is None:
        os.fchmod(fd, mode)
    else:
        attributes.write(fd, update.attributes, mode)


def _give_owner(fd: int, owner: tuple[int, int] | None) -> bool:
    """True unless the group could not be kept. Only root can keep another user's ownership."""
    for uid in (owner[0], -1) if owner else ():
        with suppress(OSError):
            os.fchown(fd, uid, owner[1] if owner else -1)
            return True
    return owner is None
