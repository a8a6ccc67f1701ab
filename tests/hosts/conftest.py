"""The real command line, on a host that lacks something. without.py lists what can be taken away."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from certificates import CA
from policies import document
from servers import HttpServer

WITHOUT = Path(__file__).with_name("without.py")


class Host:
    fumehood = (sys.executable, "-P", "-m", "fumehood")

    def __init__(self, workspace, lacks):
        self.workspace, self.lacks = workspace, lacks

    def execute(self, *command):
        return subprocess.run(
            [sys.executable, "-P", WITHOUT, self.lacks, *map(str, command)],
            cwd=self.workspace,
            env={name: value for name, value in os.environ.items() if name != "FUMEHOOD_CGROUP"},
            input="",
            capture_output=True,
            text=True,
            timeout=90,
        )

    def cli(self, *args):
        return self.execute(*self.fumehood, *args)

    def json(self, command, *args):
        done = self.cli(command, "--json", *args)
        assert done.stdout and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    def run(self, *args):
        return self.json("run", *args)

    def features(self):
        return {row["feature"]: row for row in self.json("capabilities")["features"]}

    def doctor(self):
        """Whether it passed, and the checks by name."""
        report = self.json("doctor")
        return report["ok"], {check["check"]: check for check in report["checks"]}


@pytest.fixture
def without(workspace):
    """`without("nftables")` or `without("nftables+ipv6")` gives a Host."""
    return lambda lacks: Host(workspace, lacks)


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return CA(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def serve(ca):
    with ExitStack() as stack:

        def start(host, tls=False, **options):
            context = ca.server_context(host) if tls else None
            return stack.enter_context(closing(HttpServer(context, host=host, **options)))

        yield start


@pytest.fixture
def policy_file(ca, tmp_path, monkeypatch):
    """Takes what `policies.document` takes. The service's secret is "fake-host-secret"."""
    monkeypatch.setenv("TEST_SECRET", "fake-host-secret")

    def write(*args, **options):
        path = tmp_path / "policy.json"
        path.write_text(json.dumps(document(ca.file, *args, **options)))
        return path

    return write
