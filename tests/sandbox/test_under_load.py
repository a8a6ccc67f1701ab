"""Running sandboxes outlive a shortage of descriptors, many stops at once, and a killed supervisor."""

import os
import signal
import subprocess
import sys

import pytest

import fumehood
from fumehood import Policy, Sandbox
from fumehood.api import client

UNTIL_REFUSED = """
import resource, sys, time
from concurrent.futures import ThreadPoolExecutor
import fumehood

resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
boxes, running, refusals = [], [], []

def until_refused(step):
    try:
        while True:
            step()
    except fumehood.SetupError as error:
        refusals.append(error)

def another_sandbox():
    boxes.append(box := fumehood.Sandbox(None, *sys.argv[2:]))
    running.append(box.start("sleep 600"))

with ThreadPoolExecutor(int(sys.argv[1])) as threads:
    list(threads.map(until_refused, [another_sandbox] * int(sys.argv[1])))
assert boxes[0].run("echo one").stdout == "one\\n"
until_refused(lambda: running.append(boxes[0].start("sleep 600")))
time.sleep(0.5)  # a few rounds of the supervisor's checks
assert len(boxes) > 3 and [process.poll() for process in running] == [None] * len(running)
assert all("Too many open files" in e.message and "ulimit -n" in e.remedy for e in refusals), refusals
for box in boxes:
    box.close()
assert {process.wait().status for process in running} == {"cancelled"}
assert fumehood.run("echo again").stdout == "again\\n"
"""


@pytest.mark.parametrize(("threads", "in_a_project"), [(1, False), (1, True), (6, False)])
def test_when_descriptors_run_out_only_what_is_new_is_refused(repo, threads, in_a_project):
    argv = [sys.executable, "-c", UNTIL_REFUSED, str(threads), *[repo] * in_a_project]
    run = subprocess.run(argv, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(("isolation", "count"), [("namespaces", 400), ("landlock", 40)])
def test_a_sandbox_lives_when_hundreds_of_commands_are_stopped_together(isolation, count):
    with Sandbox(Policy.from_dict({"isolation": isolation})) as box:
        spared = box.start("cat", stdin=True)
        running = [box.start(["sleep", "600"]) for _ in range(count - 1)]
        running.append(box.start("setsid sleep 600 & echo $!; exec sleep 600"))
        daemon = int(next(running[-1].stream())[1])
        assert box.run(f"kill -0 {daemon}").exit_code == 0
        for process in running:
            process.kill()
        assert {process.wait().status for process in running} == {"cancelled"}
        assert box.run(f"kill -0 {daemon}").exit_code == 1
        spared.stdin.close()
        assert spared.wait().status == "exited"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_straight_after_the_supervisor_was_killed_works(number):
    for _ in range(4):
        os.kill(client.link().pid, number)
        assert fumehood.run("echo again").stdout == "again\n"
