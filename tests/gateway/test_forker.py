"""The fronts' fork server, when it dies as it loads."""

import os
import signal

import pytest
import uvloop

from fumehood import SetupError
from fumehood.broker import fronts


def start_killing(monkeypatch, most):
    """Kills the first few that are started. Gives the protocols that the last has loaded."""
    started, spawn = [], fronts.spawn_python

    def spawn_and_kill(*args, **options):
        pid, sock = spawn(*args, **options)
        started.append(pid)
        if len(started) <= most:
            os.kill(pid, signal.SIGKILL)  # our own child, and not yet reaped
        return pid, sock

    async def start():
        forker = fronts.Forker()
        try:
            await forker.start(["git"])
            return forker.loaded
        finally:
            forker.forget()
            for pid in started:
                assert not os.path.exists(f"/proc/{pid}")

    monkeypatch.setattr(fronts, "spawn_python", spawn_and_kill)
    return uvloop.run(start())


def test_one_that_is_killed_is_replaced(monkeypatch):
    assert start_killing(monkeypatch, 1) == {"http", "git"}


def test_one_that_keeps_dying_refuses_the_launch(monkeypatch):
    with pytest.raises(SetupError, match="its process has ended"):
        start_killing(monkeypatch, 100)
