import os
import random
import signal
import subprocess
import sys

import pytest

import fumehood
from fumehood import Policy, Sandbox


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


def test_a_list_is_argv_and_a_str_goes_to_a_shell(box):
    assert box.run(["printf", "[%s]", "a b", "", "$X", "*"]).stdout == "[a b][][$X][*]"
    assert box.run("echo $X $PWD | tr a-z A-Z", env={"X": "x"}, cwd="/tmp").stdout == "X /TMP\n"
    assert box.run("echo $X $PWD").stdout == "/workspace\n"


@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 5_000_000])
def test_input_comes_back_byte_for_byte(box, size):
    data = random.Random(size).randbytes(size)
    assert box.run(["cat"], input=data).stdout_bytes == data


def test_input_is_empty_by_default_and_need_not_be_read(box):
    assert box.run(["cat"]).stdout == ""
    assert box.run(["head", "-c1"], input="x" * 5_000_000).stdout == "x"


@pytest.mark.parametrize("limit", [1_000_000, 5_000_000])
def test_five_megabytes_on_both_streams_do_not_deadlock(limit):
    policy = Policy.from_dict({"limits": {"output": limit}})
    result = fumehood.run("head -c 5000000 /dev/zero >&2 & cat; wait", policy, input=bytes(5_000_000))
    assert result.exit_code == 0
    assert result.stdout_bytes == result.stderr_bytes == bytes(limit)
    assert result.stdout_truncated == result.stderr_truncated == (limit < 5_000_000)


def test_output_that_is_not_utf8_is_kept_as_bytes(box):
    result = box.run(r"printf 'a\377'")
    assert (result.stdout_bytes, result.stdout) == (b"a\xff", "a\ufffd")


def test_the_standard_streams_open_by_name(box):
    result = box.run("cat /dev/stdin > /dev/stdout; echo err > /dev/stderr", input="in")
    assert (result.stdout, result.stderr) == ("in", "err\n")


def test_output_streams_while_the_command_runs(box):
    process = box.start("echo ready; read word; echo $word >&2", stdin=True)
    chunks = process.stream()
    assert next(chunks) == ("stdout", b"ready\n")
    with process.stdin:
        process.stdin.write(b"go\n")
    assert list(chunks) == [("stderr", b"go\n")]
    assert (process.wait().stdout, process.wait().stderr) == ("ready\n", "go\n")


def test_uncaptured_output_has_no_limit():
    with Sandbox(Policy.from_dict({"limits": {"output": "1KiB"}})) as box:
        process = box.start("head -c 5000000 /dev/zero", capture=False)
        assert sum(len(data) for _, data in process.stream()) == 5_000_000
        assert (process.wait().stdout, process.wait().stdout_truncated) == ("", False)


def test_a_reader_that_never_reads_delays_neither_the_timeout_nor_other_commands(box, eventually):
    process = box.start(["yes"], capture=False, timeout=0.3)
    assert box.run("echo other").stdout == "other\n"
    eventually(lambda: any(event.get("status") == "timeout" for event in box.events()))
    assert process.wait().status == "timeout"


def test_merged_streams_keep_their_order(box):
    result = box.start("echo 1; echo 2 >&2; echo 3", merge_stderr=True).wait()
    assert (result.stdout, result.stderr) == ("1\n2\n3\n", "")


def test_closing_a_stream_is_a_broken_pipe(box):
    process = box.start(["yes"], capture=False)
    process.close_stream("stdout")
    assert process.wait().signal == 13


def test_a_private_terminal_has_a_size_and_makes_signals_of_keys(box):
    process = box.start("stty size; read _; stty size; exec sleep 60", terminal=(30, 100), timeout=20)
    chunks, seen = process.stream(), b""
    with process.stdin:
        while b"30 100" not in seen:
            seen += next(chunks)[1]
        process.resize(40, 120)
        process.stdin.write(b"\n")
        while b"40 120" not in seen:
            seen += next(chunks)[1]
        process.stdin.write(b"\x03")
        assert process.wait().exit_code == 130


def test_a_long_write_to_a_terminal_arrives_whole(box):
    process = box.start("wc -l >count", terminal=(24, 80), timeout=30)
    with process.stdin:
        assert process.stdin.write(b"123456789\n" * 10_000 + b"\x04") == 100_001
        assert process.wait().exit_code == 0
        with pytest.raises(OSError):  # nobody will read it
            process.stdin.write(b"123456789\n" * 100_000)
    assert box.read_file("count") == b"10000\n"


def test_closing_the_stream_of_a_command_that_cannot_start_spares_the_sandbox(box):
    init = box.attest()["pid"]
    os.kill(init, signal.SIGSTOP)
    process = box.start(["no-such-program"])
    process.close_stream("stderr")
    for _ in range(2):  # two turns of the supervisor's loop
        box.update_rules(Policy())
    os.kill(init, signal.SIGCONT)
    assert process.wait().exit_code == 127
    assert box.run("echo alive").stdout == "alive\n"


def test_a_command_that_cannot_start_is_a_result(box):
    missing, folder = box.run(["no-such-program"]), box.run(["true"], cwd="no-such-folder")
    assert (missing.exit_code, folder.exit_code) == (127, 126)
    assert "no-such-program" in missing.stderr
    assert "no-such-folder" in folder.stderr
    assert box.run(["true", "x" * 200_000]).exit_code == 126


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_caller_with_closed_standard_descriptors_can_run_commands(closed):
    code = "import fumehood; raise SystemExit(fumehood.run('exit 4').exit_code)"
    done = subprocess.run(["sh", "-c", f'exec "$@" {closed}', "sh", sys.executable, "-c", code], timeout=60)
    assert done.returncode == 4
