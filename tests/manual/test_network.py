"""docs/network.md, with a loopback server in place of each public host."""

from contextlib import closing

import pytest
from servers import HttpServer

from examples import Reader

pytestmark = pytest.mark.once
TOKEN = "fake-7Qm2xVb9Lr4TzKp8Wc3Ns6Hd"


def test_only_the_allowed_call_gets_the_token(workspace):
    routes = {"/repos/acme/app/issues": lambda _: (200, [], b"[]\n")}
    with closing(HttpServer(host="localhost", routes=routes)) as server:
        replace = {
            "--allow example.com": f"--allow {server.authority}",
            "https://example.com": server.url,
            "https://api.github.com": server.url,
        }
        Reader(workspace, replace=replace, env={"GITHUB_TOKEN": TOKEN}).follow("docs/network.md")
    assert [(one.method, one.path, one.headers.get("authorization")) for one in server.requests] == [
        ("GET", "/", None),
        ("GET", "/repos/acme/app/issues", f"Bearer {TOKEN}"),
    ]
