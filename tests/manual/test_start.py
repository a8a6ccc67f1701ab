"""The tutorial, typed from top to bottom."""

import os
import signal
import socket
from contextlib import suppress

import pytest

from examples import Reader

pytestmark = pytest.mark.once


def test_the_tutorial_works(tmp_path, need):
    need("curl")
    (project := (tour := tmp_path / "tour") / "project").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    replace = {"mkdir -p tour/project && cd tour/project": "", "8765": port}
    try:
        Reader(project, replace=replace).follow("docs/start.md")
    except BaseException:  # the page's last step stops its server
        with suppress(OSError):
            os.kill(int((tour / "server.pid").read_text()), signal.SIGKILL)
        raise
    assert (project / "notes.txt").read_text() == "Buy milk\n"
    assert (project / "hello.txt").read_text() == "hello\n"
    assert (tour / "server.log").read_text().count("POST") == 1  # the denied one never arrived
    assert "tickets/42/close" in (tour / "report.html").read_text()
