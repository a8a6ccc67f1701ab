"""`Sandbox(name=)`, `attach`, `detach` and `stop`."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from servers import HttpServer

from fumehood import AsyncSandbox, DeniedError, Policy, Sandbox, SetupError, Store
from fumehood.ipc import messages

DETACHER = """
import os, signal, sys, fumehood
port, is_detached = sys.argv[1:]
echo = "import json, sys\\nfor line in sys.stdin: "
echo += "print(json.dumps(dict(jsonrpc='2.0', id=json.loads(line).get('id'), result={})))"
policy = fumehood.Policy.from_dict({
    "network": {"allow": [f"localhost:{port}"]},
    "services": {"notes": {"protocol": "mcp", "command": ["/usr/bin/python3", "-uc", echo]}},
})
box = fumehood.Sandbox(policy, name="dev")
box.start("sleep 600")
if is_detached:
    box.detach()
    box.close()
os.kill(os.getpid(), signal.SIGKILL)
"""


def running():
    return [row for row in Store().list() if row["status"] == "running"]


def test_only_stop_ends_an_attached_sandbox(dev):
    with pytest.raises(ZeroDivisionError), Sandbox.attach("dev") as joined:
        joined.write_file("/tmp/note", "kept")
        assert (joined.id, joined.name, joined.attest()) == (dev.id, "dev", dev.attest())
        raise ZeroDivisionError
    with pytest.raises(SetupError, match="closed"):
        joined.run("true")
    Sandbox.attach(dev.id[:9])
    gc.collect()
    assert dev.read_file("/tmp/note") == b"kept"
    Sandbox.attach("dev").stop()
    with pytest.raises(SetupError, match="has ended"):
        dev.run("true")
    assert [event["by"]["pid"] for event in dev.events() if event["type"] == "sandbox.stop"] == [os.getpid()]
    dev.stop()


def test_a_sandbox_outlives_its_killed_caller_only_once_detached(need, eventually):
    need("curl"), need("/usr/bin/python3")
    with closing(HttpServer()) as server:
        program = [sys.executable, "-c", DETACHER, str(server.port)]
        assert subprocess.run([*program, ""]).returncode == -signal.SIGKILL
        eventually(lambda: not running())
        assert subprocess.run([*program, "yes"]).returncode == -signal.SIGKILL
        box = Sandbox.attach("dev")
        assert box.run(["curl", "-sS", f"http://localhost:{server.port}/"]).exit_code == 0 and server.requests
    assert len(running()) == 2  # with its local server
    assert Store().show("dev")["commands"][0]["status"] == "running"
    box.stop()
    assert not running()


def test_the_private_folders_of_the_landlock_level_are_the_same_once_attached():
    policy = Policy.from_dict({"isolation": "landlock", "filesystem": {"mode": "ephemeral"}})
    with Sandbox(policy, name="dev") as box, Sandbox.attach("dev") as joined:
        joined.write_file("~/note", "kept")
        assert joined.run("pwd; cat ~/note").stdout == f"{box.workspace}\nkept"


def test_closing_a_named_sandbox_ends_its_supervisor(eventually):
    with Sandbox(name="dev") as box:
        pid = box.handle.link.pid
    eventually(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))


def test_only_the_starter_of_a_named_sandbox_can_detach_it(dev):
    with Sandbox() as unnamed, pytest.raises(SetupError, match="cannot outlive") as raised:
        unnamed.detach()
    assert "name=" in raised.value.remedy
    with Sandbox.attach("dev") as joined:
        with pytest.raises(SetupError, match="only that can detach it"):
            joined.detach()
        dev.detach()
        joined.detach()


def test_a_joined_caller_reaches_nothing_else(dev):
    with Sandbox.attach("dev") as joined:
        for request in (
            messages.Describe("sb_other"),
            messages.Close(dev.id),
            messages.Detach(dev.id),
            messages.Start(
                id="sb_new",
                state=dev.handle.state,
                policy=dev.handle.policy,
                workspace=None,
                labels={},
                redact=[],
                cgroup_root=None,
            ),
        ):
            with pytest.raises(DeniedError):
                joined.handle.link.ask(request)
        with pytest.raises(DeniedError):
            joined.start("true", last=True)
        assert joined.run("true").exit_code == 0


def test_the_async_twins():
    async def main():
        async with AsyncSandbox(name="dev") as box:
            await box.detach()
        async with AsyncSandbox.attach("dev") as box:
            assert box.name == "dev" and (await box.run("echo hi")).stdout == "hi\n"
        assert running()
        async with AsyncSandbox.attach("dev") as box:
            await box.stop()

    asyncio.run(main())
    assert not running()
