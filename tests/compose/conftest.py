import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def write(workspace):
    """Writes compose.json in `workspace`, beside the empty folders a, b and c. A channel is (from, to)."""
    for name in "abc":
        (workspace / name).mkdir()

    def write(compartments, channels=None, **top):
        parts = {name: {"command": c} if isinstance(c, str) else c for name, c in compartments.items()}
        wires = {
            name: dict(zip(("from", "to", "max_message"), ends, strict=False))
            for name, ends in (channels or {}).items()
        }
        file = workspace / "compose.json"
        file.write_text(json.dumps({"version": 1, "compartments": parts, "channels": wires, **top}))
        return file

    return write


@pytest.fixture
def run_file(cli, outside):
    """Runs a file from another folder. Gives the summary's fields, `said(name)` and the log's `events`."""

    def run(file):
        done = cli("compose", "--json", file, cwd=outside)
        summary = json.loads(done.stdout)
        assert done.returncode == summary["exit_code"] and "Traceback" not in done.stderr
        log = Path(summary["audit_log"]).read_text() if summary.get("audit_log") else ""
        lines = [line.partition(" | ") for line in done.stderr.splitlines()]
        return SimpleNamespace(
            **summary,
            stderr=done.stderr,
            said=lambda name: [words for who, _, words in lines if who.strip() == name],
            events=[json.loads(line) for line in log.splitlines()],
        )

    return run


@pytest.fixture
def compose(write, run_file):
    return lambda *args, **top: run_file(write(*args, **top))


@pytest.fixture
def background():
    started = []

    def start(file):
        argv = [sys.executable, "-P", "-m", "fumehood", "compose", "--json", file]
        started.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
