"""Init's side of a command: start it, signal it, reap it, and stop all that it started."""

from __future__ import annotations

import _socket
import ctypes
import errno
import os
import resource
import struct
import time

from fumehood.kernel.libc import libc
from fumehood.kernel.session import posix_spawn
from fumehood.launch import wire

SIGKILL = 9
IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE and SIGXFSZ, which a command must not inherit as ignored
TIOCSWINSZ = 0x5414
# The kernel has ignored this limit since Linux 2.4, yet every descendant inherits it, through setsid and
# double forks, and none can raise it. So it serves as the mark of one command's processes.
RLIMIT_LOCKS = 10


class Commands:
    def __init__(
        self, sock: _socket.socket, env: dict[bytes, bytes], oom_score: int, most_tasks: int
    ) -> None:
        self.most_tasks = most_tasks  # if an rlimit holds that, since the kernel does not count its refusals
        self.sock = sock
        self.env = env
        self.oom_score = oom_score
        self.own_score = os.read(oom_score, 16)
        hard = resource.getrlimit(RLIMIT_LOCKS)[1]
        self.first_mark = hard if 0 < hard < 2**62 else 2**62
        self.newest = 0  # serial
        self.last = -1  # the serial of the command that the sandbox ends with
        self.running: dict[int, int] = {}  # serial by pid
        self.ended: dict[int, list[int]] = {}  # wait status, CPU microseconds and peak bytes, by serial
        self.orphan_cpu = 0
        self.crowded = False  # the process limit was seen to be reached

    def spawn(
        self,
        fds: list[int],
        serial: int,
        argv: list[bytes],
        env: dict[bytes, bytes],
        cwd: bytes,
        window: tuple[int, int] | None,
        last: bool,
    ) -> None:
        """`fds` is standard output, error, then any input and channels. With a window, it is a terminal."""
        self.newest = serial
        if last:
            self.last = serial
        subject = cwd
        try:
            if window:
                fds = [self.open_terminal(serial, window)]
                # Opened after setsid, which makes it the controlling terminal.
                name = os.ttyname(fds[0])
                actions = [(os.POSIX_SPAWN_OPEN, fd, name, os.O_RDWR, 0) for fd in range(3)]
            else:
                actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in zip(fds, (1, 2, 0), strict=False)]  # type: ignore[misc]
                actions += renumber(fds[3:])
            os.chdir(cwd)
            subject = argv[0]
            resource.setrlimit(RLIMIT_LOCKS, (self.first_mark - serial,) * 2)
            self.running[self.execute(argv, self.env | env if env else self.env, actions)] = serial
        except OSError as error:
            missing = error.errno == errno.ENOENT and subject is not cwd
            why = "command not found" if missing else os.strerror(error.errno or 0)
            if fds:
                words = b"fumehood: %a: %s\n" % (os.fsdecode(subject[:200]), why.encode())
                try:  # noqa: SIM105
                    os.write(fds[0 if window else 1], words)
                except OSError:
                    pass  # the caller has already closed that stream
            self.ended[serial] = [(127 if missing else 126) << 8, 0, 0]
        wire.close_all(fds)
        if self.ended:
            self.reap()

    def start(self, path: bytes, argv: list[bytes], env: dict[bytes, bytes], actions: list) -> int:  # type: ignore[type-arg]
        return posix_spawn(path, argv, env, actions, IGNORED_BY_PYTHON)

    def execute(self, argv: list[bytes], env: dict[bytes, bytes], actions: list) -> int:  # type: ignore[type-arg]
        path = find_program(argv[0], env.get(b"PATH", b""))
        # The command inherits the top score, so that the kernel kills it for memory before it kills init.
        os.pwrite(self.oom_score, b"1000", 0)
        try:
            return self.start(path, argv, env, actions)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A script with no #! line, as in a shell.
            return self.start(b"/bin/sh", [b"sh", path, *argv[1:]], env, actions)
        finally:
            os.pwrite(self.oom_score, self.own_score, 0)

    def open_terminal(self, serial: int, window: tuple[int, int]) -> int:
        master, slave = os.openpty()
        self.hand_over_terminal(master, serial, window)
        return slave

    def hand_over_terminal(self, master: int, serial: int, window: tuple[int, int]) -> None:
        libc.ioctl(master, TIOCSWINSZ, ctypes.create_string_buffer(struct.pack("4H", *window, 0, 0)))
        wire.send(self.sock, wire.pack("terminal", serial), [master])
        os.close(master)

    def signal(self, serial: int, number: int) -> None:
        for pid, running in self.running.items():
            if running == serial:
                kill(-pid, number)

    def stop(self, serial: int) -> None:
        """Kills a command and all that it started, and leaves the sandbox's other commands alone."""
        if serial in self.running.values():
            self.count_tasks()
            self.sweep(serial)
            self.reap()

    def sweep(self, serial: int) -> None:
        before = self.orphan_cpu
        self.kill_processes_of(serial)
        self.ended[serial][1] += self.orphan_cpu - before

    def kill_processes_of(self, serial: int) -> None:
        if os.getpid() != 1:
            raise RuntimeError("only a PID 1 may take every process for its own")
        if serial == self.last:
            kill(-1, SIGKILL)
            self.collect(0)
        else:
            while marked := self.marked(serial):
                for pid in marked:
                    kill(pid, SIGKILL)
                time.sleep(0.001)
                self.collect(os.WNOHANG)

    def marked(self, serial: int) -> list[int]:
        others = (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")
        return [pid for pid in others if self.is_marked(pid, serial)]

    def is_marked(self, pid: int, serial: int) -> bool:
        try:
            owner = self.first_mark - resource.prlimit(pid, RLIMIT_LOCKS)[1]
        except ProcessLookupError:
            return False
        # A mark that was never given out is a process trying to hide.
        return owner == serial or owner > self.newest or self.running.get(pid) == serial

    def collect(self, options: int) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, options | 0x40000000)  # __WALL
            except ChildProcessError:
                return
            if not pid:
                return
            if os.WIFSTOPPED(status):  # only a child that made init its tracer
                kill(pid, SIGKILL)
                continue
            cpu = int((usage.ru_utime + usage.ru_stime) * 1e6)
            if pid in self.running:
                self.ended[self.running.pop(pid)] = [status, cpu, usage.ru_maxrss * 1024]
            else:
                self.orphan_cpu += cpu

    def count_tasks(self) -> None:
        if self.most_tasks and not self.crowded:
            tasks = 0
            for name in filter(str.isdigit, os.listdir("/proc")):
                try:  # noqa: SIM105
                    tasks += os.stat(f"/proc/{name}/task").st_nlink - 2
                except OSError:
                    pass  # it has just ended
            self.crowded = tasks >= self.most_tasks

    def scratch_is_full(self) -> bool:
        scratch = os.statvfs("/dev/shm")
        return not (scratch.f_bavail and scratch.f_favail)

    def reap(self) -> None:
        self.count_tasks()
        self.collect(os.WNOHANG)
        finished = self.last in self.ended
        if finished:
            self.sweep(self.last)
            self.ended = {self.last: self.ended[self.last]}  # the others were cut short, not ended
        for serial, outcome in self.ended.items():
            full = self.scratch_is_full()
            wire.send(self.sock, wire.pack("exited", serial, *outcome, full, self.crowded))
            self.crowded = False
        self.ended.clear()
        if finished:
            os._exit(0)


def renumber(fds: list[int]) -> list:  # type: ignore[type-arg]
    """Spawn actions that make these 3 and up. They go by spare numbers: one may be in another's place."""
    spare = max(fds, default=0) + 3 + len(fds)
    actions: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, fd, spare + n) for n, fd in enumerate(fds)]
    for n in range(len(fds)):
        actions += [(os.POSIX_SPAWN_DUP2, spare + n, 3 + n), (os.POSIX_SPAWN_CLOSE, spare + n)]
    return actions


def kill(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def find_program(name: bytes, search_path: bytes) -> bytes:
    if b"/" in name:
        return name
    fallback = None
    for folder in search_path.split(b":") if name else ():
        path = (folder or b".") + b"/" + name
        if os.access(path, os.F_OK):
            if os.access(path, os.X_OK) and not os.path.isdir(path):
                return path
            fallback = fallback or path
    if fallback:
        return fallback  # so that the error is "Permission denied"
    raise OSError(errno.ENOENT, "command not found")
