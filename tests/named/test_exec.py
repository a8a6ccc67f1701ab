"""`fumehood exec`."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from terminal import READY, interactive_shell

from fumehood import Policy, Sandbox

FUMEHOOD = [sys.executable, "-P", "-m", "fumehood"]
EXEC = shlex.join([*FUMEHOOD, "exec", "dev", "--"])
each_form = pytest.mark.parametrize("options", [[], ["--no-tty"]], ids=["plain", "with options"])


@each_form
def test_streams_status_denials_and_hints_are_as_in_run(options, cli, dev, outside):
    script = f"cat; getent hosts unlisted.test; cat {outside}/canary; exit 7"
    done = cli("exec", "dev", *options, "--", "sh", "-c", script, input="in\n")
    assert (done.returncode, done.stdout) == (7, "in\n")
    assert "denied net:connect unlisted.test" in done.stderr and f"add --read {outside}" in done.stderr


def test_options_go_before_or_after_the_name(cli, dev):
    script = "echo $PWD $A $B; sleep 600"
    options = ["--env", "A=1", "dev", "--env", "B", "--cwd", "/tmp", "--json", "--timeout", "1s"]
    done = cli("exec", *options, "--", "sh", "-c", script, env={"B": "2"})
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"]) == (124, "timeout") and result["stdout"] in ("/tmp 1 2\n", "")
    assert (
        cli("exec", *options[:-3], "--", "sh", "-c", "echo $PWD $A $B", env={"B": "2"}).stdout == "/tmp 1 2\n"
    )


@pytest.mark.parametrize(
    "words", [[], ["dev"], ["dev", "--"], ["nobody", "--", "true"], ["dev", "--evn", "a"]]
)
def test_a_mistake_gets_a_remedy(words, cli):
    done = cli("exec", *words)
    assert done.returncode == 125 and "remedy: " in done.stderr and "Traceback" not in done.stderr


def test_a_signal_is_passed_on_and_a_kill_ends_only_the_command(dev, eventually):
    script = "trap 'echo got' USR1; echo ready; while :; do sleep 0.05; done"
    bystander = dev.start("sleep 600")
    with subprocess.Popen(
        [*FUMEHOOD, "exec", "dev", "--", "sh", "-c", script], stdout=subprocess.PIPE
    ) as joined:
        assert joined.stdout.readline() == b"ready\n"
        joined.send_signal(signal.SIGUSR1)
        assert joined.stdout.readline() == b"got\n"
        joined.kill()
    finish = eventually(lambda: [event for event in dev.events() if event["type"] == "exec.finish"])[0]
    assert finish["status"] == "cancelled" and bystander.poll() is None
    askers = [event["by"] for event in dev.events() if event["type"] == "exec.start"]
    program = os.path.realpath(sys.executable)
    assert askers == [
        {"uid": os.geteuid(), "pid": pid, "program": program} for pid in (os.getpid(), joined.pid)
    ]


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_each_terminal_has_its_own_job_control(isolation, workspace):
    with interactive_shell(workspace) as main, interactive_shell(workspace) as one:
        run = shlex.join([*FUMEHOOD, "run", "--name", "dev", "--isolation", isolation, "--"])
        main.type(f'{run} sh -c "{READY}; read line; exit 5"\n')
        main.expect("ready")
        one.type(f'{EXEC} sh -c "{READY}; stty size; exec cat"\n')
        one.expect(r"ready\s+30 100")
        with interactive_shell(workspace) as two:
            two.type(f'{EXEC} sh -c "{READY}; exec sleep 600"\n')
            two.expect("ready")
            one.type("\x1a")
            assert one.status() == 128 + signal.SIGTSTP
            two.type("\x03")
            assert two.status() == 128 + signal.SIGINT
            assert "command not found" in two.run(f"{EXEC} no-such-program")
            two.run(f"{EXEC} sh -c 'sleep 600 & echo $! > pid'")  # which is not hung up on
            assert "alive" in two.run(f"{EXEC} sh -c 'kill -0 $(cat pid) && echo al\"\"ive'")
        one.type("fg\n")
        one.type_until("again\n", r"again\s+again")
        one.type("\x04")
        assert one.status() == 0
        main.type("\n")
        assert main.status() == 5


def test_output_to_a_file_in_the_workspace_is_that_file(dev, workspace):
    with open(workspace / "found", "w") as file:
        subprocess.run(
            [*FUMEHOOD, "exec", "dev", "--", "test", "/dev/stdout", "-ef", "found"], stdout=file, check=True
        )


def test_a_services_secret_cannot_be_passed_in(cli, monkeypatch):
    monkeypatch.setenv("TOKEN", "fake-secret-of-a-test-0123456789")
    service = {"url": "https://api.example.test", "secret": {"env": "TOKEN"}}
    with Sandbox(Policy.from_dict({"services": {"api": service}}), name="dev"):
        done = cli("exec", "dev", "--env", "TOKEN", "--", "printenv", "TOKEN")
    assert (done.returncode, done.stdout) == (125, "") and "holds the secret" in done.stderr


def test_the_plain_form_loads_little(dev, tmp_path):
    argv = [sys.executable, "-X", "importtime", *FUMEHOOD[1:], "exec", "dev", "--", "true"]
    with open(tmp_path / "output", "w") as file:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE, text=True)
    lines = done.stderr.partition("| fumehood\n")[2].splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert done.returncode == 0 and "fumehood.cli.relay" in loaded
    slow = {"msgspec", "argparse", "typing", "re", "ctypes", "fumehood.planner", "fumehood.policy"}
    assert not loaded & slow
