"""What an earlier release remembered between runs: spending, pins and the service's results."""

import hashlib
import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

import fumehood

pytestmark = pytest.mark.once


def test_shared_spending_still_counts(samples, state, facts, data):
    (row,) = data("budgets")
    assert (row["name"], row["spent"], row["max"]) == ("payments", 7.5, 10)
    check = "check", "--policy", samples / "written/guard.toml", "tool:call", "pay", "--attributes"
    assert data(*check, '{"args": {"amount": 3}}', status=1)["effect"] == "deny"
    with fumehood.Guard(samples / "written/guard.toml") as guard:
        guard.authorize("tool:call", "pay", {"args": {"amount": 2.5}})
    assert data("budgets")[0]["spent"] == 10


def test_a_newer_budget_database_is_refused_and_denies(samples, state, refused_as_newer):
    with closing(sqlite3.connect(state / "budgets.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with fumehood.Guard(samples / "written/guard.toml") as guard, pytest.raises(fumehood.DeniedError):
        guard.authorize("tool:call", "pay", {"args": {"amount": 1}})
    refused_as_newer(state / "budgets.sqlite", "budgets")


@pytest.fixture
def list_tools(samples, need):
    """Lists the tools of the sample's server, which has since changed their description."""
    need("curl")
    need("/usr/bin/python3")
    written = samples / "written"
    (written / "mcp-server.toml").write_text('env.set.DESCRIPTION = "Something else."')
    return lambda: fumehood.run((written / "list-tools.sh").read_text(), written / "mcp.toml")


def test_a_pin_still_holds_a_changed_tool(state, list_tools):
    assert "Searches the notes." in list_tools().stdout
    next(state.glob("pins/*/*.json")).unlink()
    assert "Something else." in list_tools().stdout


def test_a_newer_pin_is_refused_and_not_replaced(state, list_tools):
    (pin,) = state.glob("pins/*/*.json")
    pin.write_text(newer := pin.read_text().replace('"schema":1', '"schema":2'))
    result = list_tools()
    assert "error" in json.loads(result.stdout) and pin.read_text() == newer
    assert "newer Fumehood" in json.dumps(fumehood.Store().events(result.sandbox_id))


def test_a_stored_result_is_served_unless_it_is_newer(state, workspace, need, eventually):
    def tenant(folder):
        return "." + hashlib.sha256(f"None {folder}".encode()).hexdigest()[:32]

    def get():
        command = [need("curl"), "-sS", "--unix-socket", state / "serve.sock", f"localhost/v1/commands/{id}"]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")

    (stored,) = state.glob("results/*")
    assert stored.suffix == tenant("/srv/written/out")  # where the sample's server ran, with no token
    stored = stored.rename(stored.with_suffix(tenant(workspace.resolve())))
    id = stored.name.split(".")[1]
    with subprocess.Popen([sys.executable, "-m", "fumehood", "serve"], cwd=workspace) as server:
        try:
            result = eventually(get, timeout=60)["result"]
            assert (result["stdout"], result["exit_code"], result["id"]) == ("stored\n", 3, id)
            stored.write_bytes(newer := msgspec.msgpack.encode({"schema": 2, "result": []}))
            assert "newer Fumehood" in get()["error"] and stored.read_bytes() == newer
        finally:
            server.terminate()
