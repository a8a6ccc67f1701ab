"""The watcher against real processes. Nothing confines them: the plan only says what to infer."""

import os
import select
import socket
import sys
from contextlib import contextmanager

import pytest

from fumehood.ipc.plan import HOME, Mount, Plan
from fumehood.kernel import seccomp
from fumehood.kernel.libc import prctl
from fumehood.kernel.pidfd import pidfd_open
from fumehood.kernel.syscalls import NUMBERS
from fumehood.launch.filters import WATCHED, watch_filter
from fumehood.planner.attempts import OPERANDS
from fumehood.supervisor import watch
from fumehood.supervisor.watch import Watcher

NO_NEW_PRIVS = 38
PYTHON = [sys.executable, "-S", "-c"]


def plan_for(workspace):
    tops = [top for top in ("/usr", "/bin", "/sbin", "/lib", "/lib64") if os.path.exists(top)]
    system = [top for top in tops if not os.path.islink(top)] + ["/etc/alternatives"]
    mounts = [Mount("system", path, path) for path in system]
    mounts += [Mount("read", path, path) for path in {sys.prefix, sys.base_prefix}]
    mounts += [
        *(Mount("device", path, path, False) for path in ("/dev/null", "/dev/tty")),
        Mount("proc", "/proc"),
        Mount("scratch", HOME),
    ]
    return Plan(
        mode="workspace-write",
        workspace=str(workspace),
        network="disabled",
        watch=True,
        uid=1000,
        gid=1000,
        mounts=(*mounts, Mount("write", str(workspace), str(workspace))),
        symlinks=tuple((top, os.readlink(top)) for top in tops if os.path.islink(top)),
        files=(("/etc/passwd", b""), ("/etc/group", b"")),
        env={},
    )


