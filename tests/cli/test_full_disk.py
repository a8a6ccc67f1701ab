"""What ran is never called refused: not when the state folder's disk fills, nor when `--events` fails."""

import json
import os
import signal
import subprocess
import sys

import pytest
import small_disk

import fumehood

# Runs each case with the disk filled between the start of the command and its work.
DRIVER = """
import json, os, resource, subprocess, sys, threading, time
import fumehood

state, cli = os.environ["FUMEHOOD_HOME"], [sys.executable, "-m", "fumehood"]

def script(work):
    return f"touch sync/ready; until [ -e sync/go ]; do sleep 0.02; done; {work}; echo out; exit 3"

def filling(run):
    def fill():
        while not os.path.exists("sync/ready"):
            time.sleep(0.01)
        subprocess.run("cat /dev/zero >>$FUMEHOOD_HOME/fill 2>/dev/null; touch sync/go", shell=True)
    threading.Thread(target=fill, daemon=True).start()
    result = run()
    for path in (f"{state}/fill", "sync/ready", "sync/go"):
        os.unlink(path)
    log = f"{state}/logs/{result['sandbox_id']}.jsonl"
    verified = subprocess.run([*cli, "verify", log], capture_output=True).returncode == 0
    return result | {"verified": verified}

def command_line(work, *options):
    command = [*cli, "run", "--json", *options, "--", "sh", "-c", script(work)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    return json.loads(done.stdout) | {"exit_code": done.returncode}

def pooled():
    with fumehood.Pool(workspace=".", size=0) as pool:
        return pool.run(script("true")).to_dict()

def served():
    import serving

    with serving.Service(".") as service:
        return service.run(script("true"))

names = "for n in $(seq 150); do getent hosts $n.$(printf %060d 0).nope.test; done"
cases = {
    "log": lambda: command_line(names, "--no-checkpoint"),
    "checkpoint": lambda: command_line("mkdir many; cd many; seq 900 | xargs touch"),
    "copies": lambda: command_line("git config user.name x; echo x >.git/hooks/pre-commit"),
    "python": lambda: fumehood.run(script("true"), workspace=".").to_dict(),
    "pool": pooled,
    "service": served,
}
found = {name: filling(run) for name, run in cases.items()}
stage = "cat /dev/zero >big; echo out; exit 3"
command = [*cli, "run", "--json", "--mode", "staged", "--", "sh", "-c", stage]
print(json.dumps([found, json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)]))
"""


@pytest.mark.once
def test_a_state_disk_that_fills_costs_neither_the_result_nor_the_seal(repo, tmp_path):
    (repo / "sync").mkdir()
    (state := tmp_path / "small").mkdir()
    command = [sys.executable, small_disk.__file__, state, "80m", sys.executable, "-c", DRIVER]
    env = os.environ | {"PYTHONPATH": os.path.dirname(small_disk.__file__)}
    done = subprocess.run(command, cwd=repo, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    found, staged = json.loads(done.stdout)
    for name, result in found.items():
        facts = [result[key] for key in ("status", "exit_code", "stdout", "error", "verified")]
        assert facts == ["exited", 3, "out\n", None, True], name
        assert any(f"{state} is full" in warning for warning in result["warnings"]), name
    assert any("has only counted" in warning for warning in found["log"]["warnings"])
    assert any("how the run left the workspace" in warning for warning in found["checkpoint"]["warnings"])
    assert staged["status"] != "refused"
    assert staged["warnings"] or staged["limits"]["disk"]["hit"]


WHEN_TOLD = "touch ready; until [ -e go ]; do sleep 0.02; done; echo out"


@pytest.fixture
def damage_key(workspace, fumehood_home, eventually):
    """A way for the seal to fail that no room can prevent."""

    def damage():
        eventually((workspace / "ready").exists)
        with open(f"{fumehood_home}/signing.key", "w") as key:
            key.write("damaged")
        (workspace / "go").touch()

    return damage


def start_cli(workspace, *arguments):
    command = [sys.executable, "-m", "fumehood", "run", "--json", *arguments]
    return subprocess.Popen(command, cwd=workspace, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


def test_a_seal_that_fails_is_an_error_in_the_commands_own_result(workspace, damage_key):
    with start_cli(workspace, "--", "sh", "-c", WHEN_TOLD) as process:
        damage_key()
        result = json.load(process.stdout)
    assert (result["status"], result["exit_code"], result["stdout"]) == ("exited", 0, "out\n")
    assert "has no seal" in result["error"]
    assert process.returncode == 125


def test_so_is_one_that_fails_after_the_result_has_come(workspace, fumehood_home, eventually):
    waits = "until [ -e go ]; do sleep 0.02; done; echo out; exit 3"
    with start_cli(workspace, "--mode", "read-only", "--", "sh", "-c", waits) as process:
        eventually(lambda: any(b"exec.start" in log.read_bytes() for log in fumehood_home.glob("logs/*")))
        (fumehood_home / "signing.key").write_text("damaged")
        (workspace / "go").touch()
        result = json.load(process.stdout)
    assert (result["status"], result["stdout"], process.returncode) == ("exited", "out\n", 3)
    assert "has no seal" in result["error"]


def test_a_run_whose_supervisor_is_killed_is_lost_and_not_refused(workspace, eventually):
    with start_cli(workspace, "--", "sh", "-c", "echo; touch ready; sleep 60") as process:
        eventually((workspace / "ready").exists)
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            for pid in children.read().split():
                os.kill(int(pid), signal.SIGKILL)
        assert json.load(process.stdout)["status"] == "lost"
    assert process.returncode == 125


def test_events_that_cannot_be_written_at_all_refuse_the_run(fh, workspace):
    done = fh("--json", "--events", "/dev/full", "--", "touch", "ran")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (125, "refused")
    assert "No space left" in done.stderr
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(("code", "status"), [(0, 125), (3, 3)])
def test_events_that_fail_later_are_an_error_beside_the_result(workspace, tmp_path, eventually, code, status):
    os.mkfifo(fifo := tmp_path / "events")
    with start_cli(workspace, "--events", fifo, "--", "sh", "-c", f"{WHEN_TOLD}; exit {code}") as process:
        with open(fifo):
            eventually((workspace / "ready").exists)
        (workspace / "go").touch()
        result = json.load(process.stdout)
    assert (result["exit_code"], result["stdout"], process.returncode) == (code, "out\n", status)
    assert "cannot write the events: its reader has left" in result["error"]


def test_a_sandbox_whose_events_fail_says_so_in_each_result_and_when_closed(tmp_path):
    os.mkfifo(fifo := tmp_path / "events")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    box = fumehood.Sandbox(events=fifo)
    assert box.run("true").error is None
    os.close(reader)
    result = box.run("echo out")
    assert (result.stdout, result.warnings) == ("out\n", [result.error])
    with pytest.raises(fumehood.SetupError, match="cannot write the events"):
        box.close()
