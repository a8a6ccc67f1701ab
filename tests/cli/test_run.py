import json
import shlex
import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-P", "-m", "fumehood", "run"]


@pytest.fixture
def shell(workspace):
    """Runs a line of bash, in which `fh` is `fumehood run`."""

    def run(line):
        script = f'fh() {{ {shlex.join(RUN)} "$@"; }}; {line}'
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(["bash", "-c", script], cwd=workspace, **options)

    return run


def test_arguments_arrive_as_typed(fh):
    done = fh("--", "printf", "[%s]", "a b", "", "$X", "*", "--", "--json")
    assert (done.stdout, done.stderr) == ("[a b][][$X][*][--][--json]", "")


def test_the_three_streams_stay_apart(fh):
    done = fh("--", "sh", "-c", "cat; echo err >&2", input="in" * 500_000)
    assert (done.stdout, done.stderr) == ("in" * 500_000, "err\n")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--", "sh", "-c", "exit 7"], 7, ""),
        (["--", "sh", "-c", "kill -TERM $$"], 143, ""),
        (["--timeout", "0.2", "--", "sleep", "60"], 124, "timed out"),
        (["--", "/dev/null"], 126, "Permission denied"),
        (["--", "no-such-program"], 127, "command not found"),
    ],
)
def test_the_exit_status_follows_the_shells(fh, arguments, status, words):
    done = fh(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr if words else not done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--memroy", "1G"], "did you mean --memory?"),
        (["--timeout", "soon"], "--timeout"),
        (["--mode", "readonly"], "read-only"),
        (["--policy", "missing.toml"], "missing.toml"),
        (["--read", "missing"], "missing"),
        (["--label", "bare"], "--label"),
        (["--events", "missing/events"], "missing/events"),
    ],
)
def test_a_refusal_gives_cause_and_remedy_and_runs_nothing(fh, workspace, options, words):
    done = fh("--json", *options, "--", "touch", "ran")
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["exit_code"]) == (125, "refused", 125)
    assert done.stderr == f"fumehood: {result['error']}\nfumehood: remedy: {result['remedy']}\n"
    assert words in done.stderr
    assert not (workspace / "ran").exists()


def test_a_policy_error_names_the_file_the_key_and_the_nearest_spelling(fh, tmp_path):
    policy = tmp_path / "my pölicy.toml"
    policy.write_text('[limits]\ntimeuot = "90s"\n')
    done = fh("--", "echo", "ran", env={"FUMEHOOD_POLICY": policy})
    assert (done.returncode, done.stdout) == (125, "")
    assert all(word in done.stderr for word in (policy.name, "timeuot", "timeout"))


def test_a_policy_saved_with_a_bom_and_crlf_works_and_flags_win(fh, tmp_path):
    policy = tmp_path / "my pölicy.toml"
    policy.write_bytes(b'\xef\xbb\xbf[limits]\r\ntimeout = "90s"\r\nscratch = "2 GiB"\r\n')
    limits = json.loads(fh("--policy", policy, "--timeout", "1m", "--json", "--", "true").stdout)["limits"]
    assert (limits["timeout"]["value"], limits["scratch"]["value"]) == (60, 2 << 30)


def test_json_is_one_object_with_the_output_inside(fh):
    done = fh("--json", "--", "sh", "-c", r"cat; printf '\377' >&2; exit 3", input="in")
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (3, "")
    expected = {"schema": 1, "status": "exited", "exit_code": 3, "stdout": "in", "stderr": "\ufffd"}
    assert expected.items() <= result.items()


def test_a_reader_that_leaves_ends_the_command_quietly(shell):
    done = shell("fh -- yes | head -1; echo ${PIPESTATUS[0]}; yes | fh -- sh -c 'yes | head -1; head -1'")
    assert (done.stdout, done.stderr) == ("y\n141\ny\ny\n", "")


def test_streams_sent_to_one_place_keep_their_order(shell):
    done = shell("fh -- sh -c 'for i in $(seq 99); do echo $i; echo $i >&2; done' 2>&1")
    assert done.stdout == "".join(f"{n}\n{n}\n" for n in range(1, 100))


def test_closed_standard_descriptors_do_no_harm(shell):
    assert shell("fh -- sh -c 'cat; echo a; echo b >&2; exit 4' <&- >&- 2>&-").returncode == 4


def test_output_that_could_not_be_written_is_no_success(shell):
    done = shell("fh -- echo lost >/dev/full")
    assert done.returncode == 125
    assert "No space left" in done.stderr


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_a_signal_reaches_the_command(workspace, name):
    script = f"trap 'echo caught; exit 9' {name}; echo ready; while :; do sleep 0.1; done"
    number = signal.Signals[f"SIG{name}"]
    with subprocess.Popen(
        [*RUN, "--timeout", "20", "--", "sh", "-c", script],
        cwd=workspace,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the suite may run under nohup
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 9)