@contextmanager
def watched(argv, cwd):
    """Yields a child's PID and its listener."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        pid = os.fork()
        if pid == 0:
            try:
                os.chdir(cwd)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                prctl(NO_NEW_PRIVS, 1)
                socket.send_fds(theirs, [b"."], [seccomp.install(watch_filter(), listener=True)])
                os.execvpe(argv[0], argv, {"PATH": "/usr/bin:/bin", "HOME": HOME, "LANG": "C.UTF-8"})
            finally:
                os._exit(127)
        theirs.close()
        (listener,) = socket.recv_fds(ours, 1, 1)[1]
    try:
        yield pid, listener
    finally:
        os.close(listener)


def serve(pid, listener, watcher):
    ended = pidfd_open(pid)
    while select.select([listener, ended], [], [], 20)[0] == [listener]:
        watcher.on_readable()
    os.close(ended)
    os.kill(pid, 9)  # only matters if it is stuck
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def records(argv, workspace, code=0):
    denials = []
    with watched(argv, workspace) as (pid, listener):
        assert serve(pid, listener, Watcher(listener, plan_for(workspace), 0, denials.append)) == code
    return [(denial.action, denial.resource) for denial in denials]


def test_every_paused_call_is_decoded():
    assert set(OPERANDS) == {NUMBERS[name] for name in WATCHED.split() if name in NUMBERS}


@pytest.mark.parametrize(
    "argv",
    [
        ["true"],
        ["sh", "-c", "echo Permission denied"],
        ["bash", "-c", "ls -la . ..; echo a >b; mv b c; rm c; test -e /no/such/file; true"],
        [sys.executable, "-S", "-c", "pass"],
        ["git", "status"],
    ],
    ids=lambda argv: os.path.basename(argv[0]),
)
def test_ordinary_commands_record_nothing(repo, argv):
    assert records(argv, repo) == []


@pytest.mark.parametrize(
    ("code", "action", "name"),
    [
        ("open(canary)", "read", "canary"),
        ("os.stat(canary)", "read", "canary"),
        ("os.access(canary, os.R_OK)", "read", "canary"),
        ("os.symlink(canary, 'link'); open('link')", "read", "canary"),
        ("threading.Thread(target=open, args=[canary]).start()", "read", "canary"),
        ("os.open('../outside/canary', 0, dir_fd=os.open('.', 0))", "read", "canary"),
        ("os.chdir('../outside')", "read", ""),
        ("open(canary, 'r+')", "write", "canary"),
        ("open(canary + '2', 'x')", "write", "canary2"),
        ("os.mkdir(canary + '2')", "write", "canary2"),
        ("os.symlink('x', canary + '2')", "write", "canary2"),
        ("os.chmod(canary, 0o600)", "write", "canary"),
        ("os.utime(canary)", "write", "canary"),
        ("os.rename(canary, 'here')", "write", "canary"),
        ("open('f', 'w'); os.rename('f', canary)", "write", "canary"),
        ("os.unlink(canary)", "delete", "canary"),
    ],
)
def test_each_kind_of_call_is_recorded(workspace, outside, code, action, name):
    script = f"import os, threading; canary = '../outside/canary'; {code}"
    assert records([*PYTHON, script], workspace) == [(f"file:{action}", str(outside / name))]


def test_running_a_program_from_outside_is_a_read(workspace, outside):
    command = ["sh", "-c", "exec ../outside/canary 2>/dev/null"]
    assert records(command, workspace, code=126) == [("file:read", str(outside / "canary"))]


def test_looking_at_a_symlink_itself_records_nothing(workspace, outside):
    (workspace / "link").symlink_to(outside / "canary")
    assert records([*PYTHON, "import os; os.lstat('link'); os.unlink('link')"], workspace) == []


def test_bad_arguments_record_nothing_and_the_call_goes_on(workspace):
    script = """if True:
        import ctypes
        libc = ctypes.CDLL(None)
        for path in (None, ctypes.c_long(8), ctypes.c_long(-1), b"", b"a" * 9000, b"a/" * 2000):
            assert libc.openat(-100, path, 0) == libc.openat(999, b"x", 0) == -1
    """
    assert records([*PYTHON, script], workspace) == []


@pytest.mark.parametrize(("forgetful", "count"), [(False, 1), (True, 2)])
def test_a_path_is_reported_once_until_it_is_forgotten(workspace, outside, forgetful, count):
    denials = []

    def report(denial):
        denials.append(denial)
        if forgetful:
            watcher.forget()

    with watched(["cat", outside / "canary", "../outside/canary"], workspace) as (pid, listener):
        watcher = Watcher(listener, plan_for(workspace), 0, report)
        assert serve(pid, listener, watcher) == 0
    assert len(denials) == count


def test_the_memory_of_reported_paths_is_bounded(workspace, outside, monkeypatch):
    monkeypatch.setattr(watch, "MAX_REMEMBERED", 2)
    script = "for name in 'abca': open('../outside/' + name, 'w')"
    assert len(records([*PYTHON, script], workspace)) == 4


def test_init_is_not_watched(workspace, outside):
    denials = []
    with watched(["cat", outside / "canary"], workspace) as (pid, listener):
        assert serve(pid, listener, Watcher(listener, plan_for(workspace), pid, denials.append)) == 0
    assert denials == []


def test_a_failing_report_does_not_stop_the_command(workspace, outside):
    with watched(["cat", outside / "canary"], workspace) as (pid, listener):
        assert serve(pid, listener, Watcher(listener, plan_for(workspace), 0, lambda _: 1 / 0)) == 0


def test_a_dead_caller_or_a_closed_listener_does_not_block(workspace):
    denials = []
    with watched(["true"], workspace) as (pid, listener):
        watcher = Watcher(listener, plan_for(workspace), 0, denials.append)
        assert select.select([listener], [], [], 20)[0]
        os.kill(pid, 9)
        os.waitpid(pid, 0)
        watcher.on_readable()
        watcher.on_readable()
    watcher.on_readable()
    assert denials == []
