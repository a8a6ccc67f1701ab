"""What is made ahead for the next launch never differs from what that launch would make."""

import socket
import subprocess
import sys
from contextlib import closing

import fumehood
from fumehood.supervisor.levels.spare import Base, Kind, Spare
from fumehood.supervisor.reactor import Reactor

MOUNT_BETWEEN_RUNS = """
import ctypes, pathlib, sys, fumehood
workspace = pathlib.Path(sys.argv[1])
(workspace / "name").write_text("beneath")
for _ in range(4):
    print(fumehood.run(["cat", "name"], workspace=workspace).stdout)
assert ctypes.CDLL(None).mount(b"none", bytes(workspace), b"tmpfs", 0, None) == 0
(workspace / "name").write_text("on-top")
print(fumehood.run(["cat", "name"], workspace=workspace).stdout)
"""


def test_a_mount_that_the_host_made_since_the_last_run_is_seen(workspace, need):
    argv = [need("unshare"), "--map-current-user", "--keep-caps", "--mount", sys.executable]
    done = subprocess.run([*argv, "-c", MOUNT_BETWEEN_RUNS, workspace], capture_output=True, text=True)
    assert done.stdout.split() == ["beneath"] * 4 + ["on-top"], done.stderr


def test_a_run_gets_its_own_scratch_size_and_nothing_that_earlier_runs_wrote():
    script = "ls -A /tmp; touch /tmp/left; stat -f -c '%b %S' /tmp"
    for size in (8, 8, 8, 16, 16, 16, 8):
        policy = fumehood.Policy.from_dict({"limits": {"scratch": f"{size}MiB"}})
        blocks, block_size = fumehood.run(script, policy).stdout.split()
        assert int(blocks) * int(block_size) == size << 20


def test_a_system_file_that_the_host_replaced_is_not_served_from_a_spare(tmp_path):
    source = tmp_path / "ld.so.cache"
    source.write_text("old")
    base = Base(1 << 20, (), [("system", "/etc/ld.so.cache", str(source), False)])
    ours, init = socket.socketpair()
    reactor = Reactor()
    with (
        init,
        closing(reactor.epoll),
        closing(Spare(ours, Kind(True, (1, 1), False), base, reactor)) as spare,
    ):
        assert spare.serves(base)
        (tmp_path / "new").write_text("new")
        (tmp_path / "new").replace(source)
        assert not spare.serves(base)
