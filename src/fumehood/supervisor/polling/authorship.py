"""How much of a disk's growth can be a sandbox's own doing. Others may write in its workspace too."""

import resource
import time
from collections.abc import Callable

from fumehood.supervisor.polling import processes
from fumehood.supervisor.polling.processes import GONE, ProcessTree

PAGE = resource.getpagesize()
REAP_SECONDS = 0.1  # for a parent to wait for a child that has ended
Key = tuple[int, int]  # a process's pid and start


class Authorship:
    """Compares the disk's growth with the kernel's count of what each process and its children wrote."""

    def __init__(self, is_in_memory: bool) -> None:
        self.is_in_memory = is_in_memory  # then a write through a mapping shows only as a page fault
        self.suspected = 0  # the growth while any of the sandbox's processes ran
        self.written = 0  # the most that they can have written
        self.mapped = 0  # the part of that which only page faults suggest
        self.excused = 0  # the growth that was not their writing
        self.pending = 0  # the part of that which a process that was ending may yet account for
        self.cpu: dict[Key, int] = {}
        self.reaped = 0
        self.counts: dict[Key, tuple[int, int]] = {}  # bytes written, and page faults
        self.totals = 0, 0  # the highest
        self.hidden: dict[Key, float] = {}  # since when each one's counts cannot be read
        self.charged: set[Key] = set()  # those of them for which the worst has been assumed
        self.was_behind = False
        self.loses_counts = False  # a child's counts reach its parent only if the parent waits for it

    def update(self, tree: ProcessTree, growth: int, growth_by_now: Callable[[], int]) -> bool:
        """Returns whether the sandbox has run since the last call.

        The disk's growth since then is read before and after the processes are, as they may write meanwhile.
        A process that is ending, as one always is in a build, shows in its parent's counts by the next call.
        """
        cpu = self.cpu
        is_unreadable = self.read(tree)
        awaited = [since for key, since in self.hidden.items() if key not in self.charged]
        is_whole = not (tree.is_changing or awaited)
        # Nobody may read init's own count of writes, so what it has waited for is not known.
        reaped = tree.init.reaped_faults if tree.init else -1
        has_lost_some = reaped != self.reaped or any(time.monotonic() - at > REAP_SECONDS for at in awaited)
        has_run = has_lost_some or not is_whole or cpu != self.cpu
        totals = tuple(sum(count[n] for count in self.counts.values()) for n in (0, 1))
        wrote, faults = totals[0] - self.totals[0], totals[1] - self.totals[1]
        is_behind = is_whole and not has_lost_some and min(wrote, faults) < 0
        self.loses_counts |= is_behind and self.was_behind  # one listing can miss a process
        self.reaped, self.was_behind = reaped, is_behind
        written = suspected = growth_by_now() if has_run else 0
        if has_lost_some or is_unreadable or self.loses_counts:
            self.written += self.pending
            self.excused = max(self.excused - self.pending, 0)
            self.totals, self.pending, self.charged = (totals[0], totals[1]), 0, set(self.hidden)
        else:
            mapped = max(faults, 0) * PAGE * self.is_in_memory
            written = max(wrote, 0) + mapped
            self.mapped += mapped
            self.totals = max(totals[0], self.totals[0]), max(totals[1], self.totals[1])
            self.pending = 0 if is_whole and not is_behind else max(self.pending + suspected - written, 0)
        self.suspected += suspected
        self.written += written
        self.excused += max(growth - written, 0)
        return has_run

    def read(self, tree: ProcessTree) -> bool:
        """Returns whether a process that is alive keeps its counts from view."""
        is_unreadable = False
        cpu, counts, hidden = {}, {}, {}
        for process in tree.members:
            key = process.pid, process.started
            self.loses_counts |= process.ignores_children
            try:
                if process.threads:
                    cpu[key] = processes.cpu_time_ns(process)
                    io = processes.read_counters(f"/proc/{process.pid}/io")
                    counts[key] = io[b"wchar"] + io[b"write_bytes"], process.faults + process.reaped_faults
            except GONE:
                pass
            except PermissionError:
                is_unreadable |= processes.is_alive(process.folder)
            if key not in counts:
                counts[key], hidden[key] = (
                    self.counts.get(key, (0, 0)),
                    self.hidden.get(key, time.monotonic()),
                )
        self.cpu, self.counts, self.hidden = cpu, counts, hidden
        return is_unreadable

    def share(self, growth: int, unwritten: float, missed: int) -> int:
        """The sandbox's part of its folders' growth. `missed` is the growth while it had no process."""
        possible = self.written + min(unwritten, self.suspected)
        return int(min(growth, max(possible, growth - self.excused - missed)))
