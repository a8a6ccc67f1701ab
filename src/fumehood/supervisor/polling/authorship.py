"""How much of a disk's growth can be a sandbox's own doing. Others may write in its workspace too."""

import resource
from collections.abc import Callable

from fumehood.supervisor.polling import processes
from fumehood.supervisor.polling.processes import GONE, Family

PAGE = resource.getpagesize()


class Authorship:
    """Compares the disk's growth with the kernel's count of what each process and its children wrote."""

    def __init__(self, is_in_memory: bool) -> None:
        self.is_in_memory = is_in_memory  # then a write through a mapping shows only as a page fault
        self.suspected = 0  # the growth while any of the sandbox's processes ran
        self.written = 0  # the most that they can have written
        self.excused = 0  # the growth that was not their writing
        self.cpu: dict[tuple[int, int], int] = {}
        self.reaped = 0
        self.ended: set[tuple[int, int]] = set()
        self.counts: dict[tuple[int, int], tuple[int, int]] = {}  # bytes written, and page faults
        self.totals: tuple[int, int] | None = (0, 0)
        self.loses_counts = False  # a child's counts reach its parent only if the parent waits for it

    def update(self, family: Family, growth: int, growth_by_now: Callable[[], int]) -> bool:
        """Returns whether the sandbox has run since the last call.

        The disk's growth since then is read before and after the processes are, as they may write meanwhile.
        """
        is_known = not family.is_changing
        cpu, counts, ended = {}, {}, set()
        for process in family.members:
            key = process.pid, process.started
            self.loses_counts |= process.ignores_children
            if not process.threads:
                ended.add(key)
                counts[key] = self.counts.get(key, (0, 0))
                continue
            try:
                cpu[key] = processes.cpu_time_ns(process)
                io = processes.figures(f"/proc/{process.pid}/io")
                counts[key] = io[b"wchar"] + io[b"write_bytes"], process.faults + process.reaped_faults
            except (*GONE, PermissionError):
                is_known = False
        # Nobody may read init's own count of writes, so what it has waited for is not known.
        reaped = family.init.reaped_faults if family.init else -1
        has_lost_some = reaped != self.reaped or not ended <= self.ended
        has_run = has_lost_some or family.is_changing or cpu != self.cpu
        totals = sum(count[0] for count in counts.values()), sum(count[1] for count in counts.values())
        written = suspected = growth_by_now() if has_run else 0
        if has_run and is_known and self.totals and not has_lost_some:
            wrote, faults = totals[0] - self.totals[0], totals[1] - self.totals[1]
            self.loses_counts |= wrote < 0 or faults < 0
            if not self.loses_counts:
                written = wrote + faults * PAGE * self.is_in_memory
        self.suspected += suspected
        self.written += written
        self.excused += max(growth - written, 0)
        self.cpu, self.reaped, self.ended, self.counts = cpu, reaped, ended, counts
        self.totals = totals if is_known else None
        return has_run

    def share(self, growth: int, unwritten: float, missed: int) -> int:
        """Of the growth of its folders. `missed` is the disk's growth while the sandbox had no process."""
        possible = self.written + min(unwritten, self.suspected)
        return int(min(growth, max(possible, growth - self.excused - missed)))