def test_a_signal_that_the_caller_ignores_is_ignored_inside(shell):
    run = "fh -- sh -c 'kill -USR1 $$; echo survived'; echo $?"
    assert shell(f"{run}; trap '' USR1; {run}").stdout == "138\nsurvived\n0\n"


# As when the signal comes just before the main thread's read, and so does not interrupt it.
SIGNALS_ITSELF = """
import os, signal, threading, time
from fumehood.cli.main import main
def send():
    while not os.path.exists("begun"):
        time.sleep(0.02)
    time.sleep(0.1)
    signal.raise_signal(signal.SIGTERM)
threading.Thread(target=send, daemon=True).start()
main()
"""


def test_a_signal_is_passed_on_without_waiting_for_output(workspace):
    # The command begins once its input has, and so once the relay runs.
    command = "run", "--timeout", "10", "--", "sh", "-c", "read _; touch begun; exec sleep 60"
    done = subprocess.run([sys.executable, "-c", SIGNALS_ITSELF, *command], cwd=workspace, input=b"\n")
    assert done.returncode == 143


def test_help_and_slips_lead_somewhere(cli):
    assert "--timeout" in cli("help", "run").stdout
    assert "fumehood run" in cli("rnu").stderr
    assert "no command" in cli("run").stderr


@pytest.mark.parametrize(
    "job", ["cat *.txt", "grep -r line .", "tar cf - --mtime=@0 --numeric-owner --owner=0 --group=0 ."]
)
def test_a_command_knows_its_own_output_file_as_outside(shell, workspace, job):
    (workspace / "a.txt").write_text("line\n" * 100_000)
    outside = shell(f"sh -c '{job}' > z.txt; echo $?; cksum z.txt")
    inside = shell(f"fh --timeout 20s -- sh -c '{job}' > z.txt; echo $?; cksum z.txt")
    assert (inside.stdout, inside.stderr) == (outside.stdout, outside.stderr)
    assert "z.txt" in inside.stderr


def test_an_output_file_is_handed_in_only_if_the_sandbox_may_write_it(shell, workspace, tmp_path):
    kind = "-- stat -L -c %F /dev/stdout"
    (workspace / "kept").touch()
    for flags, file, is_handed_in in [
        ("", "out", True),
        ("--protect kept", "kept", False),
        ("--mode read-only", "out", False),
        ("", tmp_path / "elsewhere", False),
    ]:
        done = shell(f"fh {flags} {kind} > {file}; cat {file}")
        assert done.stdout == ("regular empty file\n" if is_handed_in else "fifo\n"), flags


def test_a_log_file_keeps_its_past_and_order_and_gets_its_hint(shell, tmp_path):
    (tmp_path / "data").touch()
    job = f"sh -c 'echo 1; echo 2 >&2; echo 3; cat < {tmp_path}/da$()ta'"
    lines = shell(f"echo 0 > log; fh -- {job} >> log 2>&1; cat log").stdout.splitlines()
    assert lines[:4] == ["0", "1", "2", "3"]
    assert f"--read {tmp_path}/data" in lines[-1]


def test_events_on_standard_error_share_its_file_with_the_output(shell, tmp_path):
    lines = shell(
        f"fh --events /dev/stderr -- echo hi > {tmp_path}/o 2>&1; cat {tmp_path}/o"
    ).stdout.splitlines()
    lines.remove("hi")
    assert [json.loads(line)["seq"] for line in lines] == list(range(1, len(lines) + 1))


def test_variables_that_steer_a_build_come_along_but_no_secret_does(shell, tmp_path):
    given = f"CC=clang DRY_RUN=1 PYTHONPATH=src:$PWD CPATH={tmp_path} LDFLAGS='-X main.apiKey=abc' OTHER=1"
    done = shell(f"{given} fh -- sh -c 'env | grep -E \"^(CC|DRY_RUN|PYTHONPATH|CPATH|LDFLAGS|OTHER)=\"'")
    assert sorted(line.partition("=")[0] for line in done.stdout.split()) == ["CC", "DRY_RUN", "PYTHONPATH"]
    assert "--env LDFLAGS" in done.stderr


def test_a_check_in_a_hook_sees_what_is_being_committed(shell, workspace):
    git = "git -c user.name=t -c user.email=t@example.test"
    shell(f"git init -q && echo a > f && git add f && {git} commit -qm first")
    (hook := workspace / ".git/hooks/pre-commit").write_text(
        f"#!/bin/sh\nexec {shlex.join(RUN)} -- git diff --cached --check\n"
    )
    hook.chmod(0o755)
    assert shell(f"echo good >> f; {git} commit -qam second").returncode == 0
    done = shell(f"echo 'bad ' >> f; {git} commit -qam third")
    assert done.returncode == 1
    assert "trailing whitespace" in done.stderr
