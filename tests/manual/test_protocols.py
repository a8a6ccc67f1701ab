"""docs/protocols.md, with a git server and a PostgreSQL server on loopback."""

import os
import sys
from contextlib import closing

import pytest
from certificates import CA
from git_server import GitServer
from postgres import BIN, Database, Server

from examples import Reader

pytestmark = pytest.mark.once
TOKEN = "fake-7Qm2xVb9Lr4TzKp8Wc3Ns6Hd"


def test_only_the_allowed_push_and_update_take_effect(workspace, tmp_path_factory, need):
    need(BIN, "PostgreSQL's server is not installed")
    with (
        closing(GitServer(None, tmp_path_factory.mktemp("git"), TOKEN, host="localhost")) as git,
        closing(Server(CA(tmp_path_factory.mktemp("ca")))) as postgres,
    ):
        git.create("acme/app")
        database = Database(postgres)
        database.sql("CREATE TABLE orders AS SELECT id, false AS paid FROM generate_series(1, 10) AS id")
        env = {
            "GITHUB_TOKEN": TOKEN,
            "DATABASE_URL": database.direct_url,
            "PATH": f"{os.path.dirname(sys.executable)}:{BIN}:{os.environ['PATH']}",
        }
        Reader(workspace, replace={"https://github.com": git.url}, env=env).follow("docs/protocols.md")
        assert git.refs("acme/app").keys() == {"refs/heads/main", "refs/heads/agent/fix"}
        assert database.sql("SELECT id FROM orders WHERE paid") == [(1,)]
