"""Control groups, v1 and v2: where they are mounted, who is in which, and their files."""

from __future__ import annotations

import os

from fumehood.kernel.procfs import read_bytes

PROC = "/proc"
UNIFIED = ""  # v2's place among the controllers: /proc/PID/cgroup lists it with no name


class Cgroup:
    """One cgroup: `folder` in the file system, `path` as /proc/PID/cgroup spells it, below `mount`."""

    __slots__ = ("folder", "mount", "path", "version")

    def __init__(self, version: int, mount: str, folder: str, path: str) -> None:
        self.version = version
        self.mount = mount
        self.folder = folder
        self.path = path

    def child(self, name: str) -> Cgroup:
        return Cgroup(self.version, self.mount, f"{self.folder}/{name}", f"{self.path.rstrip('/')}/{name}")

    def lineage(self) -> list[str]:
        """Its folder and those of the ancestors that the mount shows."""
        folders = [self.folder]
        while len(folders[-1]) > len(self.mount):
            folders.append(os.path.dirname(folders[-1]))
        return folders

    def has(self, file: str) -> bool:
        return os.access(f"{self.folder}/{file}", os.F_OK)

    def read(self, file: str) -> str:
        return read(f"{self.folder}/{file}")

    def write(self, file: str, value: object) -> None:
        path = f"{self.folder}/{file}"
        fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(fd, str(value).encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            os.close(fd)

    def count(self, file: str, key: str) -> int:
        """One number from a file of `key number` lines."""
        words = self.read(file).split()
        return int(words[words.index(key) + 1])

    def open_join(self) -> int:
        """A process that writes "0" here joins. The kernel checks the opener's credentials."""
        # `tasks` moves just the writing thread, so the kernel skips a host-wide lock that costs milliseconds.
        return os.open(f"{self.folder}/{'tasks' if self.version == 1 else 'cgroup.procs'}", os.O_WRONLY)

    def remove(self) -> bool:
        """Whether it is gone. The kernel refuses while a process is in it."""
        try:
            os.rmdir(self.folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True


def read(path: str) -> str:
    return os.fsdecode(read_bytes(path)).removesuffix("\n")


def membership(pid: int | str = "self") -> dict[str, str]:
    """The process's cgroup path for each v1 controller, and for UNIFIED."""
    paths = {}
    for line in read(f"{PROC}/{pid}/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        for controller in controllers.split(","):
            paths[controller] = path
    return paths


def mounts() -> list[tuple[list[str], Cgroup]]:
    """The top of each cgroup mount, with its controllers. The latest comes first, as it covers the others."""
    found = []
    for line in reversed(read(f"{PROC}/self/mountinfo").split("\n")):
        before, _, after = line.partition(" - ")
        if after.startswith(("cgroup ", "cgroup2 ")):
            path, folder = map(_unescape, before.split(" ")[3:5])
            version = 2 if after.startswith("cgroup2") else 1
            controllers = [UNIFIED] if version == 2 else after.rpartition(" ")[2].split(",")
            found.append((controllers, Cgroup(version, folder, folder, path)))
    return found


def own() -> dict[str, Cgroup]:
    """This process's cgroups, by controller, as far as a mount shows them."""
    try:
        paths = membership()
    except FileNotFoundError:  # a kernel without cgroups
        return {}
    found: dict[str, Cgroup] = {}
    for controllers, top in mounts():
        for controller in paths.keys() & controllers:
            if group := _descend(top, top.path, paths[controller]):
                found.setdefault(controller, group)
    return found


def unified_at(folder: str) -> Cgroup | None:
    """The v2 cgroup that a folder is, if it is one."""
    folder = os.path.realpath(folder)
    for _, top in mounts():
        if top.version == 2 and (group := _descend(top, top.folder, folder)):
            return group if group.has("cgroup.controllers") else None
    return None


def _descend(top: Cgroup, start: str, end: str) -> Cgroup | None:
    if end == start:
        return top
    prefix = start.rstrip("/") + "/"
    # ".." is how the kernel writes a cgroup that lies outside the reader's cgroup namespace.
    if not end.startswith(prefix) or ".." in end[len(prefix) :].split("/"):
        return None
    return top.child(end[len(prefix) :])


def _unescape(field: str) -> str:
    first, *rest = field.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)
