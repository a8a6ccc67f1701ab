"""The host's end of a transfer. The sandbox may be changing the very folders that it reads and writes."""

import errno
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fumehood.api.file_records import file_error
from fumehood.api.handle import Handle
from fumehood.api.parameters import Path, encode
from fumehood.errors import DeniedError, FumehoodError, PolicyError
from fumehood.ipc.plan import MASKS
from fumehood.ipc.trees.entries import GUARDED, SECRET, Entry, beneath
from fumehood.ipc.trees.walk import Walk
from fumehood.ipc.trees.wording import reason
from fumehood.model import plain
from fumehood.workspace.files import nofollow
from fumehood.workspace.files.host import parent, within_any
from fumehood.workspace.sensitive import host_run, secret_files

MAX_LINKS = 40  # as the kernel's


@contextmanager
def host_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FumehoodError:
        raise
    except OSError as error:
        code, name = error.errno or errno.EIO, f"{os.fsdecode(path)}, on the host"
        if code == GUARDED:
            remedy = "download to another path; for a guarded file's changes, see `fumehood apply`"
            raise DeniedError(f"{os.fsdecode(path)}: {reason(code)}", remedy) from None
        raise file_error(
            name, code, reason(code), "check that path: no link in its place is followed"
        ) from None


def locate(handle: Handle, path: Path, *, follow: bool) -> str:
    """The path with no link in it, but for its last name if not `follow`.

    A link is refused if it lies where the sandbox can write, since it may be the sandbox's. Whoever opens the
    result must follow no link, so that one which is swapped in later fails too.
    """
    if not (given := os.fsdecode(encode(path, "a path"))):
        raise PolicyError("the path on the host is empty", 'name a file, or "." for the current folder')
    writable = (*handle.plan.untrusted(), os.path.realpath(handle.state))
    names = (given if os.path.isabs(given) else f"{os.getcwd()}/{given}").split("/")[::-1]
    here, links = "/", 0
    while names:
        if (name := names.pop()) in ("", ".", ".."):
            here = parent(here) if name == ".." else here
        elif not os.path.islink(step := os.path.join(here, name)) or not (names or follow):
            here = step
        elif within_any(here, writable):
            raise DeniedError(
                f"{plain(step)} is a link in a folder that the sandbox can write, so it is not followed",
                "if you trust the link, name the path that it leads to",
            )
        elif (links := links + 1) > MAX_LINKS:
            raise OSError(errno.ELOOP, "too many links")
        else:
            names += (target := os.readlink(step)).split("/")[::-1]
            here = "/" if os.path.isabs(target) else here
    return here


def guarded_paths(handle: Handle) -> set[bytes]:
    """What the sandbox may not change on the host, and so a download from it may not either."""
    masks = [mount.target for mount in handle.plan.mounts if mount.kind in MASKS and mount.kind != "pin"]
    return set(map(os.fsencode, [*masks, os.path.realpath(handle.state)]))


def read_tree(handle: Handle, top: str, *, secrets: bool) -> Iterator[Entry]:
    """What the sandbox would not be shown is left out of a folder. A file that is named is always read."""
    plan = handle.plan
    hidden = {mount.target for mount in plan.hidden()} - set(plan.project.secrets)
    hidden = (hidden | {os.path.realpath(handle.state)}) - {top}
    folder, name = os.path.split(top)
    with nofollow.folder(folder) as at:
        for entry in Walk(os.fsencode(top), set(map(os.fsencode, hidden))).entries(
            at, os.fsencode(name or ".")
        ):
            if entry.code and not entry.path:
                raise OSError(entry.code, "the top cannot be read")
            if entry.path and entry.content is not None and not secrets:
                path = os.fsdecode(beneath(os.fsencode(top), entry.path))
                if path in plan.project.secrets or holds_secret(f"/{name}/{os.fsdecode(entry.path)}", entry):
                    entry.code, entry.content = SECRET, None
            yield entry


def holds_secret(path: str, entry: Entry) -> bool:
    """Judges the bytes that would be sent, so that the file cannot be swapped after the check."""
    is_config = "/.git/" in path and path.rpartition("/")[2] in host_run.CONFIGS
    if not (is_config or (kind := secret_files.kind_of(path))):
        return False
    rest = iter(entry.content or ())
    first = next(rest, b"")
    entry.content = itertools.chain([first], rest)
    if is_config:
        return secret_files.looks_secret(os.fsdecode(first))
    return bool(first and kind and kind.stand_in(os.fsdecode(first), ""))


def is_run_by_host(top: str, entry: Entry) -> bool:
    path = os.fsdecode(beneath(os.fsencode(top), entry.path))
    inner = path.rpartition("/.git/")[2] if "/.git/" in path else ""
    steers_git = inner in host_run.CONFIGS or (inner.startswith("hooks/") and not inner.endswith(".sample"))
    return steers_git or bool(host_run.reason(path))
