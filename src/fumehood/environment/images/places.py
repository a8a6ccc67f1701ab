"""Finds and opens a local image.

A workload may rewrite an image in its workspace. That gains it nothing, as every image is untrusted. But
with a link it could make the next run's root any other image on the machine, so its links are not followed.
"""

import errno
import os
import stat
from collections.abc import Sequence

from fumehood.errors import DeniedError, SetupError

MAX_LINKS = 40  # the kernel's limit


def resolve(path: str, writable: Sequence[str] = ()) -> str:
    """Like `realpath`, but refuses a link that lies in one of the `writable` folders."""
    path = os.path.expanduser(path)
    left = (path if os.path.isabs(path) else f"{os.getcwd()}/{path}").split("/")[::-1]
    here, links = "/", 0
    while left:
        step = os.path.normpath(os.path.join(here, left.pop()))
        try:
            target = os.readlink(step)
        except OSError:  # not a link; any other fault shows when it is opened
            here = step
            continue
        if is_beneath(here, writable):
            raise DeniedError(
                f"the image's path goes through {step!a}, a link that a sandbox could have made",
                f"if you mean the image at {os.path.realpath(path)!a}, name that path",
            )
        if (links := links + 1) > MAX_LINKS:
            raise SetupError(f"{path!a} goes through too many links", "name the image's real path")
        here = "/" if os.path.isabs(target) else here
        left += target.split("/")[::-1]
    return here


def is_beneath(path: str, folders: Sequence[str]) -> bool:
    """As it is written, or with its links resolved."""
    paths = (f"{os.path.abspath(path)}/", f"{os.path.realpath(path)}/")
    tops = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
    return any(one.startswith(tops) for one in paths)


def open_beneath(folder: int | None, path: str) -> int:
    """Follows no link, and opens neither a pipe nor a device. Without `folder`, the path is absolute."""
    fd = os.open("/", os.O_PATH) if folder is None else os.dup(folder)
    try:
        for name in filter(None, path.split("/")):
            if name == "..":
                raise OSError(errno.EXDEV, "it leads out of the image")
            fd, above = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd), fd
            os.close(above)
            if stat.S_IFMT(mode := os.fstat(fd).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                what = "a symbolic link, which is not followed" if stat.S_ISLNK(mode) else "not a plain file"
                raise OSError(errno.ELOOP, f"{name!a} is {what}")
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    finally:
        os.close(fd)
