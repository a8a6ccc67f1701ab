"""The two ways through the gateway, for tests that must hold on both."""

import sys
import textwrap

import pytest

both_ways = pytest.mark.parametrize("way", ["service", "passed"])


def reaching(way, server):
    """Arguments for `policy_for` that reach the server in that way."""
    return {"service": server} if way == "service" else {"allow": [server]}


def credentials_seen(server):
    return {request.headers.get("authorization") for request in server.requests}


def credential(way, secret):
    return f"Bearer {secret}" if way == "service" else None


def python(source, *args):
    """A command for the tests' own interpreter, which has their libraries. Needs `own_python`."""
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]


def output(box, command, **options):
    __tracebackhide__ = True
    result = box.run(command, **{"timeout": 60, **options})
    assert result.exit_code == 0, f"{result.status}: {result.stdout[-2000:]}{result.stderr}{result.denials}"
    return result.stdout
