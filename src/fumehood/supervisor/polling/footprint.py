"""The memory that one sandbox holds, with each page counted once. The page cache is not part of it."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import BinaryIO

from fumehood.kernel import kcmp
from fumehood.kernel.memfd import memfd_create
from fumehood.supervisor.polling import processes
from fumehood.supervisor.polling.processes import GONE, ProcessInfo

PRIVATE, SHARED, FILES, SYSV = "processes' own", "shared memory", "files in memory", "System V objects"
INODE_BYTES = 1024  # about what the kernel needs for a file in a tmpfs
# The bytes that one unit of a column stands for, in each table of /proc/sysvipc.
IPC_COLUMNS = {"shm": {b"rss": 1, b"swap": 1}, "msg": {b"cbytes": 1, b"qnum": 64}, "sem": {b"nsems": 64}}


@cache
def shared_memory_device() -> int:
    """The kernel's own tmpfs, which holds memfds, anonymous shared mappings and System V segments."""
    fd = memfd_create("probe")
    try:
        return os.fstat(fd).st_dev
    finally:
        os.close(fd)


class Footprint:
    def __init__(self, alive: list[ProcessInfo]) -> None:
        """Reads only the counters that the kernel keeps ready, and shows for any process."""
        self.status: dict[ProcessInfo, dict[bytes, int]] = {}
        for process in alive:
            with suppress(*GONE):
                self.status[process] = processes.read_counters(f"{process.folder}/status")
        self.weights = {
            process: sum(status.get(name, 0) for name in (b"RssAnon", b"VmSwap", b"VmPTE"))
            for process, status in self.status.items()
        }
        self.resident = sum(self.weights.values())  # too much, if they share pages
        self.largest = max(self.weights.values(), default=0)
        self.parts = Counter[str]()
        self.shared = 0  # the part that the host counts as Shmem
        self.most_unseen = 0.0

    @property
    def total(self) -> int:
        return self.parts.total()

    def is_confirmed_by(self, later: "Footprint") -> bool:
        is_same = [process.pid for process in self.status] == [process.pid for process in later.status]
        return is_same and self.most_unseen < math.inf

    def count_largest(self) -> int:
        self.parts[PRIVATE] = self.largest
        return self.largest

    def count_processes(self, has_scratch: bool) -> Iterator[None]:
        memfds: dict[int, int] = {}  # bytes, by inode
        mapped: dict[ProcessInfo, dict[int, int]] = {}  # how far into each inode
        threads = {process.pid: process.threads[0] for process in self.status}
        for process, status in self.status.items():
            parent = threads.get(process.parent)
            if parent and kcmp.is_shared(kcmp.KCMP_VM, parent, process.threads[0]):
                self.weights[process] = 0  # as after vfork
            else:
                self.weights[process] = self._private(process, status)
            self.parts[PRIVATE] += self.weights[process]
            self.weights[process] += self._open_memfds(process, memfds)
            mapped[process] = self._mapped(process)
            yield
        self._add_shared(SHARED, sum(memfds.values()))
        yield from self._count_mappings(mapped, memfds)
        if has_scratch and self.status:
            self._count_scratch()

    def _private(self, process: ProcessInfo, status: dict[bytes, int]) -> int:
        try:
            shares = processes.read_counters(f"{process.folder}/smaps_rollup")
            return shares[b"Pss_Anon"] + shares[b"SwapPss"] + status.get(b"VmPTE", 0)
        except GONE:  # or only that thread has ended
            return self.weights[process] if processes.is_alive(f"/proc/{process.pid}") else 0
        except (PermissionError, KeyError):
            return self.weights[process]

    def _open_memfds(self, process: ProcessInfo, memfds: dict[int, int]) -> int:
        """Returns the bytes of those that no earlier process has."""
        added = 0
        try:
            for path, name in processes.nameless_files(process):
                with suppress(*GONE):
                    if name.startswith(b"/memfd:") and (found := os.stat(path)).st_ino not in memfds:
                        memfds[found.st_ino] = found.st_blocks * 512
                        added += found.st_blocks * 512
        except PermissionError:
            self._on_unreadable(process)
        return added

    def _mapped(self, process: ProcessInfo) -> dict[int, int]:
        ends: dict[int, int] = {}
        try:
            for mapping, _ in processes.nameless_mappings(process):
                if mapping.device == shared_memory_device() and not mapping.is_sysv:
                    ends[mapping.inode] = max(ends.get(mapping.inode, 0), mapping.end)
        except GONE:
            pass
        except PermissionError:
            self._on_unreadable(process)
        return ends

    def _count_mappings(
        self, mapped: dict[ProcessInfo, dict[int, int]], memfds: dict[int, int]
    ) -> Iterator[None]:
        """With no descriptor, only the pages that are mapped show. The rest of each is `most_unseen`."""
        ends: dict[int, int] = {}
        resident = 0
        for process, own in mapped.items():
            if not (inodes := own.keys() - memfds.keys()):
                continue
            ends |= {inode: max(ends.get(inode, 0), own[inode]) for inode in inodes}
            with suppress(*GONE, PermissionError):
                for mapping, share in processes.nameless_mappings(process, "smaps"):
                    if (
                        mapping.inode in inodes
                        and mapping.device == shared_memory_device()
                        and not mapping.is_sysv
                    ):
                        resident += share
                        self.weights[process] += share
            yield
        self._add_shared(SHARED, min(resident, sum(ends.values())))
        self.most_unseen += max(sum(ends.values()) - resident, 0)

    def _count_scratch(self) -> None:
        """All scratch folders are one tmpfs. The workload cannot change what its root or /dev/shm is."""
        for process in self.status:
            with suppress(*GONE, PermissionError):
                found = os.statvfs(f"{process.folder}/root/dev/shm")
                self.parts[FILES] += (found.f_files - found.f_ffree) * INODE_BYTES
                return self._add_shared(FILES, (found.f_blocks - found.f_bfree) * found.f_frsize)
        self.most_unseen = math.inf
        return None

    def count_ipc(self, tables: Mapping[str, BinaryIO | OSError | None]) -> None:
        for name, table in list(tables.items()):
            if isinstance(table, FileNotFoundError):  # a kernel without System V IPC
                continue
            if table is None or isinstance(table, OSError):
                self.most_unseen = math.inf
                continue
            with table:
                header = table.readline().split()
                columns = [(header.index(column), size) for column, size in IPC_COLUMNS[name].items()]
                total = sum(int(row[n]) * size for row in map(bytes.split, table) for n, size in columns)
            self.parts[SYSV] += total
            self.shared += total if name == "shm" else 0

    def _add_shared(self, part: str, size: int) -> None:
        self.parts[part] += size
        self.shared += size

    def _on_unreadable(self, process: ProcessInfo) -> None:
        if processes.is_alive(process.folder):
            self.most_unseen = math.inf
