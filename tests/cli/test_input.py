"""Only what the command reads of its input is consumed: each case is compared with the same outside."""

import os
import random
import shlex
import socket
import subprocess
import sys

import pytest

from fumehood.cli.streams.feeds import MAX_COPY

RUN = [sys.executable, "-P", "-m", "fumehood", "run", "--timeout", "30", "--"]
LINES = b"".join(b"%d\n" % n for n in range(30_000))


@pytest.fixture
def both(workspace):
    """What a line of bash prints, which must be the same whether `fh` is `fumehood run --` or nothing."""

    def run(line):
        shown = [
            subprocess.run(
                ["bash", "-c", f'fh() {{ {prefix} "$@"; }}; {line}'],
                cwd=workspace,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=60,
            )
            for prefix in ("", shlex.join(RUN))
        ]
        assert (shown[1].stdout, shown[1].stderr) == (shown[0].stdout, shown[0].stderr)
        return shown[1].stdout

    (workspace / "lines").write_bytes(LINES)
    return run


def test_a_loop_keeps_its_input(both):
    assert both("seq 3 | while read n; do fh echo $n; done") == b"1\n2\n3\n"


@pytest.mark.parametrize("form", ["cat lines | { %s; }", "{ %s; } <lines"])
def test_the_rest_of_the_input_is_left_for_the_next_reader(both, form):
    reader = "fh sh -c 'read a; head -c 100001 | cksum; echo $a'"
    assert both(form % f"read first; {reader}; cat").endswith(LINES[100_005:])


def test_a_file_can_be_sought_and_opened_by_name(both):
    script = "head -n 1; wc -l </dev/stdin; test -f /dev/stdin && echo file"
    assert both(f"{{ fh sh -c '{script}'; head -n 1; }} <lines") == b"0\n30000\nfile\n1\n"


def test_a_file_that_grows_is_followed(both):
    grow = "read _; echo more >>log; cat"
    script = "read _; echo; until read word; do sleep 0.05; done; echo $word"
    assert both(f"echo one >log; fh sh -c '{script}' <log | {{ {grow}; }}") == b"more\n"


def test_a_file_too_large_to_copy_is_consumed_exactly(workspace):
    with open(workspace / "large", "w+b", buffering=0) as file:
        file.truncate(MAX_COPY + 1)
        done = subprocess.run([*RUN, "head", "-c", "70000"], stdin=file, cwd=workspace, capture_output=True)
        assert done.stdout == bytes(70000)
        assert file.tell() == 70000


def test_the_callers_file_is_out_of_reach(workspace, outside):
    script = "chmod 666 /dev/stdin; cat; echo changed >/dev/stdin"
    before = (outside / "canary").stat().st_mode
    with open(outside / "canary", "r+b") as file:
        done = subprocess.run([*RUN, "sh", "-c", script], stdin=file, cwd=workspace, capture_output=True)
    assert done.stdout == (outside / "canary").read_bytes() == b"canary-content\n"
    assert (outside / "canary").stat().st_mode == before


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_SEQPACKET])
def test_a_socket_keeps_what_was_not_read(workspace, kind):
    ours, theirs = socket.socketpair(type=kind)
    with ours, theirs:
        for line in (b"one\n", b"two\n", b"three\n"):
            ours.send(line)
        command = [*RUN, "sh", "-c", "read a; read b; echo $b"]
        assert subprocess.run(command, stdin=theirs, cwd=workspace, capture_output=True).stdout == b"two\n"
        assert theirs.recv(100, socket.MSG_DONTWAIT) == b"three\n"


def test_input_in_pieces_of_any_size_arrives_whole_and_the_rest_stays(workspace):
    chance = random.Random(0)
    data = chance.randbytes(1_000_000)
    reader, writer = os.pipe()
    command = [*RUN, "sh", "-c", "head -c 999000 >got"]
    with open(reader, "rb") as rest, subprocess.Popen(command, stdin=reader, cwd=workspace) as run:
        at = 0
        while at < len(data):
            at += os.write(writer, data[at : at + chance.choice([1, 7, 4095, 4097, 70_000])])
        os.close(writer)
        assert run.wait() == 0
        assert (workspace / "got").read_bytes() + rest.read() == data


@pytest.mark.parametrize("form", ["cat lines | { %s; }", "{ %s; } <lines"])
def test_the_landlock_level_consumes_as_little(workspace, form):
    (workspace / "lines").write_text("1\n2\n3\n")
    run = shlex.join([*RUN[:-1], "--isolation", "landlock", "--"])
    line = form % f"{run} sh -c 'read a </dev/stdin; echo got $a'; tail -n 1"
    assert subprocess.run(line, shell=True, cwd=workspace, capture_output=True).stdout == b"got 1\n3\n"
