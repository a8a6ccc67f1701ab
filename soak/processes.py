"""The soak's own descendants: which part of Fumehood each is, what it holds, and killing one."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fumehood.kernel.pidfd import pidfd_open, pidfd_send_signal

TITLES = {
    b"fumehood-launcher": "launcher",
    b"fumehood-forker brokers": "fork server",
    b"fumehood-forker fronts": "front fork server",
    b"fumehood-forker names": "DNS fork server",
    b"fumehood-forker parsers": "parser fork server",
    b"fumehood-parser": "parser",
    b"fumehood-front": "front",
    b"fumehood-broker": "broker",
    b"fumehood-dns": "DNS parser",
}


class Process(NamedTuple):
    pid: int
    born: int  # with the pid, this names one process for good
    part: str

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def memory(self) -> tuple[float, float]:
        """In MB: anonymous memory, which unlike Pss does not depend on other processes; and the peak RSS."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        anonymous, swapped, peak = (
            int(status.partition(name)[2].split()[0]) * 1024 / 1e6
            for name in ("RssAnon:", "VmSwap:", "VmHWM:")
        )
        return anonymous + swapped, peak

    def kill(self) -> bool:
        """False if it has gone. The pidfd comes before the check, so a reused number is never hit."""
        with suppress(ProcessLookupError, FileNotFoundError):
            pidfd = pidfd_open(self.pid)
            try:
                if parent_and_birth(self.pid)[1] == self.born:
                    pidfd_send_signal(pidfd, signal.SIGKILL)
                    return True
            finally:
                os.close(pidfd)
        return False


def parent_and_birth(pid: int) -> tuple[int, int]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read().rpartition(b")")[2].split()
    return int(fields[1]), int(fields[19])


def descendants(caller: int) -> list[Process]:
    """The soak is a subreaper, so an orphan is still among them."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            parent, born = parent_and_birth(pid)
            children[parent].append((pid, born))
    found = [Process(os.getpid(), 0, "soak")]
    for parent in found:
        for pid, born in children.pop(parent.pid, ()):
            with suppress(OSError):
                if born >= parent.born:  # or else its parent was an earlier holder of that number
                    found.append(Process(pid, born, "caller" if pid == caller else part_of(pid, parent.part)))
    return found[1:]


def part_of(pid: int, parent: str) -> str:
    title = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0]
    if not title:
        return "zombie"
    if title == b"fumehood-forker parsers":  # the caller may have one too
        return TITLES[title]
    by_parent = {"caller": "supervisor", "launcher": "init"}
    return by_parent.get(parent) or TITLES.get(title) or f"other ({os.fsdecode(title)})"


def reap_orphans(caller: int) -> None:
    with suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != caller:
            os.waitpid(ended.si_pid, 0)
