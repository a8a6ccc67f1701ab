"""Keeps an agent framework from contacting anything, and shows whether it tried."""

import socket

import pytest

TRACING = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2")


def stay_offline(home):
    """The body of a fixture. Look-ups and connections fail in this process, and then fail the test."""
    attempts = []

    def refuse(*address, **_):
        attempts.append(address)
        raise OSError("this test is offline")

    with pytest.MonkeyPatch.context() as patch:
        for name in TRACING:
            patch.setenv(name, "false")
        for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, str(home))
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(socket.socket, "connect", refuse)
        patch.setattr(socket.socket, "connect_ex", refuse)
        yield
    assert not attempts
