"""Bounds, expiry, shutdown and restart."""

import asyncio
import errno
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from fumehood import Policy
from fumehood.api.client import Link
from fumehood.apps.service.ceiling import Ceiling
from fumehood.apps.service.live import Bounds, Live
from fumehood.apps.service.shapes import Narrowing, Start

EXAMPLE = Path(__file__).parents[2] / "examples/serve/client.py"


def metrics(server):
    lines = server.client.get("/metrics").text.splitlines()
    return {name: float(value) for name, value in (line.split() for line in lines if line[0] != "#")}


@pytest.mark.once
def test_a_full_server_says_429_and_recovers(service):
    server = service("--max-sandboxes", 2, "--max-commands", 1)
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: server.client.post("/v1/sandboxes", json={}), range(8)))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [429] * 6
    one, other = (answer.json()["id"] for answer in answers if answer.status_code == 201)
    sleeper = server.start("sleep 60", one)
    refused = server.post("true", other)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    server.client.delete(f"/v1/sandboxes/{one}")
    server.result(sleeper)
    assert server.run("true")["exit_code"] == 0
    wanted = {
        "fumehood_sandboxes": 1,
        "fumehood_commands": 0,
        'fumehood_commands_finished_total{status="cancelled"}': 1,
        'fumehood_requests_total{operation="create_sandbox",code="429"}': 6,
        'fumehood_command_seconds_bucket{le="+Inf"}': 2,
    }
    assert wanted.items() <= metrics(server).items()


@pytest.mark.once
def test_an_idle_sandbox_expires_and_a_busy_one_does_not(service, eventually):
    server = service("--idle", "1s")
    busy = server.post("sleep 60", wait=False).json()["sandbox_id"]  # one call, so it is never idle
    server.sandbox()
    eventually(lambda: metrics(server).get('fumehood_sandboxes_ended_total{reason="idle"}'))
    assert [row["id"] for row in server.client.get("/v1/sandboxes").json()["sandboxes"]] == [busy]


@pytest.mark.once
def test_readiness_follows_whether_the_policy_still_works(service, workspace, eventually):
    (workspace / "infra").mkdir()
    server = service("--protect", "infra", "--idle", "0.2s")
    assert server.anonymous.get("/v1/ready").json() == {"ready": True}
    (workspace / "infra").rmdir()
    eventually(lambda: server.anonymous.get("/v1/ready").status_code == 503)
    assert server.post("true").status_code == 503


@pytest.mark.asyncio
async def test_a_readiness_check_that_was_held_up_does_not_put_off_the_next(fumehood_home, eventually):
    def held_up():
        time.sleep(0.3)
        ceiling.reach = (fumehood_home / "gone").stat

    ceiling = SimpleNamespace(state=str(fumehood_home), workspace=None, reach=held_up)
    live = Live(ceiling, Bounds(1, 1, idle_s=0.1, grace_s=0, keep_results_s=1), [], None)
    housekeeping = asyncio.create_task(live.run_housekeeping())
    try:
        await asyncio.to_thread(eventually, lambda: not live.policy_works)
    finally:
        housekeeping.cancel()


@pytest.mark.asyncio
async def test_a_command_and_its_sandbox_end_though_descriptors_ran_out(workspace, monkeypatch):
    live = Live(Ceiling(Policy(), str(workspace)), Bounds(1, 1, 60, 0, 60), [], None)
    box = await live.create(Narrowing())
    job = await live.start(box, Start("true"), last=True)
    take, refusals = Link.take, [OSError(errno.EMFILE, "Too many open files")] * 2

    def scarce(link):
        if refusals:
            raise refusals.pop()
        return take(link)

    monkeypatch.setattr(Link, "take", scarce)
    await asyncio.wait_for(job.done.wait(), 30)
    assert (job.outcome.exit_code, refusals, live.command_slots.used) == (0, [], 0)
    assert box.sandbox.events()[-1]["type"] == "sandbox.end"


@pytest.mark.once
def test_shutdown_lets_commands_finish_and_results_outlast_it(service, workspace, eventually):
    server = service("--grace", "10m")
    quick = server.start("while [ ! -e go ]; do sleep 0.02; done; echo done")
    server.process.terminate()
    eventually(lambda: server.anonymous.get("/v1/ready").status_code == 503)
    assert server.post("true").status_code == 503
    (workspace / "go").touch()
    assert server.process.wait(30) == 0
    assert not server.socket.exists()
    server = service("--grace", "100ms")
    slow = server.start("echo began; touch began; sleep 600")
    eventually((workspace / "began").exists)
    assert server.stop() == 0
    server = service()
    found = [(result["status"], result["stdout"]) for result in map(server.result, (quick, slow))]
    assert found == [("exited", "done\n"), ("cancelled", "began\n")]
    assert (
        '"ne\\n"' in server.client.get(f"/v1/commands/{quick}/events", headers={"Last-Event-ID": "2-0"}).text
    )


@pytest.mark.once
def test_a_killed_servers_socket_is_taken_over(service):
    first = service()
    result = first.run("echo kept")
    first.process.kill()
    first.process.wait()
    second = service("--socket", first.socket)
    assert f"listening on {first.socket}" in second.log()
    assert first.result(result["id"]) == result  # the first's client, and so the second's answer


@pytest.mark.once
def test_a_result_that_cannot_be_stored_is_still_given(service, fumehood_home):
    (fumehood_home / "results").touch()
    result = service().run("echo hello")
    assert result["stdout"] == "hello\n"
    assert "could not be stored" in result["warnings"][0]


@pytest.mark.once
def test_the_example_client_works(service):
    server = service("--mode", "ephemeral", tokens=False)
    done = subprocess.run([sys.executable, EXAMPLE, server.socket], capture_output=True, text=True)
    assert done.stdout == "1\n4\n9\nexited 0\ntotal: 14\n", done.stderr
