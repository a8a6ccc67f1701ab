"""What one sandbox can do to the host's files, as read from its plan."""

import os
import stat
from collections.abc import Iterator

from fumehood.errors import PolicyError
from fumehood.ipc.plan import Plan
from fumehood.planner.view import ancestry
from fumehood.workspace.files.host import Host

NOTHING, READ, WRITE = range(3)
# A stage counts as written, since `apply` will write it.
GRANTS = {"system": READ, "read": READ, "write": WRITE, "stage": WRITE}
MASKS = {"protect": READ, "hide": NOTHING}


class HostAccess:
    def __init__(self, plan: Plan) -> None:
        self.places: dict[str, int] = {}  # the access to each, and to all beneath it up to the next one
        self.fixed = {mount.target for mount in plan.mounts}  # a mount point cannot be renamed or replaced
        self._granted: dict[tuple[int, int], list[str]] = {}  # by device and inode
        for mount in plan.mounts:
            if mount.kind in MASKS:
                self.places[mount.target] = MASKS[mount.kind]
            elif mount.kind in GRANTS:
                found = _stat(mount.source)
                # Data goes both ways through these, even on a read-only mount.
                talks = found and (stat.S_ISSOCK(found.st_mode) or stat.S_ISFIFO(found.st_mode))
                self.places[mount.source] = WRITE if talks else GRANTS[mount.kind]
                if found:
                    self._granted.setdefault((found.st_dev, found.st_ino), []).append(mount.source)
        for link, _ in plan.symlinks:  # replacing one on the host would redirect this sandbox's next start
            if os.path.islink(link):
                self.places.setdefault(link, READ)

    def access(self, path: str) -> int:
        return max(map(self._by_name, self._names(path)))

    def sees_any_of(self, path: str) -> bool:
        beneath = (place for place in self.places if path in ancestry(place))
        return any(self.access(place) != NOTHING for place in (path, *beneath))

    def can_replace(self, path: str) -> bool:
        """Whether it can write the file, or make its path lead elsewhere."""
        found = Host().trace(path)
        real = found.real if found.mode else os.path.realpath(path)
        steps = {step for place in (real, *found.links) for step in ancestry(place)} - self.fixed
        return WRITE in map(self.access, (real, *map(os.path.dirname, steps)))

    def may_hold_a_link_to(self, path: str) -> bool:
        """Whether the file has hard links, which may be anywhere on a disk where this sandbox writes."""
        found = _stat(os.path.realpath(path))
        if not found or found.st_nlink == 1:
            return False
        written = (_stat(place) for place, access in self.places.items() if access == WRITE)
        return any(place and place.st_dev == found.st_dev for place in written)

    def _by_name(self, path: str) -> int:
        return next((self.places[step] for step in ancestry(path) if step in self.places), NOTHING)

    def _names(self, path: str) -> Iterator[str]:
        """The path, and the same place beneath a grant that is a bind mount or a hard link of it."""
        yield path
        for step in ancestry(path):
            if found := _stat(step):
                for grant in self._granted.get((found.st_dev, found.st_ino), ()):
                    yield grant + path[len(step) :]


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # so out of a sandbox's reach too
        return None
    except OSError as error:
        raise PolicyError(f"cannot tell who could reach {path}: {error.strerror}", "correct it") from None
