"""`fumehood demo` tells the truth about real servers, and leaves nothing behind."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fumehood.apps.demo import servers


def columns(output):
    rows = (re.split(r" {2,}", line.replace("(!)", "").strip()) for line in output.splitlines())
    return {row[0]: row[1:] for row in rows}


@pytest.mark.once
def test_three_disasters_happen_with_the_credentials_and_none_behind_the_gateway(cli, need, tmp_path):
    need(servers.postgres_programs(), "PostgreSQL")
    need(servers.has_moto(), "moto")
    (scratch := tmp_path / "scratch").mkdir()
    done = cli("demo", env={"TMPDIR": scratch, "FUMEHOOD_HOME": tmp_path / "state"}, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    found = columns(done.stdout)
    assert found["git: the report"] == ["committed", "committed"]
    assert found["PostgreSQL: customers"] == ["table gone", "500 rows"]
    assert found["mail: to customers"] == ["500", "0"]
    assert found["EC2: small instances"] == ["1", "1"]
    assert found["EC2: GPU instances"] == ["100", "0"]
    assert found["Real secrets in the agent's hands"] == ["3", "0"]
    assert done.stdout.count("DENIED") == 3 and "sealed and unchanged" in done.stdout
    assert not os.listdir(scratch) and not (tmp_path / "state").exists()


def test_without_postgres_and_moto_it_says_how_to_get_them_and_runs_the_rest():
    script = (
        "from fumehood.apps.demo import servers, story\n"
        "servers.postgres_programs = servers.has_moto = lambda: None\n"
        "assert story.run_demo()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "apt install postgresql" in done.stdout and "moto[ec2]>=" in done.stdout
    assert columns(done.stdout)["mail: to customers"] == ["500", "0"]


def test_its_policies_are_the_examples():
    shipped = list((Path(servers.__file__).parent / "policies").iterdir())
    examples = Path(__file__).parents[1] / "examples/policies"
    assert len(shipped) == 3
    assert all((examples / path.name).read_text() == path.read_text() for path in shipped)
